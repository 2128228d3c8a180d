//! How a sandbox comes to be, from a snapshot or from another sandbox.

use bytes::Bytes;
use coppice_proto::{
    ids,
    internal::SandboxRecord,
    refusals, time,
    v1::{EventKind, Sandbox, SandboxOptions, SandboxState},
};
use coppice_records::Transaction;
use tonic::Result;

use super::{
    owner::{Owner, Running},
    record::{lease_of, stamp, while_leased},
    transitions::deadline,
};
use crate::{admission::Seat, guest::Identity, origin::Origin, pace::briefly};

pub struct Birth {
    pub origin: Origin,
    pub tenant: String,
    pub options: SandboxOptions,
    pub request_digest: Bytes,
    pub repeatable_until: Option<time::Timestamp>,
    /// A repeat needs none.
    pub seat: Result<Seat>,
}

impl Owner {
    /// The record is written during the handshake. Any sooner, and a restart of this service could
    /// find a running sandbox without a VM.
    pub async fn be_born(&mut self, birth: Birth) -> Result<Sandbox> {
        if self.revision.is_some() {
            return self.recognise(&birth.request_digest);
        }
        let mut record = self.inherit(&birth);
        let Birth { origin, options, request_digest, seat, .. } = birth;
        let (seat, lease_id) = (seat?, lease_of(&record).to_owned());
        let conditions = while_leased(Transaction::new().when(origin.guard()), &lease_id);
        stamp(&mut record);
        let copy = origin.booted_copy.as_deref();
        let (mut guest, turn) = match self.restore(&record, record.epoch, &origin.head, copy).await
        {
            Ok(restored) => restored,
            Err(error) => return Err(origin.explain(&self.node, error).await),
        };
        let greeting = briefly(turn, guest.handshake(Identity::of(&record, copy.is_some())));
        match tokio::join!(self.commit(&record, conditions), greeting) {
            (Ok(Some(revision)), Ok(())) => self.revision = Some(revision),
            (Ok(Some(revision)), Err(error)) => {
                (self.record, self.revision) = (record, Some(revision));
                let erased = self.erase().await;
                guest.destroy().await;
                return erased.and(Err(error));
            }
            (recorded, _) => {
                guest.destroy().await;
                recorded?;
                self.reload().await?;
                if self.revision.is_some() {
                    return self.recognise(&request_digest);
                }
                return self.must_be_leased(&lease_id).await.and(Err(origin.gone()));
            }
        }
        (self.record, self.running) = (record, Some(Running::new(guest, seat)));
        self.announce(EventKind::Created);
        self.restart_clock_if_slow(options.timeout).await;
        Ok(self.sandbox())
    }

    /// Answers a repeat of the request that made this sandbox.
    fn recognise(&self, request_digest: &[u8]) -> Result<Sandbox> {
        if self.record.request_digest != request_digest {
            return Err(refusals::idempotency_conflict());
        }
        self.unless_ended()
    }

    /// A start that had to boot or queue should not use up a short timeout.
    async fn restart_clock_if_slow(&mut self, timeout: Option<time::Span>) {
        let spent = time::system(self.sandbox().started_at).elapsed().unwrap_or_default();
        if spent * 10 > time::until(deadline(timeout)) {
            // On failure the earlier deadline stands.
            let _ = self.edit(|sandbox| sandbox.deadline = Some(deadline(timeout))).await;
        }
    }

    fn inherit(&self, birth: &Birth) -> SandboxRecord {
        let Origin { head, mut defaults, snapshot_id, mut parent, .. } = birth.origin.clone();
        let options = birth.options.clone();
        parent.labels.extend(options.labels);
        defaults.env.extend(options.env);
        let sandbox = Sandbox {
            id: self.id.clone(),
            state: SandboxState::Running.into(),
            template: parent.template,
            parent_id: parent.id,
            resources: head.resources,
            labels: parent.labels,
            lifecycle: Some(options.lifecycle.or(parent.lifecycle).unwrap_or_default()),
            network: Some(options.network.or(parent.network).unwrap_or_default()),
            lease_id: if options.lease_id.is_empty() { parent.lease_id } else { options.lease_id },
            created_at: Some(time::now()),
            started_at: Some(time::now()),
            deadline: Some(deadline(options.timeout)),
            access_token: ids::secret(),
            traffic_token: ids::secret(),
            ..Sandbox::default()
        };
        SandboxRecord {
            sandbox: Some(sandbox),
            tenant: birth.tenant.clone(),
            node_id: self.node.config.id.clone(),
            epoch: 1,
            head: Some(head),
            defaults: Some(defaults),
            snapshot_id,
            request_digest: birth.request_digest.clone(),
            sequence: 1,
            repeatable_until: birth.repeatable_until,
        }
    }
}
