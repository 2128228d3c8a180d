//! An owner's reads and writes of its record, and the events that go with them.

use coppice_proto::{
    Reason,
    internal::SandboxRecord,
    refusals, time,
    v1::{EndCause, Event, EventKind, Sandbox},
};
use coppice_records::{Guard, Revision, Transaction, keys};
use tonic::{Result, Status};

use super::{owner::Owner, phase::Phase};
use crate::route::Departure;

impl Owner {
    /// Takes the record as it is now. If it says that the sandbox does not run here, it does not.
    pub async fn reload(&mut self) -> Result<()> {
        let stored = self.node.records().get(&keys::sandbox(&self.id)).await?;
        self.revision = stored.as_ref().map(|it| it.revision);
        self.record = stored.map(|it| it.value).unwrap_or_default();
        match self.phase() {
            Phase::Running => {}
            Phase::Ended(cause) => self.release(Departure::Ended(cause)).await,
            _ => self.release(Departure::Ended(EndCause::Lost)).await,
        }
        Ok(())
    }

    pub(super) async fn edit(&mut self, change: impl FnOnce(&mut Sandbox)) -> Result<Sandbox> {
        self.save(None, |record| change(record.sandbox.get_or_insert_default())).await?;
        Ok(self.sandbox())
    }

    /// Commits a change to the record, which is left as it was if that fails.
    pub(super) async fn save(
        &mut self,
        event: Option<EventKind>,
        change: impl FnOnce(&mut SandboxRecord),
    ) -> Result<()> {
        let saved = self.save_with(Transaction::new(), event, change).await?;
        if saved { Ok(()) } else { Err(self.overtaken()) }
    }

    /// As `save`, in one transaction with `rest`. False if a guard of `rest` failed.
    pub(super) async fn save_with(
        &mut self,
        rest: Transaction,
        event: Option<EventKind>,
        change: impl FnOnce(&mut SandboxRecord),
    ) -> Result<bool> {
        let (mut record, before) = (self.record.clone(), self.revision);
        change(&mut record);
        record.sequence += u64::from(event.is_some());
        stamp(&mut record);
        let Some(revision) = self.commit(&record, rest).await? else {
            self.reload().await?;
            return if self.revision == before { Ok(false) } else { Err(self.overtaken()) };
        };
        (self.record, self.revision) = (record, Some(revision));
        event.inspect(|&kind| self.announce(kind));
        Ok(true)
    }

    #[tracing::instrument(target = "phase", name = "record", skip_all)]
    pub(super) async fn commit(
        &self,
        record: &SandboxRecord,
        rest: Transaction,
    ) -> Result<Option<Revision>> {
        self.node.must_be_registered()?;
        let put = rest.when(self.guard()).put(&keys::sandbox(&self.id), record);
        self.node.records().commit(put).await
    }

    pub(super) async fn erase(&mut self) -> Result<()> {
        let removal = Transaction::new().when(self.guard()).remove(&keys::sandbox(&self.id));
        if self.node.records().commit(removal).await?.is_none() {
            return self.reload().await;
        }
        (self.record, self.revision) = Default::default();
        Ok(())
    }

    /// Tells of the change that was last committed.
    pub(super) fn announce(&self, kind: EventKind) {
        let sandbox = self.sandbox();
        let names_snapshot =
            matches!(kind, EventKind::Created | EventKind::SnapshotTaken | EventKind::RolledBack);
        self.node.config.events.append(Event {
            kind: kind.into(),
            sandbox_id: sandbox.id,
            epoch: self.record.epoch,
            sequence: self.record.sequence,
            at: Some(time::now()),
            tenant: self.record.tenant.clone(),
            node_id: self.record.node_id.clone(),
            labels: sandbox.labels,
            snapshot_id: if names_snapshot { sandbox.snapshot_id } else { String::new() },
            parent_id: sandbox.parent_id,
            end_cause: sandbox.end_cause,
            ..Event::default()
        });
    }

    pub(super) async fn must_be_leased(&self, lease_id: &str) -> Result<()> {
        if lease_id.is_empty() || self.node.records().get(&keys::lease(lease_id)).await?.is_some() {
            return Ok(());
        }
        Err(refusals::lease_not_found(lease_id))
    }

    /// Holds while nobody else has written the record.
    fn guard(&self) -> Guard {
        Guard::at(&keys::sandbox(&self.id), self.revision)
    }

    pub(super) fn overtaken(&self) -> Status {
        match self.phase() {
            Phase::Ended(cause) => refusals::sandbox_ended(&self.id, cause),
            _ => Reason::Unavailable.error(format!("another node has sandbox {}", self.id)),
        }
    }
}

/// Copies in what callers may know of the record.
pub fn stamp(record: &mut SandboxRecord) {
    let sandbox = record.sandbox.get_or_insert_default();
    sandbox.node_id.clone_from(&record.node_id);
    sandbox.snapshot_id.clone_from(&record.snapshot_id);
}

pub fn lease_of(record: &SandboxRecord) -> &str {
    record.sandbox.as_ref().map_or("", |sandbox| &sandbox.lease_id)
}

/// What an ended lease owned is deleted once, so nothing may join it afterwards.
pub fn while_leased(transaction: Transaction, lease_id: &str) -> Transaction {
    if lease_id.is_empty() {
        return transaction;
    }
    transaction.when(Guard::present(&keys::lease(lease_id)))
}
