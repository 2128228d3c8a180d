//! A guest without a VM: a namespace whose own tap is wired to the sandbox's. It has a real network
//! stack, starts in milliseconds, and lets a test hold the guest's sockets.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddr},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    sync::Arc,
    time::Duration,
};

use coppice_net::{Egress, Namespace};
use coppice_proto::guest::{GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, TAP_NAME};
use coppice_tests::PATIENCE;
use simple_dns::{CLASS, Name, Packet, Question, RCODE, TYPE, rdata::RData};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest, unix::AsyncFd},
    net::{TcpSocket, TcpStream, UdpSocket},
    task::JoinSet,
    time::timeout,
};

use super::{current_namespace, inside, network, new_namespace, run, servers};

pub struct StandIn {
    pub namespace: Namespace,
    pub stack: File,
    _wire: JoinSet<()>,
}

impl StandIn {
    pub async fn new(egress: &Egress, allow: &[&str], deny: &[&str]) -> Self {
        let guest = Self::wired_to(egress.namespace(0).await.unwrap());
        guest.set_policy(allow, deny);
        guest
    }

    pub fn wired_to(namespace: Namespace) -> Self {
        let (stack, ours) = inside(current_namespace(), || {
            let made = (new_namespace(), attach(tun_device()).unwrap());
            let mac = GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
            run(&format!(
                "ip link set {TAP_NAME} address {mac} up
                 ip address add {GUEST_ADDRESS}/30 dev {TAP_NAME}
                 ip route add default via {HOST_ADDRESS}"
            ));
            made
        });
        let theirs = attach(inside(&namespace, tun_device)).unwrap();
        // SAFETY: a `File` keeps its one descriptor open for as long as it lives.
        let [ours, theirs] =
            [ours, theirs].map(|tap| Arc::new(unsafe { AsyncFd::register(tap) }.unwrap()));
        let mut wire = JoinSet::new();
        wire.spawn(pass_frames(ours.clone(), theirs.clone()));
        wire.spawn(pass_frames(theirs, ours));
        Self { namespace, stack, _wire: wire }
    }

    pub fn set_policy(&self, allow: &[&str], deny: &[&str]) {
        self.namespace.set_policy((&network(allow, deny)).try_into().unwrap());
    }

    pub async fn connect(&self, address: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
        let socket = inside(&self.stack, TcpSocket::new_v4)?;
        soon(socket.connect((address, port).into())).await
    }

    /// A connection to the greeter, with its greeting read.
    pub async fn greet(&self, address: Ipv4Addr) -> io::Result<TcpStream> {
        let mut stream = self.connect(address, servers::GREETER).await?;
        let mut greeting = vec![0; address.to_string().len() + 1];
        soon(stream.read_exact(&mut greeting)).await?;
        assert_eq!(greeting, format!("{address}\n").as_bytes());
        Ok(stream)
    }

    /// Asks `address` for `host`'s front page, and returns the address of the server that answered.
    pub async fn get(&self, address: Ipv4Addr, host: &str) -> Option<Ipv4Addr> {
        let mut stream = self.connect(address, 80).await.ok()?;
        stream
            .write_all(format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes())
            .await
            .ok()?;
        let mut reply = String::new();
        soon(stream.read_to_string(&mut reply)).await.ok()?;
        Some(reply.lines().last().unwrap().parse().unwrap())
    }

    pub async fn udp(&self, address: Ipv4Addr, port: u16) -> UdpSocket {
        let socket = inside(&self.stack, || servers::udp("0.0.0.0:0"));
        socket.connect(SocketAddr::from((address, port))).await.unwrap();
        socket
    }

    /// Sends one datagram and waits for the reply, or for the kernel's refusal.
    pub async fn exchange(&self, address: Ipv4Addr, port: u16, data: &[u8]) -> io::Result<Vec<u8>> {
        let (socket, mut reply) = (self.udp(address, port).await, vec![0; 1 << 16]);
        socket.send(data).await?;
        let length = soon(socket.recv(&mut reply)).await?;
        Ok(reply[..length].into())
    }

    /// Whether a datagram comes back. A refusal by policy is silence, which takes a moment to hear.
    pub async fn echoes(&self, socket: &UdpSocket) -> bool {
        let echo = async { socket.send(b"ping").await.and(socket.recv(&mut [0; 4]).await) };
        matches!(timeout(Duration::from_secs(3), echo).await, Ok(Ok(4)))
    }

    pub async fn resolve(&self, name: &str) -> Result<Vec<Ipv4Addr>, RCODE> {
        let reply = self.exchange(HOST_ADDRESS, 53, &Self::query(name, TYPE::A)).await.unwrap();
        let reply = Packet::parse(&reply).unwrap();
        let addresses = reply.answers.iter().map(|record| match &record.rdata {
            RData::A(a) => a.address.into(),
            other => panic!("{other:?}"),
        });
        if reply.rcode() == RCODE::NoError { Ok(addresses.collect()) } else { Err(reply.rcode()) }
    }

    pub fn query(name: &str, kind: TYPE) -> Vec<u8> {
        let mut query = Packet::new_query(7);
        let name = Name::new_unchecked(name);
        query.questions.push(Question::new(name, kind.into(), CLASS::IN.into(), false));
        query.build_bytes_vec().unwrap()
    }
}

/// A refusal must be an error, never a wait.
pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    timeout(PATIENCE, work).await.expect("neither an answer nor a refusal")
}

/// `attach` will use the namespace in which this was called.
pub fn tun_device() -> File {
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun").unwrap()
}

/// Attaches to the tap as a hypervisor would, or else makes it.
pub fn attach(device: File) -> io::Result<File> {
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..TAP_NAME.len()].copy_from_slice(TAP_NAME.as_bytes());
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI) as u16;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the call touches only the `ifreq` that `request` holds.
    nix::errno::Errno::result(unsafe {
        libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &mut request)
    })?;
    Ok(device)
}

async fn pass_frames(from: Arc<AsyncFd<File>>, to: Arc<AsyncFd<File>>) {
    let mut frame = [0; 2048];
    while let Ok(length) = from.async_io(Interest::READABLE, |mut tap| tap.read(&mut frame)).await {
        _ = to.get_ref().write(&frame[..length]);
    }
}
