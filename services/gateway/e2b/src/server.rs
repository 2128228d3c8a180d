//! The two listeners and their connections.

use std::{
    convert::Infallible,
    future::pending,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use coppice_gateway::Gateway;
use coppice_listener::Accepted;
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Config, drain,
    front::{Front, Peer},
    tls::{self, TlsError},
};

const MAX_CONNECTIONS: usize = 16_384;
/// Each running command holds a stream.
const MAX_STREAMS: u32 = 10_000;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
/// Longer than SDKs keep an idle connection, so they never send on one that is being closed.
const IDLE_LIMIT: Duration = Duration::from_secs(620);
const PING_INTERVAL: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("cannot listen for E2B clients on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot read the key for upload URLs from the records: {}", .0.message())]
    Records(#[from] tonic::Status),
}

pub struct Server {
    plain: TcpListener,
    secure: TcpListener,
    acceptor: TlsAcceptor,
    front: Arc<Front>,
    url: String,
    domain: String,
    local_ca: Option<PathBuf>,
}

impl Server {
    /// Writes the local CA's certificate, if there is need for one, under `state_dir`.
    pub async fn bind(
        config: Config,
        state_dir: &Path,
        gateway: Gateway,
    ) -> Result<Self, BindError> {
        let (plain, plain_address) = listen(config.e2b_listen).await?;
        let (secure, secure_address) = listen(config.e2b_tls_listen).await?;
        let (acceptor, local_ca) = tls::acceptor(&config, state_dir, |name, proposal| {
            let gateway = &gateway;
            async move { gateway.setting(&name, proposal).await }
        })
        .await?;
        let domain = config.e2b_domain.advertised(secure_address.port());
        let upload_key = gateway.secret("e2b-upload-key").await?;
        let front = Arc::new(Front::new(gateway, config.e2b_domain.name, &domain, &upload_key));
        let url = format!("http://{}", dialable(plain_address));
        Ok(Self { plain, secure, acceptor, front, url, domain, local_ca })
    }

    /// The variables that keep every call of E2B's SDKs and CLI away from E2B's cloud, and
    /// `COPPICE_E2B_CA`, the certificate to trust if a local CA is in use.
    pub fn endpoints(&self) -> Vec<(String, String)> {
        let urls = ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"];
        let mut variables = vec![("E2B_DOMAIN".into(), self.domain.clone())];
        variables.extend(urls.map(|name| (name.into(), self.url.clone())));
        let ca = self.local_ca.as_ref().map(|path| path.display().to_string());
        variables.extend(ca.map(|path| ("COPPICE_E2B_CA".into(), path)));
        variables
    }

    /// Serves until the future is dropped.
    pub async fn run(self) {
        let Self { plain, secure, acceptor, front, .. } = self;
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let serve = |listener, tls: Option<TlsAcceptor>| {
            let front = front.clone();
            let converse = move |accepted| converse(accepted, tls.clone(), front.clone());
            coppice_listener::serve(listener, slots.clone(), pending::<()>(), converse)
        };
        tokio::join!(serve(plain, None), serve(secure, Some(acceptor)));
    }
}

async fn converse(accepted: Accepted, tls: Option<TlsAcceptor>, front: Arc<Front>) {
    let Accepted { socket, address, slot: _slot, .. } = accepted;
    let scheme = if tls.is_some() { "https" } else { "http" };
    let peer = Arc::new(Peer { address: address.ip(), scheme, _slot });
    if let Err(error) = (Connection { front, peer }).open(socket, tls).await {
        tracing::debug!(%address, %error, "a connection failed");
    }
}

struct Connection {
    front: Arc<Front>,
    peer: Arc<Peer>,
}

impl Connection {
    async fn open(
        self,
        socket: TcpStream,
        tls: Option<TlsAcceptor>,
    ) -> Result<(), tower::BoxError> {
        socket.set_nodelay(true)?;
        let Some(tls) = tls else { return Ok(self.serve(socket, false).await?) };
        let stream = timeout(HANDSHAKE_LIMIT, tls.accept(socket)).await??;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(tls::HTTP2);
        Ok(self.serve(stream, is_http2).await?)
    }

    async fn serve<S>(self, stream: S, is_http2: bool) -> hyper::Result<()>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let Self { front, peer } = self;
        let service = service_fn(move |request: http::Request<Incoming>| {
            let (front, peer) = (front.clone(), peer.clone());
            async move { Ok::<_, Infallible>(front.serve(request.map(drain::on_drop), peer).await) }
        });
        let io = TokioIo::new(stream);
        if is_http2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL);
            builder.keep_alive_timeout(IDLE_LIMIT).max_concurrent_streams(MAX_STREAMS);
            // Room for many streams' windows, so that one stalled upload does not stall the rest.
            builder.initial_stream_window_size(512 << 10).initial_connection_window_size(16 << 20);
            builder.serve_connection(io, service).await
        } else {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
            builder.preserve_header_case(true);
            builder.serve_connection(io, service).with_upgrades().await
        }
    }
}

async fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr), BindError> {
    let refused = |error| BindError::Listen(address, error);
    let listener = TcpListener::bind(address).await.map_err(refused)?;
    let bound = listener.local_addr().map_err(refused)?;
    Ok((listener, bound))
}

fn dialable(mut address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    address
}
