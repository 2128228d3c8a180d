//! The record of a keyed batch or graft, from before its first child until its last.
//!
//! It keeps what the template's name meant, and which children lack their graft. Only the attempt
//! that it names may graft, and a repeat stops that attempt before it takes its place.

use std::{collections::HashMap, sync::Arc};

use coppice_proto::{Reason, ids, internal::UnfinishedCallRecord, time};
use coppice_records::{Guard, Stored, Transaction, keys};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::{Result, Status};

use crate::{Gateway, idempotency::Keyed};

pub type Unfinished = Stored<UnfinishedCallRecord>;

/// The attempts under way here, by id.
#[derive(Clone, Default)]
pub struct Attempts(Arc<Mutex<HashMap<String, Signals>>>);

#[derive(Clone, Default)]
struct Signals {
    superseded: CancellationToken,
    over: CancellationToken,
}

pub struct Attempt {
    pub id: String,
    signals: Signals,
    all: Attempts,
}

impl Attempts {
    pub(super) fn begin(&self) -> Attempt {
        let (id, signals) = (ids::random(), Signals::default());
        self.0.lock().insert(id.clone(), signals.clone());
        Attempt { id, signals, all: self.clone() }
    }

    /// Returns once the children that it has started are grafted.
    pub async fn stop(&self, id: &str) {
        let signals = self.0.lock().get(id).cloned();
        if let Some(Signals { superseded, over }) = signals {
            superseded.cancel();
            over.cancelled().await;
        }
    }
}

impl Attempt {
    pub async fn superseded(&self) {
        self.signals.superseded.cancelled().await;
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.all.0.lock().remove(&self.id);
        self.signals.over.cancel();
    }
}

pub fn superseded() -> Status {
    Reason::Unavailable.error("another call with the same idempotency key has taken over")
}

impl Gateway {
    pub(super) async fn unfinished(&self, keyed: Option<&Keyed>) -> Result<Option<Unfinished>> {
        let Some(keyed) = keyed else { return Ok(None) };
        let found = self.records().get(&keys::unfinished_call(&keyed.call_id())).await?;
        found.iter().try_for_each(|it| keyed.check(&it.value.request_digest))?;
        Ok(found)
    }

    /// `None` if another attempt got in first, or has made one of the `missing` children.
    pub(super) async fn record_unfinished(
        &self,
        earlier: Option<&Unfinished>,
        value: UnfinishedCallRecord,
        missing: &[&String],
    ) -> Result<Option<Unfinished>> {
        let key = keys::unfinished_call(&value.id);
        let change = Transaction::new().when(Guard::unchanged(&key, earlier)).put(&key, &value);
        let absent = missing.iter().map(|id| Guard::at(&keys::sandbox(id), None));
        let revision = self.records().commit(absent.fold(change, Transaction::when)).await?;
        Ok(revision.map(|revision| Stored { value, revision }))
    }

    pub(super) async fn record_grafted(&self, call: &mut Unfinished, id: &str) -> Result<()> {
        let mut value = call.value.clone();
        value.ungrafted.retain(|it| it != id);
        *call = self.record_unfinished(Some(call), value, &[]).await?.ok_or_else(superseded)?;
        Ok(())
    }

    /// Forgets the calls that nobody repeated in time, with their ungrafted children.
    pub(crate) async fn sweep_unfinished_calls(&self) -> Result<()> {
        for call in self.records().list(&keys::unfinished_calls()).await? {
            if !call.value.expires_at.is_none_or(|at| time::until(at).is_zero()) {
                continue;
            }
            self.directory().catch_up().await?;
            for child in call.value.ungrafted.iter().filter_map(|id| self.directory().get(id)) {
                self.discard(child.value.id(), &child.value.node_id).await?;
            }
            self.records().commit(removal(&call)).await?;
        }
        Ok(())
    }
}

pub fn removal(call: &Unfinished) -> Transaction {
    let key = keys::unfinished_call(&call.value.id);
    Transaction::new().when(Guard::unchanged(&key, Some(call))).remove(&key)
}
