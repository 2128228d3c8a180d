//! Passes calls for a guest on to the next hop: from the gateway to a node, and from a node to envd.

mod replies;
mod requests;
mod services;
mod tunnel;

use std::{future::ready, time::Duration};

use coppice_proto::{
    Link,
    v1::{
        commands_server::CommandsServer, files_server::FilesServer, monitor_server::MonitorServer,
        ports_server::PortsServer,
    },
};
use tokio::net::TcpStream;
use tonic::{Extensions, service::Routes};

use requests::Strict;
pub use requests::{peek, resume};
pub use tunnel::tunnel;

/// Finds the way to a sandbox.
pub trait Router: Clone + Send + Sync + 'static {
    type Hop: Hop;

    fn route(
        &self,
        call: &Extensions,
        sandbox_id: &str,
    ) -> impl Future<Output = tonic::Result<Self::Hop>> + Send;
}

/// One call's way to a sandbox. It is dropped when that call is over, streams and tunnels included.
pub trait Hop: Send + Sync + 'static {
    fn link(&self) -> Link;

    /// Awaits the next thing that the other side says.
    fn hear<T: Send>(
        &self,
        answer: impl Future<Output = tonic::Result<T>> + Send,
    ) -> impl Future<Output = tonic::Result<T>> + Send {
        answer
    }

    /// A connection straight to a port of the guest, which spares a tunnel the way through envd.
    fn dial(&mut self, _port: u32) -> impl Future<Output = Option<TcpStream>> + Send {
        ready(None)
    }

    /// How long routing waited for the sandbox to wake.
    fn queued(&self) -> Duration {
        Duration::ZERO
    }

    /// The other side is Coppice's own relay and no guest, so what it says of a command's start and
    /// of time queued is believed.
    fn is_trusted(&self) -> bool {
        false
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

    fn is_trusted(&self) -> bool {
        true
    }
}

#[derive(Clone)]
struct Relay<R>(R);

/// Adds `coppice.v1`'s Commands, Files, Ports and Monitor.
pub fn add_to(routes: Routes, router: impl Router) -> Routes {
    let relay = Relay(router);
    routes
        .add_service(CommandsServer::new(relay.clone()))
        .add_service(Strict(FilesServer::new(relay.clone())))
        .add_service(Strict(PortsServer::new(relay.clone())))
        .add_service(MonitorServer::new(relay))
}
