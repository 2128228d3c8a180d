use std::{
    convert::Infallible,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use coppice_peers::{Candidate, Peers, join, standing_by};
use coppice_proto::{Link, Reason, Role, internal::Registration};
use coppice_records::Records;
use http::{Request, Response};
use http_body_util::BodyExt;
use tempfile::TempDir;
use tokio::time::timeout;
use tonic::{Result, body::Body};
use tower::ServiceExt;

const MOMENT: Duration = Duration::from_millis(200);

struct World {
    directory: TempDir,
    records: Records,
    peers: Peers,
    dials: Arc<AtomicUsize>,
}

/// A service's address says how it behaves. One that works answers with its address and the request.
async fn world() -> World {
    let directory = TempDir::new().unwrap();
    let records = Records::open(&directory.path().join("records")).unwrap();
    let dials = Arc::new(AtomicUsize::new(0));
    let (counted, dead) = (dials.clone(), directory.path().join("nobody"));
    let dial = move |_, peer: &Registration| {
        counted.fetch_add(1, Ordering::Relaxed);
        let address = peer.address.clone();
        match address.as_str() {
            "refuses" => Link::unix(dead.clone()),
            _ => Link::new(tower::service_fn(move |request| serve(address.clone(), request))),
        }
    };
    let peers = Peers::new(&records, Arc::new(dial)).await.unwrap();
    World { directory, records, peers, dials }
}

async fn serve(address: String, request: Request<Body>) -> Result<Response<Body>> {
    let asked = request.into_body().collect().await?.to_bytes();
    match address.as_str() {
        "hangs" => match pending::<Infallible>().await {},
        "breaks" => Err(tonic::Status::unknown("connection reset")),
        "stands by" => Ok(standing_by().into_http()),
        _ => Ok(Response::new(Body::new(format!("{address} {}", asked.escape_ascii())))),
    }
}

fn at(id: &str, address: &str) -> Registration {
    Registration { id: id.into(), address: address.into() }
}

async fn call(link: Link) -> Result<String> {
    let request = Request::post("/call").body(Body::new("hello".to_owned())).unwrap();
    let answer = within(link.oneshot(request)).await?.into_body().collect().await?;
    Ok(answer.to_bytes().escape_ascii().to_string())
}

async fn within<T>(work: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(60), work).await.expect("it never finished")
}

#[tokio::test]
async fn a_node_has_one_link_while_it_is_registered() {
    let World { directory: _kept, records, peers, dials } = world().await;
    assert_eq!(Reason::of(&peers.node_or_any("a").unwrap_err()), Some(Reason::Unavailable));
    let a = join(&records, Role::Node, at("a", "first")).await.unwrap();
    let _b = join(&records, Role::Node, at("b", "second")).await.unwrap();
    peers.caught_up().await.unwrap();
    assert_eq!(call(peers.node("a").unwrap()).await.unwrap(), "first hello");
    assert_eq!(call(peers.node_or_any("a").unwrap()).await.unwrap(), "first hello");
    assert_eq!(dials.load(Ordering::Relaxed), 1);
    assert!(peers.gateway("a").is_err());

    a.leave().await;
    peers.caught_up().await.unwrap();
    assert_eq!(*a.state().borrow(), None);
    assert_eq!(Reason::of(&peers.node("a").unwrap_err()), Some(Reason::NodeUnreachable));
    assert_eq!(call(peers.node_or_any("a").unwrap()).await.unwrap(), "second hello");
}

#[tokio::test]
async fn a_newer_process_takes_an_id_and_the_older_one_stands_aside() {
    let World { directory: _kept, records, peers, .. } = world().await;
    let reached = async || {
        peers.caught_up().await.unwrap();
        call(peers.gateway("g").unwrap()).await.unwrap()
    };
    let old = join(&records, Role::Gateway, at("g", "old")).await.unwrap();
    assert_eq!(reached().await, "old hello");
    let (new, mut state) =
        (join(&records, Role::Gateway, at("g", "new")).await.unwrap(), old.state());
    within(state.wait_for(Option::is_none)).await.unwrap();
    assert!(timeout(MOMENT, state.changed()).await.is_err());
    assert_eq!(reached().await, "new hello");

    drop(new);
    within(state.wait_for(|&session| session == Some(2))).await.unwrap();
    assert_eq!(reached().await, "old hello");
}

#[tokio::test]
async fn a_call_to_the_scheduler_outlasts_leaders_that_fail() {
    let World { directory: _kept, records, peers, .. } = world().await;
    let mut answer = tokio::spawn(call(peers.scheduler()));
    for manner in ["refuses", "hangs", "breaks", "stands by"] {
        let mut leader = Candidate::new(&records, at(manner, manner)).await.unwrap();
        within(leader.win()).await;
        assert!(timeout(MOMENT, &mut answer).await.is_err());
        leader.withdraw().await;
    }
    let mut leader = Candidate::new(&records, at("good", "good")).await.unwrap();
    within(leader.win()).await;
    assert_eq!(answer.await.unwrap().unwrap(), "good hello");

    let mut standby = Candidate::new(&records, at("next", "next")).await.unwrap();
    assert!(timeout(MOMENT, standby.win()).await.is_err());
    leader.withdraw().await;
    assert_eq!(Reason::of(&call(peers.scheduler()).await.unwrap_err()), Some(Reason::Unavailable));
}

#[tokio::test]
async fn calls_avoid_a_snapshotd_that_fails_and_are_never_sent_half() {
    let World { directory: _kept, records, peers, .. } = world().await;
    let mut members = Vec::new();
    for manner in ["refuses", "breaks", "one", "two"] {
        members.push(join(&records, Role::Snapshotd, at(manner, manner)).await.unwrap());
    }
    peers.caught_up().await.unwrap();
    let mut outcomes = Vec::new();
    for _ in 0..12 {
        outcomes.push(call(peers.snapshotd()).await.map_err(|error| Reason::of(&error)));
    }
    let count = |wanted: Result<&str, _>| {
        outcomes.iter().filter(|it| it.as_deref().map_err(|it| *it) == wanted).count()
    };
    let (one, two) = (count(Ok("one hello")), count(Ok("two hello")));
    assert_eq!((count(Err(Some(Reason::Unavailable))), one + two), (1, 11));
    assert!(one > 0 && two > 0);
}
