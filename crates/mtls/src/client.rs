//! The calling side.
//!
//! tonic's channel would not do: its waiting calls each try to connect in turn, so in a partition
//! the hundredth would fail only after a hundred timeouts.

use std::{io, sync::Arc, time::Duration};

use coppice_proto::{Link, Reason, Role};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use http::{Request, Response, Uri};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::{io::AsyncBufReadExt, net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;
use tonic::{Status, body::Body};
use tower::BoxError;

use crate::{
    Identity,
    credentials::{Credentials, dns_name, server_name},
    transport::{self, CONNECTION_WINDOW, FRAME_BYTES, HANDSHAKE_LIMIT, PING_INTERVAL, PING_LIMIT},
};

const CONNECT_LIMIT: Duration = Duration::from_secs(3);

type Attempt = Shared<BoxFuture<'static, Result<SendRequest<Body>, String>>>;

impl Identity {
    /// Connects on first use, and again whenever the connection is lost. A call that was never
    /// sent fails as `UNAVAILABLE`. One that breaks later has no reason, as it may have run.
    pub fn link(&self, server: Role, address: &str) -> Link {
        let (identity, address) = (self.clone(), address.into());
        let peer = Arc::new(Peer { identity, server, address, latest: Mutex::default() });
        Link::new(tower::service_fn(move |request| peer.clone().call(request)))
    }
}

struct Peer {
    identity: Identity,
    server: Role,
    address: String,
    latest: Mutex<Option<(Arc<Credentials>, Attempt)>>,
}

impl Peer {
    async fn call(self: Arc<Self>, mut request: Request<Body>) -> tonic::Result<Response<Body>> {
        let uri = Uri::builder().scheme("https").authority(dns_name(self.server));
        *request.uri_mut() = (uri.path_and_query(request.uri().path()).build())
            .map_err(|error| Status::from_error(error.into()))?;
        // A connection may turn out closed only when it is used, and then gives the call back.
        for _ in 0..2 {
            let mut sender = self.connection().await.map_err(|cause| self.unreachable(&cause))?;
            match sender.try_send_request(request).await {
                Ok(response) => return Ok(response.map(Body::new)),
                Err(mut failure) => match failure.take_message() {
                    Some(unsent) => request = unsent,
                    None => return Err(self.broken(failure.into_error())),
                },
            }
        }
        Err(self.unreachable("it closes each connection"))
    }

    /// The open connection, or the one attempt that all waiting calls share.
    fn connection(&self) -> Attempt {
        let credentials = self.identity.current();
        let mut latest = self.latest.lock();
        if let Some((made_with, attempt)) = &*latest
            && Arc::ptr_eq(made_with, &credentials)
            && attempt.peek().is_none_or(|it| it.as_ref().is_ok_and(|it| !it.is_closed()))
        {
            return attempt.clone();
        }
        let connecting = connect(credentials.clone(), self.server, self.address.clone());
        let attempt = connecting.map(|it| it.map_err(|error| error.to_string())).boxed().shared();
        // It runs to its end even if its callers give up, so no later one finds it timed out.
        tokio::spawn(attempt.clone());
        latest.insert((credentials, attempt)).1.clone()
    }

    fn unreachable(&self, cause: &str) -> Status {
        let (role, address) = (self.server.name(), &self.address);
        Reason::Unavailable.error(format!("cannot reach the {role} at {address}: {cause}"))
    }

    fn broken(&self, error: hyper::Error) -> Status {
        let (role, address) = (self.server.name(), &self.address);
        let cause = Status::from_error(error.into());
        if Reason::of(&cause).is_some() {
            // The request's own stream failed.
            return cause;
        }
        let message = format!("lost the {role} at {address} in a call: {}", cause.message());
        Status::new(cause.code(), message)
    }
}

async fn connect(
    credentials: Arc<Credentials>,
    server: Role,
    address: String,
) -> Result<SendRequest<Body>, BoxError> {
    let late = |_| io::Error::from(io::ErrorKind::TimedOut);
    let socket = timeout(CONNECT_LIMIT, TcpStream::connect(&address)).await.map_err(late)??;
    transport::tune(&socket)?;
    let handshake = async {
        let connector = TlsConnector::from(credentials.client.clone());
        let mut stream = connector.connect(server_name(server), socket).await?;
        // In TLS 1.3, only the server's first words show that it took our certificate.
        match stream.fill_buf().await? {
            [] => Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
            _ => Ok(stream),
        }
    };
    let stream = timeout(HANDSHAKE_LIMIT, handshake).await.map_err(late)??;
    let (sender, connection) = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_stream_window_size(transport::stream_window(server))
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .max_local_error_reset_streams(None)
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_LIMIT)
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(connection);
    Ok(sender)
}
