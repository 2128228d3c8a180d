//! Connects the queue to callers, the records and the clock. While requests wait, one task
//! advances it, so whatever arrives during a round shares the next one.

use std::{
    collections::{HashMap, HashSet},
    future::pending,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use coppice_proto::{
    Reason,
    internal::{AdmitRequest, Grant, NodeStatus, PlaceRequest, Registration},
    v1::{NodeInfo, Quota},
};
use coppice_records::{Change, Changes, keys};
use futures::Stream;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, sleep_until, timeout_at},
};
use tonic::{Result, Status};

use crate::{
    mirrors::Mirrors,
    queue::{Layers, Queue, Ticket},
};

pub struct Admission {
    state: Mutex<State>,
    mirrors: Mirrors,
    changed: Notify,
    reported: Notify,
}

struct State {
    queue: Queue,
    /// A caller is sent at most one message for each sandbox that it asked for.
    callers: HashMap<Ticket, (Instant, mpsc::UnboundedSender<Result<Grant>>)>,
    nodes: Changes<Registration>,
    drained: Changes<String>,
    quotas: Changes<Quota>,
    is_closed: bool,
}

/// Dropping it leaves the queue, and frees the grants that were not read from it.
pub struct Grants {
    admission: Arc<Admission>,
    ticket: Ticket,
    receiver: mpsc::UnboundedReceiver<Result<Grant>>,
}

impl Admission {
    pub fn new(mirrors: &Mirrors) -> Self {
        let state = State {
            queue: Queue::default(),
            callers: HashMap::new(),
            nodes: mirrors.nodes.changes(),
            drained: mirrors.drained.changes(),
            quotas: mirrors.quotas.changes(),
            is_closed: false,
        };
        let (changed, reported) = Default::default();
        Self { state: Mutex::new(state), mirrors: mirrors.clone(), changed, reported }
    }

    pub async fn run(self: Arc<Self>) {
        let Mirrors { nodes, drained, quotas, .. } = &self.mirrors;
        let (mut nodes, mut drained, mut quotas) =
            (nodes.changes(), drained.changes(), quotas.changes());
        loop {
            let due = self.current().advance();
            tokio::select! {
                () = self.changed.notified() => {}
                () = async { if let Some(due) = due { sleep_until(due).await } else { pending().await } } => {}
                _ = nodes.next() => {}
                _ = drained.next() => {}
                _ = quotas.next() => {}
            }
        }
    }

    /// Sends everyone who waits away, to ask the next leader.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        for (_, (_, caller)) in state.callers.drain() {
            let _ = caller.send(Err(coppice_peers::standing_by()));
        }
        metrics::gauge!("coppice_queue_depth").set(0);
    }

    pub fn report(&self, status: NodeStatus) {
        let mut state = self.current();
        state.queue.report(status, Instant::now());
        self.advance_soon(state);
        self.reported.notify_waiters();
    }

    pub fn admit(self: &Arc<Self>, request: AdmitRequest) -> Result<Grants> {
        let source = request.place.as_ref().map_or("", |place| &place.snapshot_id);
        let source = self.mirrors.snapshots.get(&keys::snapshot(source));
        // One that is too new for the mirror is most likely a fork point.
        let layers = match source.as_ref().and_then(|it| it.value.snapshot.as_ref()) {
            Some(snapshot) if !snapshot.node_local => Layers::Stored,
            _ => Layers::NodeLocal,
        };
        let (now, mut state) = (Instant::now(), self.current());
        if state.is_closed {
            return Err(coppice_peers::standing_by());
        }
        let ticket = state.queue.submit(request, layers, now).inspect_err(count_refusal)?;
        let (sender, receiver) = mpsc::unbounded_channel();
        state.callers.insert(ticket, (now, sender));
        self.advance_soon(state);
        Ok(Grants { admission: self.clone(), ticket, receiver })
    }

    /// Waits only for first reports that are on their way.
    pub async fn place(&self, request: &PlaceRequest) -> Result<String> {
        loop {
            let (reported, now) = (self.reported.notified(), Instant::now());
            let (placed, awaited) = {
                let state = self.current();
                (state.queue.fleet().place(request, now), state.queue.fleet().awaited_until())
            };
            match awaited.filter(|&until| placed.is_err() && now < until) {
                Some(until) => drop(timeout_at(until, reported).await),
                None => return placed,
            }
        }
    }

    /// The nodes, and how many of the tenant's sandboxes wait.
    pub async fn describe(&self, tenant: &str) -> (Vec<NodeInfo>, u64) {
        loop {
            let (reported, now) = (self.reported.notified(), Instant::now());
            let awaited = self.current().queue.fleet().awaited_until();
            let Some(until) = awaited.filter(|&until| now < until) else { break };
            let _ = timeout_at(until, reported).await;
        }
        let state = self.current();
        (state.queue.fleet().describe(Instant::now()), state.queue.waiting().sandboxes_of(tenant))
    }

    /// A lone request has nobody to share a round with. Its grant then leaves with the head of the
    /// response, and no task is woken.
    fn advance_soon(&self, mut state: MutexGuard<'_, State>) {
        if state.callers.len() > 1 || state.advance().is_some() {
            self.changed.notify_one();
        }
    }

    /// The state, with all that the mirrors have heard.
    fn current(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let (State { queue, nodes, drained, quotas, .. }, now) = (&mut *state, Instant::now());
        while let Some(change) = nodes.try_next() {
            for (id, is_in) in members(change, queue.fleet().registered(), |it| &it.id) {
                queue.set_registered(&id, is_in, now);
            }
        }
        while let Some(change) = drained.try_next() {
            for (id, is_in) in members(change, queue.fleet().drained(), |id| id) {
                queue.set_drained(&id, is_in);
            }
        }
        while let Some(change) = quotas.try_next() {
            match change {
                Change::StartOver(all) => {
                    queue.clear_quotas();
                    all.iter().for_each(|quota| queue.set_quota(&quota.value));
                }
                Change::Record { old, new, .. } => {
                    let lifted =
                        old.map(|it| Quota { tenant: it.value.tenant.clone(), ..Quota::default() });
                    new.map(|it| it.value.clone())
                        .or(lifted)
                        .iter()
                        .for_each(|it| queue.set_quota(it));
                }
            }
        }
        state
    }
}

/// Which ids a change puts into, or takes out of, a set that has `known` so far.
fn members<T>(
    change: Change<T>,
    known: &HashSet<String>,
    id_of: impl Fn(&T) -> &String,
) -> HashMap<String, bool> {
    let (mut members, present): (HashMap<_, _>, Vec<_>) = match change {
        Change::StartOver(all) => (known.iter().map(|id| (id.clone(), false)).collect(), all),
        Change::Record { old, new, .. } => {
            (old.iter().map(|it| (id_of(&it.value).clone(), false)).collect(), Vec::from_iter(new))
        }
    };
    members.extend(present.iter().map(|it| (id_of(&it.value).clone(), true)));
    members
}

impl State {
    /// Returns when it is next due.
    fn advance(&mut self) -> Option<Instant> {
        let outcomes = self.queue.advance(Instant::now());
        let tickets: Vec<_> = outcomes.iter().map(|(ticket, _)| *ticket).collect();
        for (ticket, outcome) in outcomes {
            let Some((since, caller)) = self.callers.get(&ticket) else { continue };
            match &outcome {
                Ok(grant) => {
                    let priority = grant.priority().as_str_name().trim_start_matches("PRIORITY_");
                    metrics::histogram!("coppice_queue_wait_seconds", "priority" => priority)
                        .record(since.elapsed());
                }
                Err(refusal) => count_refusal(refusal),
            }
            let _ = caller.send(outcome);
        }
        for finished in tickets.iter().filter(|&&ticket| !self.queue.waiting().holds(ticket)) {
            self.callers.remove(finished);
        }
        metrics::gauge!("coppice_queue_depth").set(self.queue.waiting().sandboxes() as f64);
        self.queue.next_due()
    }
}

fn count_refusal(refusal: &Status) {
    let reason = Reason::of(refusal).unwrap_or(Reason::Internal).name();
    metrics::counter!("coppice_queue_refusals_total", "reason" => reason).increment(1);
}

impl Stream for Grants {
    type Item = Result<Grant>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.receiver.poll_recv(context)
    }
}

impl Drop for Grants {
    fn drop(&mut self) {
        let mut state = self.admission.state.lock();
        state.queue.cancel(self.ticket);
        let mut has_changed = state.callers.remove(&self.ticket).is_some();
        while let Ok(Ok(unread)) = self.receiver.try_recv() {
            state.queue.release(&unread.id);
            has_changed = true;
        }
        if has_changed {
            self.admission.changed.notify_one();
        }
    }
}
