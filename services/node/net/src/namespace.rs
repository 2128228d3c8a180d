use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use coppice_proto::guest::GUEST_ADDRESS;
use parking_lot::Mutex;
use tokio::net::{TcpSocket, TcpStream};

use crate::Policy;
use crate::egress::Node;
use crate::gate::Gate;
use crate::kernel::{self, Netns, Tap};
use crate::relay::Relay;

/// One sandbox's network namespace. It has no name and no mount, so it lasts only as long as
/// this value, the hypervisor inside it and the streams that [`Namespace::connect`] returned.
pub struct Namespace {
    netns: Arc<Netns>,
    tap: Tap,
    gate: Arc<Gate>,
    /// Absent while the network is off: nothing listens, so the kernel itself refuses the guest.
    relay: Mutex<Option<Relay>>,
}

impl Namespace {
    pub(crate) fn new(node: Arc<Node>, netns: Netns, tap: Tap) -> Self {
        Self { netns: netns.into(), tap, gate: Gate::closed(node).into(), relay: Mutex::new(None) }
    }

    /// Connects to a port of the guest. The caller sets the deadline.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let socket = self.netns.enter(TcpSocket::new_v4)?;
        if !Tap::is_running(socket.as_fd())? {
            let (netns, tap) = (self.netns.clone(), self.tap);
            tokio::task::spawn_blocking(move || netns.enter(|| tap.settle())).await??;
        }
        socket.set_nodelay(true)?;
        socket.connect((GUEST_ADDRESS, port).into()).await
    }

    /// Whether the guest has a connection open to the outside.
    pub fn has_flows(&self) -> bool {
        self.gate.has_flows()
    }

    /// Replaces the policy, and resets the open flows that the new one forbids.
    pub fn set_policy(&self, policy: Policy) {
        let mut relay = self.relay.lock();
        let off = policy.is_off();
        self.gate.set_policy(policy);
        if off {
            *relay = None;
        } else if relay.is_none() {
            *relay = Relay::start(&self.netns, &self.gate)
                .inspect_err(|error| tracing::error!(%error, "a sandbox's network stays off"))
                .ok();
        }
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.netns.as_fd()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        kernel::abandon(&self.netns);
    }
}
