//! Taking over the VMs that ran on while the node service was down.

use std::{collections::HashMap, time::Duration};

use coppice_proto::internal::KeptMachine;
use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::Result;

use super::{
    owner::{Owner, Running},
    phase::Phase,
};
use crate::{
    guest::{self, Depth, Guest, Identity},
    machine::{self, Machine},
};

/// A guest that does not answer must not hold up the node's start.
const PATIENCE: Duration = Duration::from_secs(10);

/// By sandbox id. A rollback that was cut short leaves two.
pub struct Orphans(Mutex<HashMap<String, Vec<KeptMachine>>>);

impl Orphans {
    pub fn new(machines: &[KeptMachine]) -> Self {
        let mut orphans: HashMap<String, Vec<KeptMachine>> = HashMap::new();
        for kept in machines {
            let id = kept.assignment.clone().unwrap_or_default().sandbox_id;
            orphans.entry(id).or_default().push(kept.clone());
        }
        Self(Mutex::new(orphans))
    }

    pub fn ids(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }
}

impl Owner {
    /// The record says which VM is the sandbox, if any is. The others belong to transitions that
    /// never took effect, or were over but for the VM's end.
    pub(super) async fn adopt(&mut self) {
        let orphans = self.node.orphans.0.lock().remove(&self.id);
        for kept in orphans.into_iter().flatten() {
            let assignment = kept.assignment.clone().unwrap_or_default();
            let current = assignment.epoch == self.record.epoch && !self.is_running();
            if current && self.phase() == Phase::Running {
                match self.take_over(&kept).await {
                    Ok(()) => continue,
                    Err(error) => tracing::error!(sandbox = %self.id, "{}", error.message()),
                }
            }
            machine::destroy(self.node.keeper(), assignment.uid).await;
        }
    }

    async fn take_over(&mut self, kept: &KeptMachine) -> Result<()> {
        let sandbox = self.sandbox();
        let mut guest = Guest::in_machine(&self.node, Machine::adopt(&self.node, kept)?);
        guest.set_policy(guest::policy(sandbox.network.as_ref())?);
        // A capture may have left it stopped and frozen. The handshake resets its connections.
        let waking = async {
            guest.run_on(Depth::DiskOnly).await?;
            guest.handshake(Identity::of(&self.record, false)).await
        };
        if !matches!(timeout(PATIENCE, waking).await, Ok(Ok(()))) {
            tracing::warn!(sandbox = %self.id, "adopted, but its guest does not answer");
        }
        let resources = sandbox.resources.unwrap_or_default();
        let seat = self.node.admission.readmit(&self.record.tenant, resources);
        self.running = Some(Running::new(guest, seat));
        Ok(())
    }
}
