//! Request streams on their way through. One that breaks must not arrive as one that ended.

use std::{
    future::ready,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
};

use coppice_proto::{Link, Reason};
use futures::{Stream, StreamExt, stream};
use http::Request;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use tonic::{Code, Status, Streaming, body::Body, server::NamedService};
use tower::{Service, ServiceExt};

/// The first message of a request stream, which says what the call is about.
pub async fn peek<T>(requests: &mut Streaming<T>) -> tonic::Result<T> {
    requests.message().await?.ok_or_else(|| Reason::InvalidArgument.error("the stream is empty"))
}

/// A peeked stream, whole again. If it breaks it ends early, so this is only for content whose
/// receiver can tell: a tar with its end block, or data of a stated size.
pub fn resume<T: Send>(first: T, rest: Streaming<T>) -> impl Stream<Item = T> + Send {
    Breakage::default().resume(first, rest)
}

/// Why a request stream broke. A generated client cannot send a failing stream, so the failure goes
/// round it, to the link.
#[derive(Clone, Default)]
pub struct Breakage(Arc<OnceLock<Status>>);

impl Breakage {
    pub fn resume<T: Send>(self, first: T, rest: Streaming<T>) -> impl Stream<Item = T> + Send {
        let note = move |(): &mut (), next: tonic::Result<T>| {
            ready(next.map_err(|error| self.0.set(error)).ok())
        };
        stream::once(ready(first)).chain(rest.scan((), note))
    }

    /// A link whose requests fail, in place of their end, if the stream has broken.
    pub fn watch(&self, link: Link) -> Link {
        let breakage = self.clone();
        Link::new(link.map_request(move |request: Request<Body>| {
            let breakage = breakage.clone();
            let end = stream::iter([()]).filter_map(move |()| ready(breakage.error().map(Err)));
            request.map(|body| Body::new(StreamBody::new(BodyStream::new(body).chain(end))))
        }))
    }

    pub fn error(&self) -> Option<Status> {
        self.0.get().map(broken)
    }
}

fn broken(cause: &Status) -> Status {
    Reason::InvalidArgument.error(format!("the request stream broke: {:.200}", cause.message()))
}

/// A server to which a cancelled request stream is an error. tonic takes it for the stream's end.
#[derive(Clone)]
pub struct Strict<S>(pub S);

impl<S: NamedService> NamedService for Strict<S> {
    const NAME: &'static str = S::NAME;
}

impl<S: Service<Request<Body>>> Service<Request<Body>> for Strict<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> S::Future {
        let recast = |error: Status| match error.code() {
            Code::Cancelled => Status::aborted("the caller hung up"),
            _ => error,
        };
        self.0.call(request.map(|body| Body::new(body.map_err(recast))))
    }
}
