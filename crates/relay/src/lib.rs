//! Passes calls for a guest on to the next hop: from the gateway to a node, and from a node to envd.

mod forward;
mod services;

use coppice_proto::{
    Link,
    v1::{
        commands_server::CommandsServer, files_server::FilesServer, monitor_server::MonitorServer,
        ports_server::PortsServer,
    },
};
use tonic::{Extensions, service::Routes};

pub use forward::{peek, resume};

/// Finds the way to a sandbox.
pub trait Router: Clone + Send + Sync + 'static {
    type Hop: Hop;

    fn route(
        &self,
        call: &Extensions,
        sandbox_id: &str,
    ) -> impl Future<Output = tonic::Result<Self::Hop>> + Send;
}

pub trait Hop: Send + Sync + 'static {
    fn link(&self) -> Link;

    /// Awaits the next thing that the other side says.
    fn hear<T: Send>(
        &self,
        answer: impl Future<Output = tonic::Result<T>> + Send,
    ) -> impl Future<Output = tonic::Result<T>> + Send {
        answer
    }

    /// The guest stopped itself. To a command, that is a result and no error.
    fn guest_stopped(&self) -> bool {
        false
    }
}

/// A trusted service needs no watching.
impl Hop for Link {
    fn link(&self) -> Link {
        self.clone()
    }
}

#[derive(Clone)]
struct Relay<R>(R);

/// Adds `coppice.v1`'s Commands, Files, Ports and Monitor.
pub fn add_to(routes: Routes, router: impl Router) -> Routes {
    let relay = Relay(router);
    routes
        .add_service(CommandsServer::new(relay.clone()))
        .add_service(FilesServer::new(relay.clone()))
        .add_service(PortsServer::new(relay.clone()))
        .add_service(MonitorServer::new(relay))
}
