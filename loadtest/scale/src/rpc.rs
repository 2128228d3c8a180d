//! Serves single methods, where a generated server would need all of a service's.

use std::{convert::Infallible, future::ready};

use coppice_proto::{Link, Replies};
use futures::{FutureExt, StreamExt, stream};
use http::Request;
use prost::Message;
use tonic::{Response, Status, Streaming, body::Body, server::Grpc};
use tonic_prost::ProstCodec;
use tower::{ServiceExt, service_fn};

/// On the wire, every kind of method is a stream each way.
pub fn streaming<In, Out, F>(
    handler: impl Fn(Streaming<In>) -> F + Clone + Send + Sync + 'static,
) -> Link
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    F: Future<Output = tonic::Result<Vec<Out>>> + Send + 'static,
{
    let method = service_fn(move |request: tonic::Request<Streaming<In>>| {
        handler(request.into_inner()).map(|replies| {
            let replies: Replies<Out> = stream::iter(replies?).map(Ok).boxed();
            Ok::<_, Status>(Response::new(replies))
        })
    });
    Link::new(service_fn(move |request: Request<Body>| {
        let method = method.clone();
        async move {
            let mut grpc = Grpc::new(ProstCodec::<Out, In>::default());
            Ok::<_, Infallible>(grpc.streaming(method, request).await)
        }
    }))
}

/// A method that takes one message.
pub fn method<In, Out, F>(handler: impl Fn(In) -> F + Clone + Send + Sync + 'static) -> Link
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    F: Future<Output = tonic::Result<Vec<Out>>> + Send + 'static,
{
    streaming(move |mut requests: Streaming<In>| {
        let handler = handler.clone();
        async move { handler(requests.message().await?.unwrap_or_default()).await }
    })
}

/// Chooses by how a call's path ends.
pub fn route<const N: usize>(methods: [(&'static str, Link); N]) -> Link {
    let methods = std::sync::Arc::new(methods);
    Link::new(service_fn(move |request: Request<Body>| {
        let path = request.uri().path();
        match methods.iter().find(|(name, _)| path.ends_with(name)) {
            Some((_, method)) => method.clone().oneshot(request).left_future(),
            None => ready(Ok(Status::unimplemented(path).into_http())).right_future(),
        }
    }))
}
