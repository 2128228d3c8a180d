//! Two gRPC servers on sockets. The front one answers any call by calling the back one, which
//! works while it streams its reply.

use std::convert::Infallible;

use coppice_proto::{Link, Reason};
use coppice_telemetry::{ServerLayer, traced};
use futures::stream;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tonic::{
    body::Body,
    service::Routes,
    transport::{Endpoint, Server, server::TcpIncoming},
};
use tower::ServiceExt;
use tracing::{Instrument, info_span};

pub struct Services {
    pub front: Link,
    pub back: Link,
}

impl Services {
    pub fn start() -> Self {
        let back = listen(answering(async || {
            reply(|| {
                info_span!(target: "phase", "restore")
                    .in_scope(|| tracing::info!("restoring\n\"it\""))
            })
        }));
        let onward = traced(back.clone());
        let front = listen(answering(async move || {
            let launch = call(&onward, "/coppice.internal.v1.Node/Launch", None);
            launch.instrument(info_span!(target: "phase", "place")).await;
            reply(|| ())
        }));
        Self { front, back }
    }
}

pub fn refusing() -> Routes {
    answering(async || Reason::NoCapacity.error("full").into_http())
}

pub async fn call(link: &Link, path: &str, parent: Option<&str>) {
    let mut request = Request::post(path).header("content-type", "application/grpc");
    if let Some(parent) = parent {
        request = request.header("traceparent", parent);
    }
    let response = link.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
    let body = response.into_body().collect().await.unwrap();
    assert_eq!(body.trailers().unwrap()["grpc-status"], "0");
}

fn reply(work: fn()) -> Response<Body> {
    Response::new(Body::new(StreamBody::new(stream::once(async move {
        work();
        let ok = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        Ok::<_, Infallible>(Frame::trailers(ok))
    }))))
}

fn answering<F>(handler: impl FnOnce() -> F + Clone + Send + Sync + 'static) -> Routes
where
    F: Future<Output = Response<Body>> + Send,
{
    axum::Router::new().fallback(handler).into()
}

pub fn listen_at(routes: Routes, observed: bool) -> String {
    let incoming =
        TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap().with_nodelay(Some(true));
    let url = format!("http://{}", incoming.local_addr().unwrap());
    if observed {
        tokio::spawn(Server::builder().layer(ServerLayer).serve_with_incoming(routes, incoming));
    } else {
        tokio::spawn(Server::builder().serve_with_incoming(routes, incoming));
    }
    url
}

fn listen(routes: Routes) -> Link {
    Link::new(Endpoint::from_shared(listen_at(routes, true)).unwrap().connect_lazy())
}
