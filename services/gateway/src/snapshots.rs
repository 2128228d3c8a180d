//! `coppice.v1.Snapshots`.

use coppice_proto::{
    OrInternal, Reason, Replies, ids,
    internal::{
        KeepRequest, ListCatalogRequest, NodeImportRequest, NodePullRequest, NodeSnapshotRequest,
        PlaceRequest, SnapshotQuery, SnapshotRecord,
    },
    v1::{snapshots_server::Snapshots, *},
};
use coppice_records::keys;
use coppice_relay::{peek, resume};
use futures::StreamExt;
use tonic::{Request, Response, Result, Streaming};

use crate::{Caller, Gateway, call::WaitLimit, limits, relay::holds};

const DEFAULT_RESOURCES: Resources = Resources { cpus: 1, memory_mib: 512, disk_mib: 8192 };

impl Gateway {
    /// As of now. Creates come in crowds that name one template, and share the call to snapshotd.
    #[tracing::instrument(target = "phase", name = "resolve", skip_all)]
    pub(crate) async fn resolve(&self, caller: &Caller, name: &str) -> Result<SnapshotRecord> {
        limits::reference(name)?;
        let read = async { Ok(self.catalog().resolve(query(caller, name)).await?.into_inner()) };
        self.state.resolutions.get((caller.tenant.clone(), name.into()), read).await
    }

    /// The id of an image's snapshot.
    pub(crate) async fn pulled(
        &self,
        caller: &Caller,
        image: Image,
        resources: Resources,
    ) -> Result<String> {
        let request = PullRequest { image: Some(image), resources: Some(resources), boot: false };
        let mut events = self.start_pull(caller, request).await?;
        while let Some(PullEvent { event }) = events.message().await? {
            if let Some(pull_event::Event::Snapshot(snapshot)) = event {
                return Ok(snapshot.id);
            }
        }
        Err("no result").or_internal("pulling an image")
    }

    async fn start_pull(
        &self,
        caller: &Caller,
        mut pull: PullRequest,
    ) -> Result<Streaming<PullEvent>> {
        let resources = Some(pull.resources.unwrap_or_default().or(DEFAULT_RESOURCES));
        pull.resources = resources;
        let mut node = self.place(PlaceRequest { resources, ..PlaceRequest::default() }).await?;
        let request = NodePullRequest { tenant: caller.tenant.clone(), pull: Some(pull) };
        Ok(node.pull(request).await?.into_inner())
    }
}

#[tonic::async_trait]
impl Snapshots for Gateway {
    type PullStream = Replies<PullEvent>;

    async fn create(&self, call: Request<CreateSnapshotRequest>) -> Result<Response<Snapshot>> {
        let (limit, (caller, request)) = (WaitLimit::of(call.extensions()), Caller::with(call)?);
        limits::template_name(&request.name)?;
        limits::labels(&request.labels)?;
        let keyed = self.keyed(&caller, &request.idempotency_key, "snapshot", &request).await?;
        let snapshot_id = keyed.as_ref().map_or_else(ids::snapshot, |it| it.snapshot_id());
        if let Some(keyed) = &keyed
            && let Some(earlier) = self.records().get(&keys::snapshot(&snapshot_id)).await?
        {
            keyed.check(&earlier.value.request_digest)?;
            if !earlier.value.pending {
                return Ok(Response::new(earlier.value.snapshot.unwrap_or_default()));
            }
        }
        let mut found = self.own_record(&caller, &request.sandbox_id).await?;
        // Writes that it has not synced reach its disk only if it runs.
        if request.disk_only && holds(&found, |it| it.asleep) {
            found = self.wake(found, (limit, Priority::Normal)).await?;
        }
        let request_digest = keyed.map(|it| it.digest).unwrap_or_default();
        let request = NodeSnapshotRequest { snapshot: Some(request), snapshot_id, request_digest };
        self.holder(&found.value)?.snapshot(request).await
    }

    async fn promote(&self, call: Request<PromoteRequest>) -> Result<Response<Snapshot>> {
        let (caller, PromoteRequest { snapshot, name }) = Caller::with(call)?;
        limits::template_name(&name)?;
        let record = self.resolve(&caller, &snapshot).await?;
        if record.tenant != caller.tenant {
            return Err(Reason::Forbidden.error("the snapshot belongs to another tenant"));
        }
        self.store(&record).await?;
        self.catalog().keep(KeepRequest { snapshot: Some(query(&caller, record.id())), name }).await
    }

    async fn import(&self, call: Request<Streaming<ImportRequest>>) -> Result<Response<Snapshot>> {
        let (caller, mut rest) = (Caller::of(call.extensions())?, call.into_inner());
        let mut first = peek(&mut rest).await?;
        let missing = || Reason::InvalidArgument.error("the first message must hold the options");
        let options = first.options.as_mut().ok_or_else(missing)?;
        limits::template_name(&options.name)?;
        limits::length("user", &options.user, limits::MAX_NAME_BYTES)?;
        if options.shared {
            caller.must_be_admin("share a template")?;
        }
        let resources = Some(options.resources.unwrap_or_default().or(DEFAULT_RESOURCES));
        options.resources = resources;

        let mut node = self.place(PlaceRequest { resources, ..PlaceRequest::default() }).await?;
        let mut tenant = caller.tenant;
        let wrap =
            move |part| NodeImportRequest { tenant: std::mem::take(&mut tenant), part: Some(part) };
        node.import(resume(first, rest).map(wrap)).await
    }

    async fn pull(&self, call: Request<PullRequest>) -> Result<Response<Self::PullStream>> {
        let events = self.start_pull(&Caller::of(call.extensions())?, call.into_inner()).await?;
        Ok(Response::new(events.boxed()))
    }

    async fn get(&self, call: Request<SnapshotRef>) -> Result<Response<Snapshot>> {
        let record =
            self.resolve(&Caller::of(call.extensions())?, &call.get_ref().snapshot).await?;
        Ok(Response::new(record.snapshot.unwrap_or_default()))
    }

    async fn list(
        &self,
        call: Request<ListSnapshotsRequest>,
    ) -> Result<Response<ListSnapshotsResponse>> {
        let (Caller { tenant, .. }, filter) = Caller::with(call)?;
        limits::labels(&filter.labels)?;
        limits::filters([&filter.sandbox_id, &filter.name, &filter.lease_id])?;
        self.catalog().list(ListCatalogRequest { tenant, filter: Some(filter) }).await
    }

    async fn delete(&self, call: Request<SnapshotRef>) -> Result<Response<DeleteResponse>> {
        limits::reference(&call.get_ref().snapshot)?;
        self.catalog()
            .delete(query(&Caller::of(call.extensions())?, &call.get_ref().snapshot))
            .await
    }
}

fn query(caller: &Caller, name: &str) -> SnapshotQuery {
    SnapshotQuery { tenant: caller.tenant.clone(), admin: caller.admin, snapshot: name.into() }
}
