//! What callers ask of a sandbox.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use coppice_proto::{
    time::{self, Span},
    v1::{Network, Sandbox, Transition},
};
use tonic::Result;

use super::{
    owner::Owner,
    phase::{Phase, Step, Verb},
    transitions::{deadline, retention_deadline},
};
use crate::{
    admission::Claim,
    guest::{self, Line},
    route::Visit,
};

impl Owner {
    pub async fn pause(&mut self, disk_only: bool) -> Result<Transition> {
        self.transition(Verb::Pause { disk_only }).await
    }

    /// Takes turns, since a node's sandboxes are evicted all at once.
    pub async fn evict(&mut self) -> Result<Transition> {
        let node = self.node.clone();
        let _turn = node.pace.turn_to_store().await;
        self.transition(Verb::Sleep).await
    }

    pub async fn resume(
        &mut self,
        disk_only: bool,
        timeout: Option<Span>,
        claim: Claim,
    ) -> Result<Transition> {
        let verb = Verb::Resume { disk_only };
        let changed = matches!(self.step(verb), Step::Wake { .. });
        if changed {
            self.wake(disk_only, timeout, claim).await?;
        } else {
            self.obey(verb).await?;
            // A grant shows that the caller saw it paused, and that another resume came first.
            let wanted = (timeout.is_some() || !claim.is_granted()).then(|| deadline(timeout));
            if time::system(wanted) > time::system(self.sandbox().deadline) {
                self.edit(|sandbox| sandbox.deadline = wanted).await?;
            }
        }
        Ok(Transition { sandbox: Some(self.sandbox()), changed })
    }

    pub async fn delete(&mut self) -> Result<()> {
        self.obey(Verb::Delete).await.map(drop)
    }

    pub async fn reach(&mut self) -> Result<(Arc<Line>, Visit)> {
        let began = Instant::now();
        let woke = self.obey(Verb::Reach).await? != Step::Stay;
        let (sandbox_id, running) = (self.id.clone(), self.vm()?);
        let visit = Visit {
            sandbox_id,
            departure: running.departure.subscribe(),
            queued: if woke { began.elapsed() } else { Duration::ZERO },
            _open: running.idleness.open_call(),
        };
        Ok((running.guest.line.clone(), visit))
    }

    pub async fn set_timeout(&mut self, timeout: Option<Span>) -> Result<Sandbox> {
        self.obey(Verb::MoveDeadline).await?;
        let sandbox = self.edit(|sandbox| sandbox.deadline = Some(deadline(timeout))).await?;
        self.catch_up().await;
        Ok(sandbox)
    }

    pub async fn set_network(&mut self, network: Option<Network>) -> Result<Sandbox> {
        self.obey(Verb::UseState).await?;
        let policy = guest::policy(network.as_ref())?;
        let sandbox =
            self.edit(|sandbox| sandbox.network = Some(network.unwrap_or_default())).await?;
        if let Some(running) = &self.running {
            running.guest.set_policy(policy);
        }
        Ok(sandbox)
    }

    pub async fn set_paused_retention(&mut self, retention: Option<Span>) -> Result<Sandbox> {
        self.obey(Verb::UseState).await?;
        let paused = matches!(self.phase(), Phase::Paused { .. });
        self.edit(|sandbox| {
            sandbox.lifecycle.get_or_insert_default().paused_retention = retention;
            if paused {
                sandbox.deadline = retention_deadline(sandbox);
            }
        })
        .await
    }

    pub async fn settle(&mut self) -> Result<Sandbox> {
        if self.is_overdue() {
            self.obey(Verb::Expire).await?;
        }
        let sandbox = self.unless_ended();
        if sandbox.is_err() && self.record.is_due() {
            self.erase().await?;
        }
        sandbox
    }

    async fn transition(&mut self, verb: Verb) -> Result<Transition> {
        let changed = self.obey(verb).await? != Step::Stay;
        Ok(Transition { sandbox: Some(self.sandbox()), changed })
    }
}
