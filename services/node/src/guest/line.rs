//! The connection to envd. Callers make it themselves, so that a guest which ignores them holds up
//! nobody else: its owner stays free to pause or delete it.

use std::{sync::Arc, time::Duration};

use coppice_net::Namespace;
use coppice_proto::{Link, guest::ENVD_PORT};
use http::{Request, Uri, uri::Scheme};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    net::TcpStream,
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, body::Body};
use tower::BoxError;

use super::envd::PATIENCE;

/// What the node buffers for a stream that nobody reads.
const STREAM_WINDOW: u32 = 1 << 20;
/// Bounds all of one guest's streams together.
const CONNECTION_WINDOW: u32 = 256 << 20;
const FRAME_BYTES: u32 = 256 << 10;
/// Each takes a descriptor of the node's. Further tunnels go through envd.
const MAX_DIRECT_TUNNELS: usize = 64;
/// A firewall in the guest may drop what does not come from its loopback.
const DIAL_PATIENCE: Duration = Duration::from_millis(500);

/// Dropping it closes the socket, whatever streams are open.
pub struct Line {
    connection: Mutex<Option<Connection>>,
    namespace: Arc<Namespace>,
    direct_tunnels: Arc<Semaphore>,
}

impl Line {
    pub fn new(namespace: Arc<Namespace>) -> Arc<Self> {
        let direct_tunnels = Semaphore::new(MAX_DIRECT_TUNNELS).into();
        Arc::new(Self { connection: Mutex::default(), namespace, direct_tunnels })
    }

    /// Connects to a port past envd, if it answers on the guest's own address.
    pub async fn dial(&self, port: u32) -> Option<(TcpStream, OwnedSemaphorePermit)> {
        let port = u16::try_from(port).ok().filter(|port| ![0, ENVD_PORT].contains(port))?;
        let place = self.direct_tunnels.clone().try_acquire_owned().ok()?;
        let socket = timeout(DIAL_PATIENCE, self.namespace.connect(port)).await.ok()?.ok()?;
        Some((socket, place))
    }

    /// Connects again if the last connection broke. An error has no reason, as on a broken link.
    pub async fn link(&self) -> tonic::Result<Link> {
        let linking = async {
            let mut connection = self.connection.lock().await;
            if let Some(open) = connection.as_ref().filter(|it| !it.sender.is_closed()) {
                return Ok(open.link());
            }
            Ok(connection.insert(Connection::open(&self.namespace).await?).link())
        };
        let linked: Result<Link, BoxError> =
            timeout(PATIENCE, linking).await.unwrap_or_else(|late| Err(late.into()));
        linked.map_err(|error| Status::unknown(error.to_string()))
    }
}

struct Connection {
    sender: SendRequest<Body>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Connection {
    async fn open(namespace: &Namespace) -> Result<Self, BoxError> {
        let socket = namespace.connect(ENVD_PORT).await?;
        // A lingering socket would keep the namespace alive after its guest.
        socket.set_zero_linger()?;
        let (sender, driver) = Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PATIENCE / 4)
            .keep_alive_timeout(PATIENCE)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES)
            .handshake(TokioIo::new(socket))
            .await?;
        Ok(Self { sender, _driver: AbortOnDropHandle::new(tokio::spawn(driver)) })
    }

    fn link(&self) -> Link {
        let sender = self.sender.clone();
        Link::new(tower::service_fn(move |mut request: Request<Body>| {
            let mut sender = sender.clone();
            async move {
                let path = request.uri().path();
                *request.uri_mut() = Uri::builder()
                    .scheme(Scheme::HTTP)
                    .authority("envd")
                    .path_and_query(path)
                    .build()?;
                Ok::<_, BoxError>(sender.send_request(request).await?.map(Body::new))
            }
        }))
    }
}
