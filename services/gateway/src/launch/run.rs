//! Matches one call's waiting children with grants as they come.

use std::collections::BTreeSet;

use coppice_proto::internal::Grant;
use futures::{
    FutureExt, StreamExt, TryFutureExt,
    stream::{BoxStream, FuturesUnordered, SelectAll},
};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until},
};
use tonic::{Result, Status};
use tracing::{Span, info_span};

use super::{
    Outbox,
    child::{Nursery, Outcome},
    plan::Roll,
    unfinished::{Attempt, superseded},
};

struct Run<'a> {
    nursery: &'a Nursery<'a>,
    outbox: &'a Outbox,
    waiting: BTreeSet<u32>,
    grants: SelectAll<BoxStream<'a, Result<Grant>>>,
    starting: SelectAll<BoxStream<'a, (u32, Outcome)>>,
    /// When to queue again, and for how many of the waiting children.
    rejoin: Option<(Instant, u32)>,
    /// Rounds of refusals since a child last started.
    refusals: u32,
    /// Why the queue was left.
    given_up: Option<Status>,
    /// Open for as long as the first child waits.
    queue_phase: Option<Span>,
    answered: bool,
    complete: bool,
}

impl Nursery<'_> {
    /// Returns whether a repeat would have nothing left to do.
    pub async fn run(
        &self,
        Roll { finished, ungrafted, missing }: Roll,
        accepted: oneshot::Sender<Result<()>>,
        attempt: &Attempt,
        outbox: &Outbox,
    ) -> bool {
        let mut run = Run {
            nursery: self,
            outbox,
            waiting: missing.iter().copied().collect(),
            grants: SelectAll::new(),
            starting: SelectAll::new(),
            rejoin: None,
            refusals: 0,
            given_up: None,
            queue_phase: Some(info_span!(target: "phase", "queue")),
            answered: !finished.is_empty() || !ungrafted.is_empty(),
            complete: true,
        };
        if run.answered {
            run.rejoin = Some((Instant::now(), missing.len() as u32));
        } else {
            match self.queue.join(missing.len() as u32).await {
                Ok(grants) => run.grants.push(grants),
                Err(error) => {
                    drop(accepted.send(Err(error)));
                    return false;
                }
            }
        }
        drop(accepted.send(Ok(())));
        finished.into_iter().for_each(|(index, child)| outbox.send(index, child));
        for (index, child) in ungrafted {
            run.start(index, self.graft(child, true));
        }
        let rivalled = missing.into_iter().filter(|_| self.has_rivals());
        let mut begun: FuturesUnordered<_> = rivalled.map(|it| self.begun_elsewhere(it)).collect();

        // Children that are starting are always seen through, so that none is lost track of.
        while !run.waiting.is_empty() || !run.starting.is_empty() {
            let waits = !run.waiting.is_empty();
            if !waits {
                (run.grants, run.rejoin) = (SelectAll::new(), None);
            }
            let rejoin_at = run.rejoin.map_or_else(Instant::now, |(at, _)| at);
            tokio::select! {
                biased;
                () = outbox.abandoned(), if waits => run.give_up(superseded()),
                () = attempt.superseded(), if waits => run.give_up(superseded()),
                outcome = run.starting.next(), if !run.starting.is_empty() => {
                    outcome.into_iter().for_each(|(index, outcome)| run.conclude(index, outcome));
                }
                Some(index) = begun.next() => {
                    if run.waiting.remove(&index) {
                        run.start(index, self.made_elsewhere(index));
                    }
                }
                Some(grant) = run.grants.next() => match grant {
                    Ok(grant) => run.seat(grant),
                    Err(error) => run.give_up(error),
                },
                () = sleep_until(rejoin_at), if run.rejoin.is_some() => run.join_again(),
            }
        }
        run.complete
    }
}

impl<'a> Run<'a> {
    fn start(&mut self, index: u32, work: impl Future<Output = Outcome> + Send + 'a) {
        self.answered = true;
        self.starting.push(work.map(move |outcome| (index, outcome)).into_stream().boxed());
    }

    fn seat(&mut self, grant: Grant) {
        self.queue_phase = None;
        let children: Vec<_> = (0..grant.count).map_while(|_| self.waiting.pop_first()).collect();
        if !children.is_empty() {
            self.starting.push(self.nursery.bear(grant, children).boxed());
        }
    }

    fn conclude(&mut self, index: u32, outcome: Outcome) {
        let child = match outcome {
            Outcome::Final(child) => {
                self.refusals = 0;
                child
            }
            Outcome::Failed(error) => self.failed(error),
            Outcome::Refused(refusal) => match self.requeue(index, refusal) {
                Ok(()) => return,
                Err(error) => self.failed(error),
            },
        };
        self.answered = true;
        self.outbox.send(index, child);
    }

    fn failed<T>(&mut self, error: Status) -> Result<T> {
        self.complete = false;
        Err(error)
    }

    fn requeue(&mut self, index: u32, refusal: Status) -> Result<()> {
        self.given_up.clone().map_or(Ok(()), Err)?;
        let pause = self.nursery.queue.pause_after(refusal, self.refusals)?;
        self.rejoin.get_or_insert((Instant::now() + pause, 0)).1 += 1;
        self.waiting.insert(index);
        Ok(())
    }

    fn join_again(&mut self) {
        if let Some((_, count)) = self.rejoin.take() {
            self.refusals += 1;
            self.grants.push(self.nursery.queue.join(count).try_flatten_stream().boxed());
        }
    }

    /// If no child has come to anything, the error is the whole call's.
    fn give_up(&mut self, error: Status) {
        self.complete = false;
        let waiting = std::mem::take(&mut self.waiting);
        if self.answered || !self.starting.is_empty() {
            waiting.into_iter().for_each(|index| self.outbox.send(index, Err(error.clone())));
        } else {
            self.outbox.fail(error.clone());
        }
        self.given_up = Some(error);
    }
}
