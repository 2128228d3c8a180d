//! Create and fork: one origin, and a birth for each id.

use std::sync::Arc;

use coppice_proto::{
    Reason, Replies,
    internal::{FromSnapshot, LaunchRequest, SandboxRecord, launch_request::Source},
    refusals,
    v1::{ForkResult, Sandbox, fork_result},
};
use coppice_records::{Guard, keys};
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use tonic::Result;

use crate::{
    Node,
    sandbox::{Anchor, Origin},
};

impl Node {
    pub(crate) async fn launch_all(
        &self,
        mut request: LaunchRequest,
    ) -> Result<Replies<ForkResult>> {
        match request.source.take() {
            Some(Source::Snapshot(source)) => Ok(self.bear(self.origin_in(source).await?, request)),
            Some(Source::ParentId(id)) => {
                let node = self.clone();
                self.ask(&id, |parent| {
                    parent.fork(move |origin| node.bear(origin, request)).boxed()
                })
                .await
            }
            None => Err(Reason::InvalidArgument.error("a launch needs a source")),
        }
    }

    async fn origin_in(&self, source: FromSnapshot) -> Result<Origin> {
        let FromSnapshot { record, tenant, template, resources } = source;
        let named = record.unwrap_or_default();
        let snapshot = named.snapshot.clone().unwrap_or_default();
        let (restored, booted_copy) = if snapshot.disk_only || snapshot.resources != resources {
            let copy = self.booted_copy(named, resources.unwrap_or_default()).await?;
            let id = copy.id().to_owned();
            (copy, Some(id))
        } else {
            (named, None)
        };
        let anchor = Anchor {
            guard: Guard::present(&keys::snapshot(booted_copy.as_ref().unwrap_or(&snapshot.id))),
            gone: refusals::snapshot_not_found(&template),
            _parent: None,
        };
        let record = SandboxRecord {
            sandbox: Some(Sandbox { template, ..Sandbox::default() }),
            tenant,
            head: restored.manifest,
            defaults: restored.defaults,
            snapshot_id: snapshot.id,
            ..SandboxRecord::default()
        };
        Ok(Origin { record, booted_copy, anchor: Arc::new(anchor) })
    }

    /// Starts every birth at once. The stream only reports them.
    fn bear(&self, origin: Origin, request: LaunchRequest) -> Replies<ForkResult> {
        let births = request.sandbox_ids.iter().map(|id| {
            let (origin, digest) = (origin.clone(), request.request_digest.clone());
            let options = request.options.clone().unwrap_or_default();
            // With an idempotency key, a retry can still claim the sandbox.
            let claimable = !digest.is_empty();
            let born = self.ask(id, |owner| owner.be_born(origin, options, digest).boxed());
            let mut unclaimed = Unclaimed((!claimable).then(|| (self.clone(), id.clone())));
            born.map(move |born| {
                unclaimed.claim();
                let result = match born {
                    Ok(sandbox) => fork_result::Result::Sandbox(sandbox),
                    Err(error) => fork_result::Result::Failure(error.into()),
                };
                Ok(ForkResult { result: Some(result) })
            })
        });
        births.collect::<FuturesUnordered<_>>().boxed()
    }
}

/// Deletes a sandbox whose caller hung up before learning its id.
struct Unclaimed(Option<(Node, String)>);

impl Unclaimed {
    fn claim(&mut self) {
        self.0 = None;
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some((node, id)) = self.0.take() {
            drop(node.ask(&id, |owner| owner.delete().boxed()));
        }
    }
}
