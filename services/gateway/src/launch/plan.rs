//! All that comes before the queue, and the tidying up afterwards.

use coppice_proto::{Reason, internal::UnfinishedCallRecord, v1::Sandbox};
use coppice_records::keys;
use tokio::sync::{Mutex, oneshot};
use tonic::{Result, Status};

use super::{
    Order, Outbox, Source,
    child::Nursery,
    order::Origin,
    unfinished::{self, Attempt, Unfinished, superseded},
};
use crate::{Gateway, graft::Scion};

/// Each further one means that another call with the same key got in between.
const TRIES: usize = 4;

/// The children, by index.
#[derive(Default)]
pub struct Roll {
    /// An earlier call made them.
    pub finished: Vec<(u32, Result<Sandbox>)>,
    pub ungrafted: Vec<(u32, Sandbox)>,
    pub missing: Vec<u32>,
}

struct Plan {
    roll: Roll,
    /// `None` if no child is left to make.
    makings: Option<(Source, Option<Scion>)>,
    unfinished: Option<Unfinished>,
    /// A repeat could still have work to do, whatever becomes of the missing children.
    in_doubt: bool,
}

impl Gateway {
    pub(super) async fn carry_out(
        self,
        order: Order,
        accepted: oneshot::Sender<Result<()>>,
        outbox: Outbox,
    ) {
        let (ids, attempt) = (order.child_ids(), self.state.attempts.begin());
        let Plan { roll, makings, mut unfinished, in_doubt } =
            match self.plan(&order, &ids, &attempt, &outbox).await {
                Ok(plan) => plan,
                Err(error) => return drop(accepted.send(Err(error))),
            };
        let mut complete = !in_doubt;
        let mut source_id = order.keyed.as_ref().map(|keyed| keyed.fork_point_id());
        if let Some((source, scion)) = makings {
            source_id = Some(source.id().into());
            let call = unfinished.map(Mutex::new);
            let nursery = Nursery::new(&self, &order, &ids, source, scion, call.as_ref());
            complete &= nursery.run(roll, accepted, &attempt, &outbox).await;
            drop(nursery);
            unfinished = call.map(Mutex::into_inner);
        } else {
            roll.finished.into_iter().for_each(|(index, child)| outbox.send(index, child));
            drop(accepted.send(Ok(())));
        }
        if complete || order.keyed.is_none() {
            let fork_point = source_id.filter(|_| matches!(order.origin, Origin::Sandbox(_)));
            self.tidy(fork_point, unfinished).await;
        }
    }

    #[tracing::instrument(target = "phase", name = "plan", skip_all)]
    async fn plan(
        &self,
        order: &Order,
        ids: &[String],
        attempt: &Attempt,
        outbox: &Outbox,
    ) -> Result<Plan> {
        for _ in 0..TRIES {
            let Some((mut roll, earlier)) = self.call_roll(order, ids).await? else { continue };
            // A child whose node is out of reach may yet turn out to lack its graft.
            let in_doubt = roll.finished.iter().any(|(_, child)| is_in_doubt(child));
            if roll.missing.is_empty() && roll.ungrafted.is_empty() {
                metrics::counter!("coppice_gateway_repeats_total").increment(1);
                return Ok(Plan { roll, makings: None, unfinished: earlier, in_doubt });
            }
            let (source, scion) = match self.makings(order, &roll, earlier.as_ref(), outbox).await {
                Ok(makings) => makings,
                // The children that exist are the caller's, even if no more can ever be made.
                Err(error) if !roll.finished.is_empty() && !is_retryable(&error) => {
                    let rest =
                        roll.ungrafted.drain(..).map(|it| it.0).chain(roll.missing.drain(..));
                    roll.finished.extend(rest.map(|index| (index, Err(error.clone()))));
                    return Ok(Plan { roll, makings: None, unfinished: None, in_doubt: true });
                }
                Err(error) => return Err(error),
            };
            let Some(keyed) = order.key_to_record() else {
                return Ok(Plan {
                    roll,
                    makings: Some((source, scion)),
                    unfinished: None,
                    in_doubt,
                });
            };
            let mut record = UnfinishedCallRecord {
                id: keyed.call_id(),
                request_digest: keyed.digest.clone(),
                snapshot_id: source.id().into(),
                expires_at: Some(order.expiry()),
                ..earlier.as_ref().map(|it| it.value.clone()).unwrap_or_default()
            };
            let mut missing = Vec::new();
            if scion.is_some() {
                missing.extend(roll.missing.iter().map(|&index| &ids[index as usize]));
                record.ungrafted.retain(|id| !missing.contains(&id));
                record.ungrafted.extend(missing.iter().copied().cloned());
                (record.attempt_id, record.gateway_id) = (attempt.id.clone(), self.id().into());
            }
            let unfinished = self.record_unfinished(earlier.as_ref(), record, &missing).await?;
            if unfinished.is_some() {
                return Ok(Plan { roll, makings: Some((source, scion)), unfinished, in_doubt });
            }
        }
        Err(superseded())
    }

    /// `None` if another attempt began to graft meanwhile.
    async fn call_roll(
        &self,
        order: &Order,
        ids: &[String],
    ) -> Result<Option<(Roll, Option<Unfinished>)>> {
        let Some(keyed) = &order.keyed else {
            return Ok(Some((
                Roll { missing: (0..order.count).collect(), ..<_>::default() },
                None,
            )));
        };
        let rival = self.unfinished(order.graft.as_ref().map(|_| keyed)).await?;
        let rival = rival.map(|it| it.value).unwrap_or_default();
        if !rival.attempt_id.is_empty() {
            self.stop_work(&rival.gateway_id, &rival.attempt_id, "it was repeated").await?;
        }
        let children = self.survey(keyed, ids).await?;
        // It is written before any child is, so read after them it knows of each.
        let earlier = self.unfinished(order.key_to_record()).await?;
        if earlier.as_ref().is_some_and(|it| it.value.attempt_id != rival.attempt_id) {
            return Ok(None);
        }
        let lacks_graft = |id| earlier.as_ref().is_some_and(|it| it.value.ungrafted.contains(id));
        let mut roll = Roll::default();
        for ((index, id), child) in (0..).zip(ids).zip(children) {
            match child {
                None => roll.missing.push(index),
                Some(Ok(child)) if lacks_graft(id) => roll.ungrafted.push((index, child)),
                Some(child) => roll.finished.push((index, child)),
            }
        }
        Ok(Some((roll, earlier)))
    }

    async fn makings(
        &self,
        order: &Order,
        roll: &Roll,
        earlier: Option<&Unfinished>,
        outbox: &Outbox,
    ) -> Result<(Source, Option<Scion>)> {
        self.check_lease(&order.caller, &order.options.lease_id).await?;
        let scion = match &order.graft {
            Some(graft) => Some(outbox.while_wanted(self.cut_scion(order, graft)).await?),
            None => None,
        };
        let pinned = earlier.map(|it| it.value.snapshot_id.as_str());
        let source = async {
            match self.source(order, pinned).await {
                // With no child yet, there is nothing to agree with.
                Err(error)
                    if pinned.is_some()
                        && roll.missing.len() == order.count as usize
                        && Reason::of(&error) == Some(Reason::SnapshotNotFound) =>
                {
                    self.source(order, None).await
                }
                source => source,
            }
        };
        // A fork point must be seen through, so that it can be withdrawn.
        let holds = matches!(order.origin, Origin::Sandbox(_));
        Ok((if holds { source.await? } else { outbox.while_wanted(source).await? }, scion))
    }

    /// What is not removed here expires.
    async fn tidy(&self, fork_point_id: Option<String>, unfinished: Option<Unfinished>) {
        let mut change = unfinished.as_ref().map(unfinished::removal);
        if let Some(id) = fork_point_id {
            change = Some(change.unwrap_or_default().remove(&keys::snapshot(&id)));
        }
        if let Some(change) = change
            && let Err(error) = self.records().commit(change).await
        {
            tracing::warn!("tidying up after a launch: {}", error.message());
        }
    }
}

impl Outbox {
    async fn while_wanted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            () = self.abandoned() => Err(Reason::Unavailable.error("the caller hung up")),
        }
    }
}

fn is_retryable(error: &Status) -> bool {
    Reason::of(error).is_some_and(Reason::is_retryable)
}

fn is_in_doubt(child: &Result<Sandbox>) -> bool {
    let is_over =
        |error| matches!(Reason::of(error), Some(Reason::SandboxNotFound | Reason::SandboxEnded));
    child.as_ref().is_err_and(|error| !is_over(error))
}
