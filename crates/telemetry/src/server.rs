//! The layer that gives each request its span and measures it.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Request, Response};
use http_body::{Body as _, Frame, SizeHint};
use tonic::{Status, body::Body};
use tower::{BoxError, Layer, Service};
use tracing::Instrument;

use crate::call::Call;

/// For `tonic::transport::Server::layer`, `axum::Router::layer`, or
/// `Link::new(ServerLayer.layer(routes))`. A request lasts until its response's body ends.
#[derive(Clone, Copy, Debug, Default)]
pub struct ServerLayer;

impl<S> Layer<S> for ServerLayer {
    type Service = Observed<S>;

    fn layer(&self, inner: S) -> Observed<S> {
        Observed(inner)
    }
}

#[derive(Clone, Debug)]
pub struct Observed<S>(S);

impl<S, In, Out> Service<Request<In>> for Observed<S>
where
    S: Service<Request<In>, Response = Response<Out>>,
    S::Future: Send + 'static,
    Out: http_body::Body<Data = Bytes> + Send + 'static,
    Out::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response<Body>, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let mut call = Call::begin(&request);
        let response = call.span.in_scope(|| self.0.call(request)).instrument(call.span.clone());
        Box::pin(async move {
            let response = response.await.inspect_err(|_| call.failed())?;
            call.saw_head(response.status(), response.headers());
            Ok(response.map(|body| Body::new(ObservedBody { body: Body::new(body), call })))
        })
    }
}

struct ObservedBody {
    body: Body,
    call: Call,
}

impl http_body::Body for ObservedBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { body, call } = &mut *self;
        // A streaming handler does its work here.
        let frame = ready!(call.span.in_scope(|| Pin::new(body).poll_frame(context)));
        match frame.as_ref().map(|frame| frame.as_ref().map(Frame::trailers_ref)) {
            Some(Ok(Some(trailers))) => call.saw_trailers(trailers),
            Some(Ok(None)) => {}
            Some(Err(_)) => call.failed(),
            None => call.saw_end(),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ObservedBody {
    fn drop(&mut self) {
        // A server does not poll a body that says that it is over.
        if self.body.is_end_stream() {
            self.call.saw_end();
        }
    }
}
