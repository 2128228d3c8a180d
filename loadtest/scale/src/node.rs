//! A node without VMs. Towards the rest of the cluster it does what a real one does for a create,
//! over connections of its own. Its sandboxes never time out.

use std::{
    collections::BTreeMap,
    future::pending,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use coppice_events::Log;
use coppice_mtls::Identity;
use coppice_peers::Peers;
use coppice_proto::{
    Link, OrInternal, Reason, Role,
    internal::{
        LaunchRequest, NodeImportRequest, NodeStatus, Registration, SnapshotRecord, Usage,
        catalog_client::CatalogClient, scheduler_client::SchedulerClient,
    },
    refusals,
    v1::{
        DeleteResponse, Event, EventKind, ForkResult, NodeInfo, Resources, SandboxRef, Snapshot,
        fork_result,
    },
};
use coppice_records::{Guard, Records, Transaction, keys};
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::{net::TcpListener, time::sleep};
use tonic::Streaming;

use crate::{cluster::Cluster, rpc, sandbox};

/// More than a real node's, so that the cluster is never full.
const SEATS: u32 = 100_000;
const LARGEST: Resources = Resources { cpus: 32, memory_mib: 1 << 18, disk_mib: 1 << 20 };
const START_TRIES: usize = 10;
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Every node says that it has this cached. Otherwise the first would get all the early creates.
static TEMPLATE: OnceLock<String> = OnceLock::new();

pub struct Node {
    id: String,
    records: Records,
    peers: Peers,
    events: Log,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    usage: BTreeMap<String, Usage>,
    claimed: Vec<String>,
}

impl Node {
    pub async fn start(number: u32, cluster: &Cluster) -> Result<Arc<Self>> {
        let id = format!("simulated-{number}");
        let identity = Identity::load(&cluster.certificates(), Role::Node)?;
        let etcd = cluster.etcd_config();
        let records = patiently(|| coppice_records_etcd::connect(&etcd)).await?;
        let caller = identity.clone();
        let dial = Arc::new(move |role, peer: &Registration| caller.link(role, &peer.address));
        let peers = patiently(|| Peers::new(&records, dial.clone())).await?;
        let events = Log::open(cluster.directory().join(&id))?;
        tokio::spawn(coppice_events_kafka::forward(events.clone(), &cluster.kafka_config())?);

        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let me = Registration { id: id.clone(), address: listener.local_addr()?.to_string() };
        let membership =
            patiently(|| coppice_peers::join(&records, Role::Node, me.clone())).await?;
        let node = Arc::new(Self { id, records, peers, events, ledger: Mutex::default() });
        tokio::spawn(identity.serve(listener, node.service(), pending::<()>()));
        let reporter = node.clone();
        tokio::spawn(async move {
            let _registered = membership;
            reporter.keep_reporting().await;
        });
        Ok(node)
    }

    pub fn running(&self) -> u32 {
        self.ledger.lock().usage.values().map(|usage| usage.sandboxes).sum()
    }

    fn service(self: &Arc<Self>) -> Link {
        let (launcher, importer, deleter) = (self.clone(), self.clone(), self.clone());
        rpc::route([
            ("/Launch", rpc::method(move |request| launcher.clone().launch(request))),
            ("/Import", rpc::streaming(move |parts| importer.clone().import(parts))),
            ("/Delete", rpc::method(move |request| deleter.clone().delete(request))),
        ])
    }

    async fn launch(self: Arc<Self>, request: LaunchRequest) -> tonic::Result<Vec<ForkResult>> {
        let source = request.source.clone().unwrap_or_default();
        let source_id = source.record.as_ref().map_or("", SnapshotRecord::id);
        TEMPLATE.get_or_init(|| source_id.into());
        {
            let (mut ledger, size) = (self.ledger.lock(), source.resources.unwrap_or_default());
            let (usage, count) = (
                ledger.usage.entry(source.tenant.clone()).or_default(),
                request.sandbox_ids.len() as u32,
            );
            usage.sandboxes += count;
            usage.cpus += count * size.cpus;
            usage.memory_mib += u64::from(count) * u64::from(size.memory_mib);
            ledger.claimed.extend(request.grant.iter().map(|grant| grant.id.clone()));
        }

        let (node, request) = (&self, &request);
        let births = request.sandbox_ids.iter().zip(0..).map(|(id, index)| async move {
            let (key, record) = (keys::sandbox(id), sandbox::record(id, &node.id, request));
            let birth = Transaction::new().when(Guard::present(&keys::snapshot(source_id)));
            let birth = birth.when(Guard::at(&key, None)).put(&key, &record);
            node.records.commit(birth).await?.ok_or("a guard failed").or_internal("recording")?;
            node.events.append(Event {
                kind: EventKind::Created.into(),
                sandbox_id: id.clone(),
                epoch: record.epoch,
                sequence: record.sequence,
                tenant: record.tenant,
                node_id: record.node_id,
                snapshot_id: record.snapshot_id,
                ..Event::default()
            });
            Ok(ForkResult { index, result: record.sandbox.map(fork_result::Result::Sandbox) })
        });
        try_join_all(births).await
    }

    /// For `coppice-cluster init`.
    async fn import(
        self: Arc<Self>,
        mut parts: Streaming<NodeImportRequest>,
    ) -> tonic::Result<Vec<Snapshot>> {
        let first = parts.message().await?.unwrap_or_default();
        while parts.message().await?.is_some() {}
        let name = first.part.and_then(|part| part.options).unwrap_or_default().name;
        // Its maker would get all the early creates too.
        let record = sandbox::template(first.tenant, name, "retired".into());
        let pending = SnapshotRecord { pending: true, ..record.clone() };
        self.records.commit(Transaction::new().put(&keys::snapshot(record.id()), &pending)).await?;
        CatalogClient::new(self.peers.snapshotd()).publish(record.clone()).await?;
        Ok(record.snapshot.into_iter().collect())
    }

    /// For `coppice-cluster init`. The seat stays taken.
    async fn delete(self: Arc<Self>, request: SandboxRef) -> tonic::Result<Vec<DeleteResponse>> {
        let key = keys::sandbox(&request.sandbox_id);
        let removal = Transaction::new().when(Guard::present(&key)).remove(&key);
        let removed = self.records.commit(removal).await?;
        removed.ok_or_else(|| refusals::sandbox_not_found(&request.sandbox_id))?;
        Ok(vec![DeleteResponse {}])
    }

    async fn keep_reporting(&self) {
        let mut scheduler = SchedulerClient::new(self.peers.scheduler());
        loop {
            let status = self.status();
            let claims = status.claimed_grants.len();
            if scheduler.report(status).await.is_ok() {
                self.ledger.lock().claimed.drain(..claims);
            }
            sleep(HEARTBEAT).await;
        }
    }

    fn status(&self) -> NodeStatus {
        let ledger = self.ledger.lock();
        let running_sandboxes = ledger.usage.values().map(|usage| usage.sandboxes).sum();
        let info = NodeInfo {
            id: self.id.clone(),
            largest: Some(LARGEST),
            running_sandboxes,
            room: SEATS.saturating_sub(running_sandboxes),
            memory_mib: LARGEST.memory_mib,
            available_memory_mib: LARGEST.memory_mib,
            ..NodeInfo::default()
        };
        NodeStatus {
            info: Some(info),
            platform: Some(sandbox::platform()),
            usage: ledger.usage.clone(),
            claimed_grants: ledger.claimed.clone(),
            cached_snapshots: TEMPLATE.get().cloned().into_iter().collect(),
            ..NodeStatus::default()
        }
    }
}

/// A busy machine's etcd can answer late, which a real node also sits out.
async fn patiently<T, F>(attempt: impl Fn() -> F) -> tonic::Result<T>
where
    F: Future<Output = tonic::Result<T>>,
{
    for _ in 1..START_TRIES {
        match attempt().await {
            Err(error) if Reason::of(&error) == Some(Reason::Unavailable) => sleep(HEARTBEAT).await,
            outcome => return outcome,
        }
    }
    attempt().await
}
