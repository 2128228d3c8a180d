//! Which children an earlier call with the same idempotency key has made.

use std::sync::Arc;

use coppice_proto::{
    Reason,
    v1::{Sandbox, SandboxRef},
};
use coppice_records::keys;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use tonic::Result;

use crate::{Gateway, idempotency::Keyed, routing::Found};

const SETTLED_AT_ONCE: usize = 32;

/// `None`: it was never made. An error: it has ended since, or its node is out of reach.
pub type Earlier = Option<Result<Sandbox>>;

impl Gateway {
    pub(super) async fn survey(&self, keyed: &Keyed, ids: &[String]) -> Result<Vec<Earlier>> {
        // For a few, reads are quicker than catching up.
        if ids.len() <= SETTLED_AT_ONCE {
            return try_join_all(ids.iter().map(|id| self.earlier_child(keyed, id))).await;
        }
        self.directory().catch_up().await?;
        let found: Vec<_> = ids.iter().map(|id| self.directory().get(id)).collect();
        let settled = stream::iter(found).map(|found| self.settled(keyed, found));
        settled.buffered(SETTLED_AT_ONCE).try_collect().await
    }

    pub(super) async fn earlier_child(&self, keyed: &Keyed, id: &str) -> Result<Earlier> {
        self.settled(keyed, self.records().get(&keys::sandbox(id)).await?.map(Arc::new)).await
    }

    /// A record is written while its VM starts, so only its node knows when the child is ready.
    async fn settled(&self, keyed: &Keyed, found: Option<Found>) -> Result<Earlier> {
        let Some(found) = found else { return Ok(None) };
        keyed.check(&found.value.request_digest)?;
        let id = found.value.id();
        let request = SandboxRef { sandbox_id: id.into() };
        match async { self.holder(&found.value)?.settle(request).await }.await {
            Ok(child) => Ok(Some(Ok(child.into_inner()))),
            // A start that fails takes its record with it. A deleted child leaves one.
            Err(error) if Reason::of(&error) == Some(Reason::SandboxNotFound) => {
                Ok(self.records().get(&keys::sandbox(id)).await?.map(|_| Err(error)))
            }
            Err(error) => Ok(Some(Err(error))),
        }
    }
}
