//! A service's registration, kept up for as long as the service runs.

use std::time::Duration;

use coppice_proto::{OrInternal, Reason, Role, internal::Registration};
use coppice_records::Records;
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::sync::CancellationToken;
use tonic::Result;

use crate::{Candidate, key_of};

/// How long a dead service stays registered.
const TTL: Duration = Duration::from_secs(10);

/// Dropping it leaves too, without waiting.
pub struct Membership {
    state: watch::Receiver<Option<u64>>,
    leaving: CancellationToken,
    keeper: parking_lot::Mutex<Option<JoinHandle<()>>>,
}

/// Registers `me`, and again after each loss. It replaces an earlier process with the same id. If
/// that one still runs, it stands aside until this one has gone.
pub async fn join(records: &Records, role: Role, me: Registration) -> Result<Membership> {
    if role == Role::Scheduler || me.id.is_empty() {
        return Err(
            Reason::InvalidArgument.error("only a gateway, node or snapshotd with an id joins")
        );
    }
    let mut candidate = Candidate::for_key(records, key_of(role, &me.id), me, TTL).await?;
    let first = candidate.claim(None).await?.ok_or("it was refused").or_internal("registering")?;
    let (sender, state) = watch::channel(Some(1));
    let leaving = CancellationToken::new();
    let left = leaving.clone();
    let keeper = tokio::spawn(async move {
        let stay = async {
            candidate.begin(first).over().await;
            for sessions in 2..=u64::MAX {
                sender.send_replace(None);
                tracing::warn!(
                    role = role.name(),
                    "no longer registered: the records are out of reach, or another has this id"
                );
                let term = candidate.win().await;
                tracing::info!(role = role.name(), "registered again");
                sender.send_replace(Some(sessions));
                term.over().await;
            }
        };
        left.run_until_cancelled(stay).await;
        sender.send_replace(None);
        candidate.withdraw().await;
    });
    Ok(Membership { state, leaving, keeper: Some(keeper).into() })
}

impl Membership {
    /// `None` while the session is lost or in doubt. The number counts sessions, from one.
    pub fn state(&self) -> watch::Receiver<Option<u64>> {
        self.state.clone()
    }

    /// Returns once the registration is gone, or the store proved out of reach.
    pub async fn leave(&self) {
        self.leaving.cancel();
        let keeper = self.keeper.lock().take();
        if let Some(keeper) = keeper {
            let _ = keeper.await;
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leaving.cancel();
    }
}
