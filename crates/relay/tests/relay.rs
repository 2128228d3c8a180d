//! Two relays in a row, as in a gateway and a node, before a scripted guest.

use std::{convert::Infallible, future::ready, sync::Arc, time::Duration};

use coppice_proto::{
    Link, Reason, Replies, time,
    v1::{
        commands_client::CommandsClient,
        ports_client::PortsClient,
        ports_server::{Ports, PortsServer},
        *,
    },
};
use coppice_relay::{Hop, Router};
use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use tonic::{
    Extensions, Request, Response, Result, Status, Streaming, body::Body, service::Routes,
};
use tower::{ServiceExt, service_fn};

#[derive(Clone)]
struct Way {
    link: Link,
    trusted: bool,
    _open: Arc<()>,
}

impl Router for Way {
    type Hop = Self;

    async fn route(&self, _: &Extensions, id: &str) -> Result<Self> {
        if id == "paused" && !self.trusted {
            return Err(Reason::SandboxPaused.error(""));
        }
        Ok(self.clone())
    }
}

impl Hop for Way {
    fn link(&self) -> Link {
        self.link.clone()
    }

    fn queued(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn is_trusted(&self) -> bool {
        self.trusted
    }
}

fn relays(guest: Link, open: &Arc<()>) -> Link {
    [false, true].into_iter().fold(guest, |link, trusted| {
        let way = Way { link, trusted, _open: open.clone() };
        Link::new(coppice_relay::add_to(Routes::default(), way))
    })
}

async fn exec(id: &str, script: Vec<Result<command_event::Event>>) -> Result<Vec<CommandEvent>> {
    let answer = service_fn(move |_: Request<ExecRequest>| {
        let events = stream::iter(script.clone()).map_ok(|it| CommandEvent { event: Some(it) });
        ready(Ok(Response::new(events)))
    });
    let guest = service_fn(move |request: http::Request<Body>| {
        let (mut grpc, answer) =
            (tonic::server::Grpc::new(tonic_prost::ProstCodec::default()), answer.clone());
        async move { Ok::<_, Infallible>(grpc.server_streaming(answer, request).await) }
    });
    let mut commands = CommandsClient::new(relays(Link::new(guest), &Arc::default()));
    let request = ExecRequest { sandbox_id: id.into(), ..ExecRequest::default() };
    commands.exec(request).await?.into_inner().try_collect().await
}

#[tokio::test]
async fn the_relays_and_not_the_guest_say_what_started_and_what_waited() {
    use command_event::Event;
    let started = || Ok(Event::Started(Started::default()));
    let claim = |reason: Reason| {
        let mut error = reason.error("");
        error.metadata_mut().insert("coppice-started", "false".parse().unwrap());
        Err(error)
    };
    for (id, script, expected) in [
        ("paused", vec![], "false"),
        ("", vec![Err(Reason::UserNotFound.error(""))], "false"),
        ("", vec![claim(Reason::GuestUnresponsive)], "unknown"),
        ("", vec![], "unknown"),
        ("", vec![started()], "true"),
        ("", vec![started(), claim(Reason::UserNotFound)], "true"),
    ] {
        let error = exec(id, script).await.unwrap_err();
        assert_eq!(error.metadata().get("coppice-started").unwrap(), expected, "{error}");
    }
    let exit = |seconds| {
        Event::Exit(Exit {
            queued: Some(time::span(Duration::from_secs(seconds))),
            ..Exit::default()
        })
    };
    let events = exec("", vec![started(), Ok(exit(99)), Ok(exit(99))]).await.unwrap();
    assert_eq!(events[1..], [CommandEvent { event: Some(exit(2)) }]);
}

/// Replies with how its request stream ended.
struct Listener;

#[tonic::async_trait]
impl Ports for Listener {
    type TunnelStream = Replies<TunnelResponse>;

    async fn tunnel(
        &self,
        call: Request<Streaming<TunnelRequest>>,
    ) -> Result<Response<Self::TunnelStream>> {
        let ending = call.into_inner().try_collect::<Vec<_>>();
        let reply = |ending: Result<_>| {
            Ok(TunnelResponse { data: if ending.is_ok() { "ended" } else { "broke" }.into() })
        };
        Ok(Response::new(stream::once(ending).map(reply).boxed()))
    }
}

#[tokio::test]
async fn a_broken_request_stream_arrives_broken_and_hops_last_as_long_as_the_call() {
    for (failure, expected) in [
        (None, "ended"),
        (Some(Status::cancelled("")), "broke"),
        (Some(Status::internal("")), "broke"),
    ] {
        let open = Arc::default();
        let link = relays(Link::new(PortsServer::new(Listener)), &open);
        let link = Link::new(link.map_request(move |request: http::Request<Body>| {
            let end = stream::iter(failure.clone().map(Err));
            request.map(|body| Body::new(StreamBody::new(BodyStream::new(body).chain(end))))
        }));
        let (mut ports, idle) = (PortsClient::new(link), Arc::strong_count(&open));
        let call = ports.tunnel(stream::iter(vec![TunnelRequest::default(); 2]));
        let replies = call.await.unwrap().into_inner();
        assert_eq!(Arc::strong_count(&open), idle + 2);
        assert_eq!(replies.try_collect::<Vec<_>>().await.unwrap()[0].data, expected);
        assert_eq!(Arc::strong_count(&open), idle);
    }
}
