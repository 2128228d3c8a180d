use std::{sync::Arc, time::Duration};

use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Result;

use crate::store::{SessionId, Store};

/// Owns keys for as long as this process holds it and can reach the store.
pub struct Session {
    id: SessionId,
    lost: CancellationToken,
    held: DropGuard,
    keeper: JoinHandle<()>,
}

impl Session {
    pub(crate) async fn start(store: Arc<dyn Store>, ttl: Duration) -> Result<Self> {
        let (id, keep_alive) = store.open_session(ttl).await?;
        let dropped = CancellationToken::new();
        let (lost, held) = (dropped.child_token(), dropped.clone().drop_guard());
        let losing = lost.clone();
        let keeper = tokio::spawn(async move {
            dropped.run_until_cancelled(keep_alive).await;
            losing.cancel();
            // The keys of a session in doubt stay, so that their owner can replace them unseen.
            dropped.cancelled().await;
            if let Err(error) = store.close_session(id).await {
                tracing::debug!(error = error.message(), "a session is left to expire");
            }
        });
        Ok(Self { id, lost, held, keeper })
    }

    pub(crate) fn id(&self) -> SessionId {
        self.id
    }

    /// Returns when the session could not be renewed in time, which is before its keys expire.
    pub async fn lost(&self) {
        self.lost.cancelled().await;
    }

    /// Like dropping it, but returns once its keys are gone, or the store proved out of reach.
    pub async fn end(self) {
        drop(self.held);
        let _ = self.keeper.await;
    }
}
