//! The way to another service. A client cannot tell a socket from a server in its own process.

use std::{
    fmt,
    path::PathBuf,
    task::{Context, Poll},
};

use futures::future::BoxFuture;
use http::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::{Status, body::Body, transport::Endpoint};
use tower::{BoxError, Service, ServiceExt, util::BoxCloneSyncService};

/// Give one to any generated client: `NodeClient::new(link)`.
#[derive(Clone)]
pub struct Link(BoxCloneSyncService<Request<Body>, Response<Body>, Status>);

impl Link {
    /// Wraps a channel, a generated server, or `Routes` of several.
    pub fn new<S>(service: S) -> Self
    where
        S: Service<Request<Body>, Response = Response<Body>> + Clone + Send + Sync + 'static,
        S::Error: Into<BoxError>,
        S::Future: Send + 'static,
    {
        Self(BoxCloneSyncService::new(
            service.map_err(|error: S::Error| Status::from_error(error.into())),
        ))
    }

    /// Connects on first use, and again whenever the connection is lost.
    pub fn unix(socket: PathBuf) -> Self {
        let connect = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        Self::new(Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect))
    }
}

impl Service<Request<Body>> for Link {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.0.call(request)
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Link")
    }
}
