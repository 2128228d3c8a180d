//! The two listeners and their connections.

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use coppice_gateway::Gateway;
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    Config, drain,
    front::{Front, Peer},
    tls::{self, TlsError},
};

const MAX_CONNECTIONS: usize = 16_384;
const BACKLOG: u32 = 4096;
/// Each running command holds a stream.
const MAX_STREAMS: u32 = 10_000;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
/// Longer than SDKs keep an idle connection, so they never send on one that is being closed.
const IDLE_LIMIT: Duration = Duration::from_secs(620);
const PING_INTERVAL: Duration = Duration::from_secs(120);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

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
        let (plain, plain_address) = listen(config.e2b_listen)?;
        let (secure, secure_address) = listen(config.e2b_tls_listen)?;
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
    pub fn client_env(&self, api_key: &str) -> Vec<(String, String)> {
        let ca = self.local_ca.as_ref().map(|path| path.display().to_string());
        let variables = [
            ("E2B_API_KEY", Some(api_key)),
            ("E2B_DOMAIN", Some(&self.domain)),
            ("E2B_API_URL", Some(&self.url)),
            ("E2B_SANDBOX_URL", Some(&self.url)),
            ("E2B_VOLUME_API_URL", Some(&self.url)),
            ("COPPICE_E2B_CA", ca.as_deref()),
        ];
        variables
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?.into())))
            .collect()
    }

    /// Serves until `shutdown`, then gives requests in flight a moment to finish.
    pub async fn run(self, shutdown: impl Future<Output = ()> + Send) {
        let (slots, stop) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), CancellationToken::new());
        let (mut shutdown, mut connections) = (pin!(shutdown), JoinSet::new());
        loop {
            let (accepted, tls) = tokio::select! {
                () = &mut shutdown => break,
                Some(_) = connections.join_next() => continue,
                accepted = self.plain.accept() => (accepted, None),
                accepted = self.secure.accept() => (accepted, Some(self.acceptor.clone())),
            };
            let (socket, address) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    // Most likely out of descriptors, which trying again at once will not cure.
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_BACKOFF).await;
                    continue;
                }
            };
            let Ok(_slot) = slots.clone().try_acquire_owned() else { continue };
            let scheme = if tls.is_some() { "https" } else { "http" };
            let peer = Arc::new(Peer { address: address.ip(), scheme, _slot });
            let connection = Connection { front: self.front.clone(), peer, stop: stop.clone() };
            connections.spawn(async move {
                if let Err(error) = connection.open(socket, tls).await {
                    tracing::debug!(%address, %error, "a connection failed");
                }
            });
        }
        drop(self);
        stop.cancel();
        let _ = timeout(SHUTDOWN_GRACE, connections.join_all()).await;
    }
}

struct Connection {
    front: Arc<Front>,
    peer: Arc<Peer>,
    stop: CancellationToken,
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
        let Self { front, peer, stop } = self;
        let service = service_fn(move |request: http::Request<Incoming>| {
            let (front, peer) = (front.clone(), peer.clone());
            async move { Ok::<_, Infallible>(front.serve(request.map(drain::on_drop), peer).await) }
        });
        // The two kinds of connection share no trait.
        macro_rules! drive {
            ($connection:expr) => {{
                let mut connection = pin!($connection);
                if let Some(result) = stop.run_until_cancelled(connection.as_mut()).await {
                    return result;
                }
                connection.as_mut().graceful_shutdown();
                connection.await
            }};
        }
        let io = TokioIo::new(stream);
        if is_http2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL);
            builder.keep_alive_timeout(IDLE_LIMIT).max_concurrent_streams(MAX_STREAMS);
            // Room for many streams' windows, so that one stalled upload does not stall the rest.
            builder.initial_stream_window_size(512 << 10).initial_connection_window_size(16 << 20);
            drive!(builder.serve_connection(io, service))
        } else {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
            builder.preserve_header_case(true);
            drive!(builder.serve_connection(io, service).with_upgrades())
        }
    }
}

fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr), BindError> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let bound = socket.local_addr()?;
        Ok((socket.listen(BACKLOG)?, bound))
    };
    bind().map_err(|error| BindError::Listen(address, error))
}

fn dialable(mut address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    address
}
