//! From a sandbox's id to its record and its node.

use std::sync::Arc;

use coppice_proto::{
    Link, Reason, ids,
    internal::{PlaceRequest, SandboxRecord, node_client::NodeClient},
    refusals::sandbox_not_found,
    v1::{EndCause, Sandbox, SandboxRef, SandboxState},
};
use coppice_records::{Stored, keys};
use tonic::{Extensions, Result};

use crate::{Caller, Gateway};

pub type Found = Arc<Stored<SandboxRecord>>;

impl Gateway {
    /// Any tenant's sandbox, and who may act on it. For checking a sandbox's own tokens.
    pub async fn lookup(&self, id: &str) -> Result<(Caller, Sandbox)> {
        Ok(with_owner(&self.routed(id).await?.value))
    }

    /// A running sandbox's record comes from memory, and so outlasts an outage of the store.
    pub(crate) async fn routed(&self, id: &str) -> Result<Found> {
        match self.directory().get(id) {
            Some(found) if found.value.state() == SandboxState::Running => Ok(found),
            Some(_) => self.latest(id).await,
            None => {
                let _turn = self.state.miss_turns.acquire().await;
                self.record(id).await
            }
        }
    }

    /// As the store has it now.
    pub(crate) async fn record(&self, id: &str) -> Result<Found> {
        if !ids::is_random(id) {
            return Err(sandbox_not_found(id));
        }
        undeleted(id, self.records().get(&keys::sandbox(id)).await?.map(Arc::new))
    }

    /// As the store has it now, or last had it if the store is out of reach.
    pub(crate) async fn latest(&self, id: &str) -> Result<Found> {
        match self.record(id).await {
            Err(error) if Reason::of(&error) == Some(Reason::Unavailable) => {
                undeleted(id, Some(self.directory().get(id).ok_or(error)?))
            }
            found => found,
        }
    }

    pub(crate) async fn own_record(&self, caller: &Caller, id: &str) -> Result<Found> {
        caller.own(self.record(id).await?)
    }

    /// The node to ask about the caller's sandbox.
    pub(crate) async fn owner(&self, call: &Extensions, id: &str) -> Result<NodeClient<Link>> {
        self.holder(&self.own_record(&Caller::of(call)?, id).await?.value)
    }

    pub(crate) fn holder(&self, record: &SandboxRecord) -> Result<NodeClient<Link>> {
        self.holder_link(record).map(NodeClient::new)
    }

    /// Any node serves a sandbox that does not run.
    pub(crate) fn holder_link(&self, record: &SandboxRecord) -> Result<Link> {
        if record.state() == SandboxState::Running {
            self.node_link(&record.node_id)
        } else {
            self.any_node_link(&record.node_id)
        }
    }

    /// Works even if the node that runs it is gone.
    pub(crate) async fn delete_sandbox(&self, id: &str, node_id: &str) -> Result<()> {
        let mut node = NodeClient::new(self.any_node_link(node_id)?);
        node.delete(SandboxRef { sandbox_id: id.into() }).await.map(drop)
    }

    /// Deletes it, and says whether it was still there.
    pub(crate) async fn discard(&self, id: &str, node_id: &str) -> Result<bool> {
        match self.delete_sandbox(id, node_id).await {
            Err(error) if Reason::of(&error) == Some(Reason::SandboxNotFound) => Ok(false),
            deleted => deleted.map(|()| true),
        }
    }

    /// A node for work that starts no sandbox.
    pub(crate) async fn place(&self, request: PlaceRequest) -> Result<NodeClient<Link>> {
        self.chosen_node(&self.scheduler().place(request).await?.into_inner().node_id)
    }
}

impl Caller {
    /// Another tenant's sandbox looks like one that never existed.
    pub(crate) fn own(&self, found: Found) -> Result<Found> {
        let is_own = found.value.tenant == self.tenant;
        if is_own { Ok(found) } else { Err(sandbox_not_found(found.value.id())) }
    }
}

fn undeleted(id: &str, found: Option<Found>) -> Result<Found> {
    let exists = |sandbox: &Sandbox| sandbox.end_cause() != EndCause::Deleted;
    let found = found.filter(|it| it.value.sandbox.as_ref().is_some_and(exists));
    found.ok_or_else(|| sandbox_not_found(id))
}

pub fn with_owner(record: &SandboxRecord) -> (Caller, Sandbox) {
    let owner = Caller { tenant: record.tenant.clone(), admin: false };
    (owner, record.sandbox.clone().unwrap_or_default())
}
