//! Real schedulers and records, and nodes that only keep records as real ones would.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use coppice_peers::{Membership, Peers, join};
use coppice_proto::{
    Link, Reason, Role,
    internal::{Registration, scheduler_client::SchedulerClient},
    v1::SandboxRef,
};
use coppice_records::{Records, Transaction, keys};
use coppice_scheduler::Scheduler;
use parking_lot::Mutex;
use tempfile::TempDir;
use tonic::{Request, Response, Result, body::Body, server::Grpc};
use tower::service_fn;

pub struct World {
    pub records: Records,
    pub nodes: Arc<Nodes>,
    peers: Peers,
    schedulers: Arc<Mutex<HashMap<String, Link>>>,
    _directory: TempDir,
}

#[derive(Default)]
pub struct Nodes {
    /// Those that succeeded, as `node Method sandbox`.
    pub calls: Mutex<Vec<String>>,
    pub are_failing: AtomicBool,
}

fn named(id: &str) -> Registration {
    Registration { id: id.into(), address: String::new() }
}

impl World {
    pub async fn new() -> Self {
        let _directory = TempDir::new().unwrap();
        let records = Records::open(&_directory.path().join("records")).unwrap();
        let (nodes, schedulers) = <(Arc<Nodes>, Arc<Mutex<HashMap<String, Link>>>)>::default();
        let known = (nodes.clone(), schedulers.clone(), records.clone());
        let dial = move |role, peer: &Registration| match role {
            Role::Scheduler => known.1.lock()[&peer.id].clone(),
            _ => known.0.clone().link(peer.id.clone(), known.2.clone()),
        };
        let peers = Peers::new(&records, Arc::new(dial)).await.unwrap();
        Self { records, nodes, peers, schedulers, _directory }
    }

    pub async fn scheduler(&self, id: &str) -> Scheduler {
        let started = coppice_scheduler::start(self.records.clone(), self.peers.clone(), named(id));
        let scheduler = started.await.unwrap();
        self.schedulers.lock().insert(id.into(), Link::new(scheduler.routes()));
        scheduler
    }

    pub async fn node(&self, id: &str) -> Membership {
        let membership = join(&self.records, Role::Node, named(id)).await.unwrap();
        self.peers.caught_up().await.unwrap();
        membership
    }

    pub fn client(&self) -> SchedulerClient<Link> {
        SchedulerClient::new(self.peers.scheduler())
    }

    pub async fn commit(&self, transaction: Transaction) {
        self.records.commit(transaction).await.unwrap().unwrap();
    }

    /// The ids of all sandboxes, and then of all snapshots.
    pub async fn left(&self) -> String {
        let view = self.records.view();
        let (sandboxes, snapshots) = (keys::sandboxes(), keys::snapshots());
        let (sandboxes, snapshots) =
            tokio::try_join!(view.list(&sandboxes), view.list(&snapshots)).unwrap();
        let ids = sandboxes.iter().map(|it| it.value.id());
        ids.chain(snapshots.iter().map(|it| it.value.id())).collect::<Vec<_>>().join(" ")
    }

    pub async fn until_left(&self, wanted: &str) {
        eventually(async || self.left().await == wanted).await;
    }
}

impl Nodes {
    /// Both `Delete` and `Settle` remove the record.
    fn link(self: Arc<Self>, id: String, records: Records) -> Link {
        Link::new(service_fn(move |request: http::Request<Body>| {
            let called = format!("{id} {}", request.uri().path().rsplit('/').next().unwrap());
            let (nodes, records) = (self.clone(), records.clone());
            let serve = service_fn(move |call: Request<SandboxRef>| {
                nodes.clone().serve(records.clone(), called.clone(), call.into_inner().sandbox_id)
            });
            async move {
                let mut grpc = Grpc::new(tonic_prost::ProstCodec::default());
                Ok::<_, Infallible>(grpc.unary(serve, request).await)
            }
        }))
    }

    async fn serve(
        self: Arc<Self>,
        records: Records,
        called: String,
        id: String,
    ) -> Result<Response<()>> {
        if self.are_failing.load(Ordering::Relaxed) {
            return Err(Reason::Unavailable.error("not now"));
        }
        self.calls.lock().push(format!("{called} {id}"));
        records.commit(Transaction::new().remove(&keys::sandbox(&id))).await?;
        Ok(Response::new(()))
    }
}

pub fn reason<T>(outcome: Result<T>) -> Option<Reason> {
    Reason::of(&outcome.err()?)
}

pub async fn within<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it never finished")
}

pub async fn eventually(mut holds: impl AsyncFnMut() -> bool) {
    within(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}
