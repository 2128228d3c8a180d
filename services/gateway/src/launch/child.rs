//! From a grant to children that are ready to hand out.

use std::collections::BTreeMap;

use coppice_proto::{
    Reason,
    internal::{FromSnapshot, Grant, LaunchRequest},
    time,
    v1::{ForkResult, Sandbox, fork_result},
};
use futures::{Stream, StreamExt};
use tokio::sync::Mutex;
use tonic::{Result, Status, Streaming};
use tracing::info_span;

use super::{Order, Source, order::Origin, unfinished::Unfinished};
use crate::{Gateway, graft::Scion, links::is_refusal, queue::Queue};

#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub enum Outcome {
    /// For good or ill: a repeat would find the same.
    Final(Result<Sandbox>),
    /// A repeat might do better.
    Failed(Status),
    /// It should queue again.
    Refused(Status),
}

/// What all of one call's children share.
pub struct Nursery<'a> {
    gateway: &'a Gateway,
    order: &'a Order,
    ids: &'a [String],
    source: Source,
    scion: Option<Scion>,
    call: Option<&'a Mutex<Unfinished>>,
    pub queue: Queue,
}

impl<'a> Nursery<'a> {
    pub fn new(
        gateway: &'a Gateway,
        order: &'a Order,
        ids: &'a [String],
        source: Source,
        scion: Option<Scion>,
        call: Option<&'a Mutex<Unfinished>>,
    ) -> Self {
        let place = source.place(order.resources.or(source.resources()), order.disk_only);
        let queue = gateway.queue(&order.caller.tenant, place, order.options.queueing, order.limit);
        Self { gateway, order, ids, source, scion, call, queue }
    }

    /// One outcome for each of these children.
    pub fn bear(&self, grant: Grant, children: Vec<u32>) -> impl Stream<Item = (u32, Outcome)> {
        let (queued, at_once) = (Some(time::span(self.queue.waited())), children.len());
        let outcomes = self.births(grant, children).map(move |(index, born)| async move {
            let outcome = match born {
                Ok(child) => self.graft(Sandbox { queued, ..child }, false).await,
                Err(error) if is_refusal(&error) => Outcome::Refused(error),
                Err(error) => self.unless_made_elsewhere(index, error).await,
            };
            (index, outcome)
        });
        outcomes.buffer_unordered(at_once)
    }

    fn births(
        &self,
        grant: Grant,
        children: Vec<u32>,
    ) -> impl Stream<Item = (u32, Result<Sandbox>)> {
        async_stream::stream! {
            let _phase = info_span!(target: "phase", "launch");
            let node_id = grant.node_id.clone();
            let results = self.ask_node(grant, &children).await;
            let mut unborn: BTreeMap<u32, u32> = (0..).zip(children).collect();
            let error = match results {
                Err(error) => error,
                Ok(mut results) => loop {
                    let ForkResult { index, result } = match results.message().await {
                        Ok(Some(result)) => result,
                        Ok(None) => break Reason::Internal.error("the node left a child out"),
                        Err(error) => break error,
                    };
                    let Some(result) = result else { continue };
                    let Some(index) = unborn.remove(&index) else { continue };
                    yield (index, match result {
                        fork_result::Result::Sandbox(child) => Ok(child),
                        fork_result::Result::Failure(failure) => Err(failure.into()),
                    });
                },
            };
            // Results may have been lost on their way here.
            let may_exist = Reason::of(&error) == Some(Reason::NodeUnreachable);
            for index in unborn.into_values() {
                if may_exist && self.order.keyed.is_none() {
                    self.gateway.discard_later(self.id(index).into(), node_id.clone());
                }
                yield (index, Err(error.clone()));
            }
        }
    }

    async fn ask_node(&self, grant: Grant, children: &[u32]) -> Result<Streaming<ForkResult>> {
        let Self { gateway, order, source, .. } = self;
        let record = source.record_for_grant(gateway, &grant).await?;
        let siblings_wait = order.keyed.is_some() && children.len() < self.ids.len();
        let parent = record.fork_point.as_ref().and_then(|it| it.parent.as_ref());
        let template = match &order.origin {
            Origin::Named(name) => name.clone(),
            Origin::Image(image) => image.reference.clone(),
            Origin::Sandbox(_) => parent.map(|it| it.template.clone()).unwrap_or_default(),
        };
        let mut node = gateway.chosen_node(&grant.node_id)?;
        let request = LaunchRequest {
            grant: Some(grant),
            source: Some(FromSnapshot {
                record: Some(record),
                tenant: order.caller.tenant.clone(),
                template,
                resources: Some(order.resources.or(source.resources())),
            }),
            sandbox_ids: children.iter().map(|&index| self.id(index).into()).collect(),
            options: Some(order.options.clone()),
            request_digest: order.keyed.as_ref().map(|it| it.digest.clone()).unwrap_or_default(),
            disk_only: order.disk_only,
            repeatable_until: siblings_wait.then(|| order.expiry()),
        };
        Ok(node.launch(request).await?.into_inner())
    }

    /// `is_leftover`: an attempt that died may have grafted part of it.
    pub async fn graft(&self, child: Sandbox, is_leftover: bool) -> Outcome {
        let Some(scion) = &self.scion else { return Outcome::Final(Ok(child)) };
        let grafted = self.gateway.graft(self.order, scion, &child.id, is_leftover).await;
        if let Err(error) = grafted {
            // The child is gone, so the same call again cannot cure this.
            let lasting = |it: &Reason| !it.is_retryable() && *it != Reason::NodeUnreachable;
            let reason = Reason::of(&error).filter(lasting);
            let message = format!("the graft failed: {}", error.message());
            let error = reason.unwrap_or(Reason::Internal).error(message);
            return match self.gateway.discard(&child.id, &child.node_id).await {
                Ok(_) => Outcome::Final(Err(error)),
                Err(_) => Outcome::Failed(error),
            };
        }
        if let Some(call) = self.call
            && let Err(error) =
                self.gateway.record_grafted(&mut *call.lock().await, &child.id).await
        {
            return Outcome::Failed(error);
        }
        Outcome::Final(Ok(child))
    }

    /// Whether another call with the same key can be making these children too.
    pub fn has_rivals(&self) -> bool {
        self.order.keyed.is_some() && self.scion.is_none()
    }

    /// Returns once a rival has begun this child.
    pub async fn begun_elsewhere(&self, index: u32) -> u32 {
        self.gateway.directory().until(self.id(index), |_| true).await;
        index
    }

    pub async fn made_elsewhere(&self, index: u32) -> Outcome {
        let gone = || Reason::Unavailable.error("a call with the same key failed to start it");
        let Some(keyed) = &self.order.keyed else { return Outcome::Refused(gone()) };
        match self.gateway.earlier_child(keyed, self.id(index)).await {
            Ok(Some(Ok(child))) => Outcome::Final(Ok(child)),
            Ok(Some(Err(error))) | Err(error) => Outcome::Failed(error),
            Ok(None) => Outcome::Refused(gone()),
        }
    }

    async fn unless_made_elsewhere(&self, index: u32, error: Status) -> Outcome {
        if self.has_rivals()
            && let made @ Outcome::Final(_) = self.made_elsewhere(index).await
        {
            return made;
        }
        Outcome::Failed(error)
    }

    fn id(&self, index: u32) -> &str {
        &self.ids[index as usize]
    }
}
