//! Links between the services of this process.

use std::sync::Arc;

use coppice_peers::Dial;
use coppice_proto::{Link, Role};
use coppice_telemetry::{ServerLayer, traced};
use tokio::sync::SetOnce;
use tonic::service::Routes;
use tower::{Layer, ServiceExt, service_fn};

/// A service registers while it starts, so a call may have to wait for its routes.
#[derive(Clone, Default)]
pub struct Switchboard(Arc<[SetOnce<Link>; Role::ALL.len()]>);

impl Switchboard {
    pub fn connect(&self, role: Role, routes: Routes) {
        let link = traced(Link::new(ServerLayer.layer(routes.prepare())));
        self.0[role as usize].set(link).expect("there is one service of each role");
    }

    pub fn dial(&self) -> Dial {
        let board = self.clone();
        Arc::new(move |role, _| {
            let board = board.clone();
            Link::new(service_fn(move |request| {
                let board = board.clone();
                async move { board.0[role as usize].wait().await.clone().oneshot(request).await }
            }))
        })
    }
}
