//! A flow is a guest's port and a destination. It gets a socket inside the namespace that stands in
//! for the destination, and from then on the kernel delivers the flow's datagrams to that socket.

use std::collections::HashMap;
use std::io::{self, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, setsockopt, sockopt::Ipv4OrigDstAddr,
};
use socket2::Type;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{NAME_SERVER, Quota, note_end, transparent};
use crate::dns;
use crate::gate::Gate;
use crate::kernel::Netns;
use crate::rules::Claim;

const MAX_FLOWS: usize = 256;
const MAX_QUERIES: usize = 256;
/// For all the datagrams that wait while their flows are judged.
const WAITING_BYTES: usize = 1 << 20;
const WAITING_PER_FLOW: usize = 64;
const DATAGRAM_BYTES: usize = 64 << 10;
const IDLE: Duration = Duration::from_secs(60);
/// A resolver uses a new port for each query, and would soon have used up the flows.
const IDLE_DNS: Duration = Duration::from_secs(5);
const QUIC_PORT: u16 = 443;

type Waiting = (Vec<u8>, OwnedSemaphorePermit);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Ends {
    source: SocketAddrV4,
    destination: SocketAddrV4,
}

/// Receives queries, and the datagrams of flows that have no socket yet.
pub struct Inlet(Arc<UdpSocket>);

impl Inlet {
    pub fn new(socket: UdpSocket) -> io::Result<Self> {
        setsockopt(&socket, Ipv4OrigDstAddr, &true)?;
        Ok(Self(socket.into()))
    }

    async fn receive(&self) -> io::Result<(Ends, Vec<u8>)> {
        let receive = || {
            // On the stack, so that an idle namespace holds no buffer.
            let mut buffer = [0; DATAGRAM_BYTES];
            let mut parts = [IoSliceMut::new(&mut buffer)];
            let mut control = nix::cmsg_space!(libc::sockaddr_in);
            let (fd, flags) = (self.0.as_raw_fd(), MsgFlags::empty());
            let message = recvmsg::<SockaddrIn>(fd, &mut parts, Some(&mut control), flags)?;
            let (Some(source), Some(ControlMessageOwned::Ipv4OrigDstAddr(destination))) =
                (message.address, message.cmsgs()?.next())
            else {
                return Err(io::ErrorKind::InvalidData.into());
            };
            let destination = SockaddrIn::from(destination).into();
            let length = message.bytes;
            Ok((Ends { source: source.into(), destination }, buffer[..length].to_vec()))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }
}

pub async fn serve(inlet: Inlet, netns: Arc<Netns>, gate: Arc<Gate>) {
    let (flow_quota, query_quota) = (Quota::new(&gate, MAX_FLOWS), Quota::new(&gate, MAX_QUERIES));
    let room = Arc::new(Semaphore::new(WAITING_BYTES));
    let mut flows = HashMap::<Ends, mpsc::Sender<Waiting>>::new();
    let mut tasks = JoinSet::new();
    loop {
        let received = tokio::select! {
            Some(_) = tasks.join_next() => continue,
            received = inlet.receive() => received,
        };
        let Ok((ends, datagram)) = received else { continue };
        if ends.destination == NAME_SERVER {
            let fits = datagram.len() <= dns::server::MAX_QUERY_BYTES.into();
            let Some(permits) = query_quota.take().filter(|_| fits) else { continue };
            let (gate, socket) = (gate.clone(), inlet.0.clone());
            tasks.spawn(async move {
                let _permits = permits;
                if let Some(reply) = dns::server::answer_datagram(&gate, &datagram).await {
                    _ = socket.send_to(&reply, ends.source).await;
                }
            });
            continue;
        }
        if flows.get(&ends).is_none_or(mpsc::Sender::is_closed) {
            let Some(permits) = flow_quota.take() else { continue };
            let (sender, waiting) = mpsc::channel(WAITING_PER_FLOW);
            flows.retain(|_, flow| !flow.is_closed());
            flows.insert(ends, sender);
            let (netns, gate) = (netns.clone(), gate.clone());
            tasks.spawn(async move {
                let _permits = permits;
                note_end("udp", ends.destination, carry(&netns, &gate, ends, waiting).await);
            });
        }
        if let Ok(permit) = room.clone().try_acquire_many_owned(datagram.len() as u32) {
            _ = flows[&ends].try_send((datagram, permit));
        }
    }
}

async fn carry(
    netns: &Netns,
    gate: &Gate,
    Ends { source, destination }: Ends,
    mut waiting: mpsc::Receiver<Waiting>,
) -> io::Result<()> {
    // Where a name would have to open the address, QUIC fails and its clients fall back on TCP.
    let claim = if destination.port() == QUIC_PORT { Claim::Hidden } else { Claim::None };
    let mut flow = gate.flow(destination, claim).await?;
    flow.judge().await?;

    let server = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
    server.connect(flow.target).await?;
    let guest = netns.enter(|| transparent(Type::DGRAM, destination))?;
    guest.connect(&source.into())?;
    let guest = UdpSocket::from_std(guest.into())?;

    let idle = if destination.port() == dns::PORT { IDLE_DNS } else { IDLE };
    flow.during(async {
        loop {
            tokio::select! {
                // These came first, so they go first.
                biased;
                Some((datagram, _room)) = waiting.recv() => server.send(&datagram).await?,
                passed = exchange(&guest, &server) => passed?,
                () = sleep(idle) => return Ok(()),
            };
        }
    })
    .await
}

/// Passes one datagram, in whichever direction has one. A full buffer loses it, as a router's would.
async fn exchange(guest: &UdpSocket, server: &UdpSocket) -> io::Result<usize> {
    let (from, to) = tokio::select! {
        ready = guest.readable() => ready.map(|()| (guest, server))?,
        ready = server.readable() => ready.map(|()| (server, guest))?,
    };
    let mut datagram = Vec::with_capacity(DATAGRAM_BYTES);
    let passed =
        from.try_recv_buf(&mut datagram).and_then(|_| socket2::SockRef::from(to).send(&datagram));
    tokio::task::consume_budget().await;
    match passed {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        passed => passed,
    }
}
