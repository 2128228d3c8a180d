//! How a sandbox comes to be, from a snapshot or from another sandbox.

use std::sync::Arc;

use bytes::Bytes;
use coppice_proto::{
    Reason, ids,
    internal::SandboxRecord,
    time,
    v1::{Sandbox, SandboxOptions, SandboxState},
};
use coppice_records::Guard;
use tokio::sync::oneshot;
use tonic::{Result, Status};

use super::{owner::Owner, phase::Verb, transitions::deadline};
use crate::{guest::Depth, route::Departure};

/// What the sandboxes of one launch have in common.
#[derive(Clone)]
pub struct Origin {
    /// Each one's record starts as a copy of this.
    pub record: SandboxRecord,
    /// The id of the booted template that `record.head` belongs to.
    pub booted_copy: Option<String>,
    pub anchor: Arc<Anchor>,
}

/// The record that keeps an origin's layers from collection, until the new records do.
pub struct Anchor {
    pub guard: Guard,
    /// What to say if the guard fails.
    pub gone: Status,
    /// A parent leaves its record alone until this is dropped.
    pub _parent: Option<oneshot::Sender<()>>,
}

impl Owner {
    /// Captures this sandbox, and passes it to `launch` as the origin of its children.
    pub async fn fork<T>(&mut self, launch: impl FnOnce(Origin) -> T) -> Result<T> {
        let captured = self.capture(Depth::Everything).await?;
        self.save(|record| record.head = Some(captured.head)).await?;
        let mut record = self.record.clone();
        record.sandbox.get_or_insert_default().parent_id = self.id.clone();

        let (parent, children_recorded) = oneshot::channel();
        let anchor = Anchor { guard: self.guard(), gone: self.overtaken(), _parent: Some(parent) };
        let children = launch(Origin { record, booted_copy: None, anchor: Arc::new(anchor) });
        let _ = children_recorded.await;
        Ok(children)
    }

    /// The record is written while the guest is restored.
    pub async fn be_born(
        &mut self,
        origin: Origin,
        options: SandboxOptions,
        request_digest: Bytes,
    ) -> Result<Sandbox> {
        let Origin { record, booted_copy, anchor } = origin;
        if self.revision.is_some() {
            return self.recognise(&request_digest).await;
        }
        let timeout = options.timeout;
        let record = SandboxRecord { request_digest, ..self.inherit(record, options) };
        let head = record.head.clone().unwrap_or_default();
        let recording = async {
            let anchor = anchor;
            self.commit(&record, Some(anchor.guard.clone()))
                .await?
                .ok_or_else(|| anchor.gone.clone())
        };
        let (recorded, running) =
            tokio::join!(recording, self.bring_up(&record, &head, booted_copy.as_deref()));

        let failure = recorded.as_ref().err().or(running.as_ref().err()).cloned();
        (self.revision, self.running) = (recorded.ok(), running.ok());
        if let Some(failure) = failure {
            self.release(Departure::Paused).await;
            self.erase().await?;
            return Err(failure);
        }
        self.record = record;
        self.restart_clock_if_slow(timeout).await;
        Ok(self.sandbox())
    }

    /// Answers a repeat of the request that made this sandbox.
    async fn recognise(&mut self, request_digest: &[u8]) -> Result<Sandbox> {
        if self.record.request_digest != request_digest {
            return Err(Reason::IdempotencyConflict
                .error("the idempotency key was used with other arguments"));
        }
        self.obey(Verb::UseState).await?;
        Ok(self.sandbox())
    }

    /// A start that had to boot or queue should not use up a short timeout.
    async fn restart_clock_if_slow(&mut self, timeout: Option<time::Span>) {
        let spent = time::system(self.sandbox().started_at).elapsed().unwrap_or_default();
        if spent * 10 > time::until(deadline(timeout)) {
            // On failure the earlier deadline stands.
            let _ = self.edit(|sandbox| sandbox.deadline = Some(deadline(timeout))).await;
        }
    }

    fn inherit(&self, mut record: SandboxRecord, options: SandboxOptions) -> SandboxRecord {
        let mut source = record.sandbox.take().unwrap_or_default();
        source.labels.extend(options.labels);
        record.defaults.get_or_insert_default().env.extend(options.env);
        let sandbox = Sandbox {
            id: self.id.clone(),
            state: SandboxState::Running.into(),
            template: source.template,
            parent_id: source.parent_id,
            resources: record.head.as_ref().and_then(|head| head.resources),
            labels: source.labels,
            lifecycle: Some(options.lifecycle.or(source.lifecycle).unwrap_or_default()),
            network: Some(options.network.or(source.network).unwrap_or_default()),
            created_at: Some(time::now()),
            started_at: Some(time::now()),
            deadline: Some(deadline(options.timeout)),
            access_token: ids::secret(),
            traffic_token: ids::secret(),
            ..Sandbox::default()
        };
        SandboxRecord {
            sandbox: Some(sandbox),
            node_id: self.node.config.id.clone(),
            epoch: 1,
            ..record
        }
    }
}
