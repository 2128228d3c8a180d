//! A registry chooses where its client goes next, by redirects and token realms, and how much it
//! says. The client library limits neither, so each client talks through this SOCKS5 relay, which
//! dials by the egress rules and lets in only as many bytes as are expected.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use coppice_net::Egress;
use coppice_proto::{CHUNK_BYTES, Reason};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

const MAX_CONNECTIONS: usize = 256;
const VERSION: u8 = 5;

pub struct Guard {
    pub url: String,
    state: Arc<Mutex<State>>,
    relay: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    /// The sum of the open allowances.
    allowed: u64,
    unspent: u64,
    last_fault: Option<Status>,
}

/// While it lasts, that many more bytes may arrive.
pub struct Allowance(Arc<Mutex<State>>, u64);

impl Guard {
    pub async fn start(egress: Egress) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("socks5h://{}", listener.local_addr()?);
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let relay = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                if connections.len() < MAX_CONNECTIONS {
                    connections.spawn(serve(client, egress.clone(), shared.clone()));
                }
            }
        });
        Ok(Self { url, state, relay: AbortOnDropHandle::new(relay) })
    }

    pub fn is_alive(&self) -> bool {
        !self.relay.is_finished()
    }

    pub fn allow(&self, bytes: u64) -> Allowance {
        // Declared sizes are the registry's word, and must not overflow the sum.
        let bytes = bytes.min(1 << 44);
        let mut state = self.state.lock();
        state.allowed += bytes;
        state.unspent += bytes;
        Allowance(self.state.clone(), bytes)
    }

    /// Why a connection failed, which the protocol cannot tell the client.
    pub fn last_fault(&self) -> Option<Status> {
        self.state.lock().last_fault.clone()
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.allowed -= self.1;
        state.unspent = state.unspent.min(state.allowed);
    }
}

async fn serve(mut client: TcpStream, egress: Egress, state: Arc<Mutex<State>>) -> io::Result<()> {
    client.set_nodelay(true)?;
    let (host, port) = greet(&mut client).await?;
    let dialled = egress.dial(&host, port).await;
    state.lock().last_fault = dialled.as_ref().err().map(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => Reason::RegistryDenied.error(format!(
            "{host}:{port} is a private address, which the operator can open with --allow-private"
        )),
        _ => Reason::RegistryUnavailable.error(format!("cannot reach {host}:{port}: {error}")),
    });
    let mut server = dialled?;
    client.write_all(&[VERSION, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;

    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let inward = async {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let length @ 1.. = from_server.read(&mut buffer).await? {
            if !state.lock().spend(length as u64) {
                break;
            }
            to_client.write_all(&buffer[..length]).await?;
        }
        Ok(())
    };
    tokio::select! {
        sent = tokio::io::copy(&mut from_client, &mut to_server) => sent.map(drop),
        received = inward => received,
    }
}

impl State {
    fn spend(&mut self, bytes: u64) -> bool {
        let Some(unspent) = self.unspent.checked_sub(bytes) else {
            // With nothing expected, this is only an idle connection's goodbye.
            if self.allowed > 0 {
                self.last_fault = Some(crate::invalid("the registry's answer is too large"));
            }
            return false;
        };
        self.unspent = unspent;
        true
    }
}

/// RFC 1928, as far as the one client here uses it.
async fn greet(client: &mut TcpStream) -> io::Result<(String, u16)> {
    client.read_u8().await?;
    read_counted(client).await?;
    client.write_all(&[VERSION, 0]).await?;
    let host = match client.read_u32().await?.to_be_bytes() {
        [VERSION, 1, _, 1] => Ipv4Addr::from(client.read_u32().await?).to_string(),
        [VERSION, 1, _, 3] => String::from_utf8_lossy(&read_counted(client).await?).into(),
        [VERSION, 1, _, 4] => Ipv6Addr::from(client.read_u128().await?).to_string(),
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    Ok((host, client.read_u16().await?))
}

async fn read_counted(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}
