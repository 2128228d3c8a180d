//! Takes the guest's redirected traffic, and carries what the gate permits.

mod hello;
mod tcp;
mod udp;

use std::io;
use std::net::{Shutdown, SocketAddr, SocketAddrV4};
use std::sync::Arc;

use coppice_proto::guest::HOST_ADDRESS;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use crate::dns;
use crate::gate::Gate;
use crate::kernel::Netns;

/// Where the guest finds its name server, and where the kernel delivers all other flows.
const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(HOST_ADDRESS, dns::PORT);
const BACKLOG: i32 = 1024;

/// Dropping it stops the listening and resets every flow.
pub struct Relay {
    listener: Arc<TcpListener>,
    _tasks: JoinSet<()>,
}

impl Relay {
    pub fn start(netns: &Arc<Netns>, gate: &Arc<Gate>) -> io::Result<Self> {
        let _runtime = gate.node.runtime.enter();
        let (streams, datagrams) = netns.enter(|| {
            Ok((transparent(Type::STREAM, NAME_SERVER)?, transparent(Type::DGRAM, NAME_SERVER)?))
        })?;
        streams.listen(BACKLOG)?;
        let listener = Arc::new(TcpListener::from_std(streams.into())?);
        let datagrams = udp::Inlet::new(UdpSocket::from_std(datagrams.into())?)?;
        let mut tasks = JoinSet::new();
        tasks.spawn(tcp::serve(listener.clone(), gate.clone()));
        tasks.spawn(udp::serve(datagrams, netns.clone(), gate.clone()));
        Ok(Self { listener, _tasks: tasks })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // The tasks end a moment later, and the next relay may want the port before then.
        _ = SockRef::from(&*self.listener).shutdown(Shutdown::Both);
    }
}

/// A socket that may stand in for any address.
fn transparent(kind: Type, address: SocketAddrV4) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, kind.nonblocking(), None)?;
    socket.set_ip_transparent_v4(true)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// A sandbox's share of one kind of flow, drawn from the node's budget.
struct Quota {
    sandbox: Arc<Semaphore>,
    node: Arc<Semaphore>,
}

impl Quota {
    fn new(gate: &Gate, flows: usize) -> Self {
        Self { sandbox: Semaphore::new(flows).into(), node: gate.node.flows.clone() }
    }

    fn take(&self) -> Option<[OwnedSemaphorePermit; 2]> {
        let take = |from: &Arc<Semaphore>| from.clone().try_acquire_owned().ok();
        Some([take(&self.sandbox)?, take(&self.node)?])
    }
}

fn note_end(protocol: &str, destination: impl Into<SocketAddr>, result: io::Result<()>) {
    if let Err(error) = result {
        tracing::debug!(protocol, destination = %destination.into(), %error, "a flow ended");
    }
}
