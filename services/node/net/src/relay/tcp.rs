use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{FusedFuture, try_join};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{NAME_SERVER, Quota, hello, note_end};
use crate::dns;
use crate::gate::{Flow, Gate, refused};
use crate::rules::Claim;

const MAX_FLOWS: usize = 512;
const BUFFER_BYTES: usize = 64 << 10;
/// How long a client may take to name its server, when only a name could open the address.
const CLAIM_PATIENCE: Duration = Duration::from_secs(5);
const DIAL_PATIENCE: Duration = Duration::from_secs(30);
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(120));
const OUT_OF_DESCRIPTORS_PAUSE: Duration = Duration::from_millis(100);

pub async fn serve(listener: Arc<TcpListener>, gate: Arc<Gate>) {
    let (quota, mut flows) = (Quota::new(&gate, MAX_FLOWS), JoinSet::new());
    loop {
        let accepted = tokio::select! {
            Some(_) = flows.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let Ok(mut guest) = accepted.and_then(|(stream, _)| prepared(stream)) else {
            sleep(OUT_OF_DESCRIPTORS_PAUSE).await;
            continue;
        };
        let Ok(SocketAddr::V4(destination)) = guest.local_addr() else { continue };
        let Some(permits) = quota.take() else {
            note_end("tcp", destination, Err(io::ErrorKind::QuotaExceeded.into()));
            continue;
        };
        let gate = gate.clone();
        flows.spawn(async move {
            let _permits = permits;
            note_end("tcp", destination, carry(&gate, &mut guest, destination).await);
        });
    }
}

/// However its task ends, the stream is reset, unless [`finish`] says that both sides were done.
/// So a flow that was cut never passes for a whole one.
fn prepared(stream: TcpStream) -> io::Result<TcpStream> {
    let socket = SockRef::from(&stream);
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.set_tcp_notsent_lowat(4 * BUFFER_BYTES as u32)?;
    Ok(stream)
}

fn finish(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).set_linger(None)
}

async fn carry(gate: &Gate, guest: &mut TcpStream, destination: SocketAddrV4) -> io::Result<()> {
    if destination == NAME_SERVER {
        let served = dns::server::serve_stream(gate, guest).await;
        return finish(guest).and(served);
    }
    let (mut flow, early) = admit(gate, guest, destination).await?;
    let dial = timeout(DIAL_PATIENCE, TcpStream::connect(flow.target));
    let mut server = prepared(flow.during(async { dial.await? }).await?)?;
    {
        let ((mut from_guest, to_guest), (from_server, mut to_server)) =
            (guest.split(), server.split());
        // The server may speak first, so its side flows while the client's name is awaited.
        let mut down = pin!(pipe(from_server, to_guest, Vec::new()).fuse());
        let withheld = match early {
            Some(start) => start,
            None => {
                let hearing = async {
                    tokio::select! {
                        Err(error) = &mut down => Err(error),
                        heard = hear_claim(&mut from_guest, &mut to_server) => heard,
                    }
                };
                let (claim, mut start, passed) = flow.during(hearing).await?;
                flow.claim = claim;
                flow.judge().await?;
                start.split_off(passed)
            }
        };
        let down = async { if down.is_terminated() { Ok(()) } else { down.await } };
        flow.during(try_join(pipe(from_guest, to_server, withheld), down)).await?;
    }
    finish(&server).and(finish(guest))
}

/// Returns the permitted flow, and the client's first bytes if it took those to decide.
async fn admit<'a>(
    gate: &'a Gate,
    guest: &mut TcpStream,
    destination: SocketAddrV4,
) -> io::Result<(Flow<'a>, Option<Vec<u8>>)> {
    let mut flow = gate.flow(destination, Claim::None).await?;
    if flow.judge().await.is_ok() {
        return Ok((flow, None));
    }
    if gate.policy().by_address(*destination.ip()) == Some(false) {
        return Err(refused());
    }
    let (claim, start, _) = timeout(CLAIM_PATIENCE, hear_claim(guest, tokio::io::sink())).await??;
    flow.claim = claim;
    if flow.judge().await.is_err() {
        flow = follow_name(gate, flow).await?;
    }
    Ok((flow, Some(start)))
}

/// The guest's address for a permitted name is out of date, or the name is forged. Either way the
/// flow may go where the name leads now, and nowhere else.
async fn follow_name<'a>(gate: &'a Gate, stale: Flow<'a>) -> io::Result<Flow<'a>> {
    let addresses = match &stale.claim {
        Claim::Name(name)
            if gate.policy().allows_by_name(std::slice::from_ref(name), &Claim::None) =>
        {
            gate.resolver.addresses(name).await
        }
        _ => Vec::new(),
    };
    let address = *addresses.first().ok_or_else(refused)?;
    let destination = SocketAddrV4::new(address, stale.destination.port());
    let mut flow = gate.flow(destination, stale.claim).await?;
    flow.judge().await?;
    Ok(flow)
}

/// Reads until the client's claim is clear. Returns it, all that was read, and how much of that
/// was passed on. An unfinished message goes on at once, since it may be a whole one in another
/// protocol, but the bytes that complete it wait for the verdict.
async fn hear_claim(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<(Claim, Vec<u8>, usize)> {
    let mut start = Vec::with_capacity(hello::MAX_BYTES);
    loop {
        let passed = start.len();
        if from.read_buf(&mut start).await? == 0 {
            return Ok((Claim::None, start, passed));
        }
        if let Some(claim) = hello::read_claim(&start) {
            return Ok((claim, start, passed));
        }
        to.write_all(&start[passed..]).await?;
    }
}

/// Copies one direction, starting with `buffer`, and passes on its end. A failed write is no
/// error here: the other direction must first deliver what that peer said before it hung up.
async fn pipe(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut buffer: Vec<u8>,
) -> io::Result<()> {
    while to.write_all(&buffer).await.is_ok() {
        buffer.clear();
        buffer.reserve_exact(BUFFER_BYTES);
        if from.read_buf(&mut buffer).await? == 0 {
            _ = to.shutdown().await;
            break;
        }
    }
    Ok(())
}
