//! What sandboxes start from: a snapshot, or a fork point made for them.

use std::{collections::BTreeMap, time::Duration};

use coppice_proto::{
    Reason, ids,
    internal::{Grant, HoldRequest, PlaceRequest, SnapshotRecord},
    time::{self, Timestamp},
    v1::{Resources, SnapshotRef},
};
use coppice_records::{Guard, Transaction, keys};
use tokio::{sync::OnceCell, time::Instant};
use tonic::Result;

use super::{Order, order::Origin};
use crate::{Gateway, limits};

/// Beyond a call's wait for room: time to start and graft its children, and for a repeat to come.
const KEPT_FOR: Duration = Duration::from_secs(30 * 60);

/// The scheduler gives a grant's room and quota to others after five seconds.
const GRANT_IS_GOOD_FOR: Duration = Duration::from_secs(3);

pub struct Source {
    record: SnapshotRecord,
    /// A node-local one, once another node has needed it.
    stored: OnceCell<SnapshotRecord>,
}

impl Source {
    pub fn new(record: SnapshotRecord) -> Self {
        Self { record, stored: OnceCell::new() }
    }

    pub fn id(&self) -> &str {
        self.record.id()
    }

    pub fn resources(&self) -> Resources {
        self.record.snapshot.as_ref().and_then(|it| it.resources).unwrap_or_default()
    }

    pub fn place(&self, resources: Resources, disk_only: bool) -> PlaceRequest {
        let loads_memory = !disk_only && resources == self.resources();
        let platform = self.record.manifest.as_ref().and_then(|it| it.platform.clone());
        PlaceRequest {
            resources: Some(resources),
            platform: platform.filter(|_| loads_memory),
            snapshot_id: self.id().into(),
            preferred_node_id: self.record.node_id.clone(),
            pinned: false,
        }
    }

    /// As `record_for`, but refuses if that took so long that the grant has lapsed.
    pub async fn record_for_grant(
        &self,
        gateway: &Gateway,
        grant: &Grant,
    ) -> Result<SnapshotRecord> {
        let began = Instant::now();
        let record = self.record_for(gateway, &grant.node_id).await?;
        if began.elapsed() > GRANT_IS_GOOD_FOR {
            return Err(Reason::NoCapacity.error("the room went while the snapshot was stored"));
        }
        Ok(record)
    }

    /// Its record, once that node can reach its layers.
    pub async fn record_for(&self, gateway: &Gateway, node_id: &str) -> Result<SnapshotRecord> {
        if self.record.node_id == node_id || !self.record.is_node_local() {
            return Ok(self.stored.get().unwrap_or(&self.record).clone());
        }
        self.stored.get_or_try_init(|| gateway.store(&self.record)).await.cloned()
    }
}

impl Order {
    /// Of what is kept for this call, should its gateway die or its caller hang up.
    pub(super) fn expiry(&self) -> Timestamp {
        time::after(self.limit.0.saturating_duration_since(Instant::now()) + KEPT_FOR)
    }
}

impl Gateway {
    /// Copies a snapshot to layer storage, unless it is there.
    #[tracing::instrument(target = "phase", name = "store", skip_all)]
    pub(crate) async fn store(&self, record: &SnapshotRecord) -> Result<SnapshotRecord> {
        if !record.is_node_local() {
            return Ok(record.clone());
        }
        metrics::counter!("coppice_gateway_stores_total").increment(1);
        let request = SnapshotRef { snapshot: record.id().into() };
        Ok(self.node(&record.node_id)?.store(request).await?.into_inner())
    }

    /// `pinned` is the id of the snapshot that an earlier call with the same key found.
    pub(super) async fn source(&self, order: &Order, pinned: Option<&str>) -> Result<Source> {
        let caller = &order.caller;
        let record = match (&order.origin, pinned) {
            (Origin::Sandbox(id), _) => return self.fork_point(order, id).await.map(Source::new),
            (_, Some(id)) => self.resolve(caller, id).await?,
            (Origin::Named(name), None) => self.resolve(caller, name).await?,
            (Origin::Image(image), None) => {
                let id = self.pulled(caller, image.clone(), order.resources).await?;
                self.resolve(caller, &id).await?
            }
        };
        let env = record.defaults.clone().unwrap_or_default().env;
        limits::options(&order.options, BTreeMap::new(), env)?;
        let source = Source::new(record);
        let disk_mib = source.resources().disk_mib;
        if ![0, disk_mib].contains(&order.resources.disk_mib) {
            let message = format!("the template's disk is fixed at {disk_mib} MiB");
            return Err(Reason::ImpossibleSize.error(message));
        }
        Ok(source)
    }

    #[tracing::instrument(target = "phase", name = "hold", skip_all)]
    async fn fork_point(&self, order: &Order, parent_id: &str) -> Result<SnapshotRecord> {
        let snapshot_id = order.keyed.as_ref().map_or_else(ids::snapshot, |it| it.fork_point_id());
        if order.keyed.is_some()
            && let Some(earlier) = self.prolong(&snapshot_id, order.expiry()).await?
        {
            return Ok(earlier);
        }
        let parent = self.own_record(&order.caller, parent_id).await?;
        let labels = parent.value.sandbox.clone().unwrap_or_default().labels;
        limits::options(
            &order.options,
            labels,
            parent.value.defaults.clone().unwrap_or_default().env,
        )?;
        let mut node = self.holder(&parent.value)?;
        let request = HoldRequest {
            sandbox_id: parent_id.into(),
            snapshot_id,
            disk_only: order.disk_only,
            expires_at: Some(order.expiry()),
            lease_id: order.options.lease_id.clone(),
        };
        Ok(node.hold(request).await?.into_inner())
    }

    /// The fork point that an earlier call left, which now lasts until `expiry`.
    async fn prolong(&self, id: &str, expiry: Timestamp) -> Result<Option<SnapshotRecord>> {
        let key = keys::snapshot(id);
        while let Some(stored) = self.records().get(&key).await?.filter(|it| !it.value.pending) {
            let change = Transaction::new().when(Guard::unchanged(&key, Some(&stored)));
            let mut record = stored.value;
            let point = record.fork_point.get_or_insert_default();
            if time::system(point.expires_at) < time::system(Some(expiry)) {
                point.expires_at = Some(expiry);
            }
            if self.records().commit(change.put(&key, &record)).await?.is_some() {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }
}
