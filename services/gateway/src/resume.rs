//! Resume and rollback, which need room if their sandbox is paused.

use coppice_proto::{
    Link, OrInternal, Reason,
    internal::{
        Grant, NodeResumeRequest, NodeRollbackRequest, PlaceRequest, SandboxRecord,
        node_client::NodeClient,
    },
    refusals::sandbox_paused,
    time::{self, Span},
    v1::{ResumeRequest, RollbackRequest, Sandbox, SandboxRef, SandboxState, Transition},
};
use futures::TryStreamExt;
use tokio::time::sleep;
use tonic::Result;
use tracing::{Instrument, info_span};

use crate::{
    Caller, Gateway, call::WaitLimit, launch::Source, links::is_refusal, queue::Queue,
    routing::Found,
};

/// Where to ask for a sandbox to run.
struct Seat {
    node: NodeClient<Link>,
    node_id: String,
    grant: Option<Grant>,
    queued: Option<Span>,
}

impl Gateway {
    pub(crate) async fn resume_sandbox(
        &self,
        found: Found,
        request: ResumeRequest,
        limit: WaitLimit,
    ) -> Result<Transition> {
        let record = &found.value;
        let platform = record.head.as_ref().and_then(|head| head.platform.clone());
        let place = PlaceRequest {
            resources: record.sandbox.as_ref().and_then(|it| it.resources),
            platform: platform.filter(|_| !request.disk_only),
            snapshot_id: record.snapshot_id.clone(),
            preferred_node_id: record.node_id.clone(),
            pinned: false,
        };
        let queue = self.queue(&record.tenant, place, request.queueing, limit);
        let keeps_deadline = record.state() == SandboxState::Paused && request.timeout.is_none();
        let request = &request;
        self.seated(found, &queue, |Seat { mut node, grant, queued, .. }| async move {
            if keeps_deadline && grant.is_none() {
                return resumed_by_another(node, &request.sandbox_id).await;
            }
            let request = NodeResumeRequest { resume: Some(request.clone()), grant };
            let mut resumed = node.resume(request).await?.into_inner();
            resumed.sandbox.get_or_insert_default().queued = queued;
            Ok(resumed)
        })
        .await
    }

    pub(crate) async fn roll_back(
        &self,
        caller: &Caller,
        request: RollbackRequest,
        limit: WaitLimit,
    ) -> Result<Sandbox> {
        let found = self.own_record(caller, &request.sandbox_id).await?;
        let target = Source::new(self.resolve(caller, &request.snapshot).await?);
        let size = found.value.sandbox.as_ref().and_then(|it| it.resources).unwrap_or_default();
        if target.resources() != size {
            let message = "a sandbox can roll back only to a snapshot of its own size";
            return Err(Reason::InvalidArgument.error(message));
        }
        let queue = self.queue(&caller.tenant, target.place(size, false), request.queueing, limit);
        let (target, id) = (&target, &request.sandbox_id);
        self.seated(found, &queue, |Seat { mut node, node_id, grant, queued }| async move {
            let target = Some(match &grant {
                Some(grant) => target.record_for_grant(self, grant).await?,
                None => target.record_for(self, &node_id).await?,
            });
            let request = NodeRollbackRequest { sandbox_id: id.clone(), target, grant };
            Ok(Sandbox { queued, ..node.rollback(request).await?.into_inner() })
        })
        .await
    }

    /// Makes a request that leaves the sandbox running, and again if the node had no room after
    /// all, or the sandbox was paused or moved on the way.
    async fn seated<T, F: Future<Output = Result<T>>>(
        &self,
        mut found: Found,
        queue: &Queue,
        ask: impl Fn(Seat) -> F,
    ) -> Result<T> {
        let (id, mut refusals) = (found.value.id().to_owned(), 0);
        loop {
            let seat = if found.value.state() == SandboxState::Paused {
                // Another gateway may resume or delete it while this one waits.
                let unpaused = self.directory().until(&id, |now| {
                    now.revision > found.revision && now.value.state() != SandboxState::Paused
                });
                let grant = first_grant(queue).instrument(info_span!(target: "phase", "queue"));
                let grant = tokio::select! {
                    grant = grant => Some(grant?),
                    () = unpaused => None,
                };
                let Some(grant) = grant else {
                    found = self.record(&id).await?;
                    continue;
                };
                self.granted_seat(grant, queue)
            } else {
                Ok(self.present_seat(&found.value)?)
            };
            let had_grant = found.value.state() == SandboxState::Paused;
            let error = match async { ask(seat?).await }.await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let reason = Reason::of(&error);
            let misdirected = matches!(
                reason,
                Some(Reason::SandboxPaused | Reason::Unavailable | Reason::NoCapacity)
            );
            if !misdirected {
                return Err(error);
            }
            let before = std::mem::replace(&mut found, self.record(&id).await?);
            if !(had_grant && is_refusal(&error)) && before.revision == found.revision {
                return Err(error);
            }
            sleep(queue.pause_after(error, refusals)?).await;
            refusals += 1;
        }
    }

    fn granted_seat(&self, grant: Grant, queue: &Queue) -> Result<Seat> {
        Ok(Seat {
            node: self.chosen_node(&grant.node_id)?,
            node_id: grant.node_id.clone(),
            grant: Some(grant),
            queued: Some(time::span(queue.waited())),
        })
    }

    fn present_seat(&self, record: &SandboxRecord) -> Result<Seat> {
        let node_id = record.node_id.clone();
        Ok(Seat { node: self.holder(record)?, node_id, grant: None, queued: None })
    }
}

/// A second resume would extend the deadline that the first one set or kept.
async fn resumed_by_another(mut node: NodeClient<Link>, id: &str) -> Result<Transition> {
    let sandbox = node.settle(SandboxRef { sandbox_id: id.into() }).await?.into_inner();
    if sandbox.state() != SandboxState::Running {
        return Err(sandbox_paused(id));
    }
    Ok(Transition { sandbox: Some(sandbox), changed: false })
}

async fn first_grant(queue: &Queue) -> Result<Grant> {
    queue.join(1).await?.try_next().await?.ok_or("no grant came").or_internal("waiting for room")
}
