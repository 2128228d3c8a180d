//! A restore under the same id. The old guest stands still until the new one is recorded.

use std::mem::{replace, take};

use coppice_proto::{
    Reason,
    internal::{GuestDefaults, SandboxRecord, SnapshotRecord},
    v1::{EventKind, Sandbox},
};
use coppice_records::Transaction;
use tonic::Result;

use super::{
    idleness::Idleness,
    owner::{Owner, Running},
    phase::{Phase, Verb},
};
use crate::{
    admission::Claim,
    guest::{Depth, Guest},
    origin::Origin,
    route::Departure,
};

impl Owner {
    pub async fn roll_back(&mut self, target: SnapshotRecord, claim: Claim) -> Result<Sandbox> {
        self.obey(Verb::UseState).await?;
        let (resources, id) =
            (self.sandbox().resources.unwrap_or_default(), target.id().to_owned());
        let snapshot = target.snapshot.clone().unwrap_or_default();
        let theirs = snapshot.resources.unwrap_or_default();
        if theirs != resources && !(snapshot.disk_only && theirs.disk_mib == resources.disk_mib) {
            let message = format!("snapshot {id} has another size than sandbox {}", self.id);
            return Err(Reason::InvalidArgument.error(message));
        }
        if self.phase() != Phase::Running {
            let seat = self.seat(claim)?;
            let origin = self.node.origin(target, &id, resources, false).await?;
            self.running = Some(Running::new(self.start_over(origin).await?, seat));
            return Ok(self.sandbox());
        }

        drop(claim);
        self.node.must_be_registered()?;
        let origin = self.node.origin(target, &id, resources, false).await?;
        let replacement = async {
            self.vm()?.guest.machine.stop().await?;
            self.start_over(origin).await
        };
        let guest = match replacement.await {
            Ok(guest) => guest,
            Err(error) => {
                self.run_on(Depth::Everything).await;
                return Err(error);
            }
        };
        let running = self.vm()?;
        take(&mut running.departure).send_replace(Some(Departure::RolledBack));
        running.idleness = Idleness::new();
        let old = replace(&mut running.guest, guest);
        self.node.tasks.spawn(old.destroy());
        Ok(self.sandbox())
    }

    async fn start_over(&mut self, origin: Origin) -> Result<Guest> {
        let mut env = origin.defaults.env.clone();
        env.extend(self.record.defaults.clone().unwrap_or_default().env);
        let defaults = Some(GuestDefaults { env, ..origin.defaults.clone() });
        let record = SandboxRecord { defaults: defaults.clone(), ..self.record.clone() };
        let guest = self.bring_up(&record, &origin.head, origin.booted_copy.as_deref()).await?;

        let start = self.starting(origin.head.clone(), None);
        let anchored = Transaction::new().when(origin.guard());
        let saved = self.save_with(anchored, Some(EventKind::RolledBack), |record| {
            start(record);
            (record.defaults, record.snapshot_id) = (defaults, origin.snapshot_id.clone());
        });
        guest
            .keep_if(saved.await.and_then(|it| it.then_some(()).ok_or_else(|| origin.gone())))
            .await
    }
}
