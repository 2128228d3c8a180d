//! From a sandbox's id to its record and its node.

use coppice_proto::{
    Link, Reason,
    internal::{PlaceRequest, SandboxRecord, node_client::NodeClient},
    refusals::sandbox_not_found,
    v1::{EndCause, Sandbox, SandboxState},
};
use coppice_records::keys;
use tonic::{Extensions, Result};

use crate::{Caller, Gateway};

impl Gateway {
    /// Any tenant's sandbox, and who may act on it. For checking a sandbox's own tokens.
    pub async fn lookup(&self, id: &str) -> Result<(Caller, Sandbox)> {
        self.record(id).map(with_owner)
    }

    /// The first running or paused sandbox of any tenant that matches. It reads every record.
    pub async fn find(
        &self,
        matches: impl Fn(&Sandbox) -> bool + Send,
    ) -> Result<Option<(Caller, Sandbox)>> {
        let all = self.records().list(&keys::sandboxes())?.into_iter();
        let mut all = all.map(|stored| with_owner(stored.value));
        Ok(all.find(|(_, sandbox)| sandbox.state() != SandboxState::Ended && matches(sandbox)))
    }

    /// Another tenant's sandbox looks like one that never existed.
    pub(crate) fn own_record(&self, call: &Extensions, id: &str) -> Result<SandboxRecord> {
        let (caller, record) = (Caller::of(call)?, self.record(id)?);
        if record.tenant == caller.tenant { Ok(record) } else { Err(sandbox_not_found(id)) }
    }

    /// The node that owns the caller's sandbox.
    pub(crate) fn owner(&self, call: &Extensions, id: &str) -> Result<NodeClient<Link>> {
        self.node(&self.own_record(call, id)?.node_id).map(NodeClient::new)
    }

    /// The node on which to resume or fork a sandbox. A paused one is tied to none.
    pub(crate) async fn host(
        &self,
        record: &SandboxRecord,
        with_memory: bool,
        count: u32,
    ) -> Result<NodeClient<Link>> {
        let paused = record.sandbox.as_ref().is_some_and(|it| it.state() == SandboxState::Paused);
        let Some(head) = record.head.as_ref().filter(|_| paused) else {
            return self.node(&record.node_id).map(NodeClient::new);
        };
        self.place(PlaceRequest {
            resources: head.resources,
            platform: head.platform.clone().filter(|_| with_memory),
            count,
            preferred_node_id: record.node_id.clone(),
            node_local: false,
        })
        .await
    }

    pub(crate) async fn place(&self, request: PlaceRequest) -> Result<NodeClient<Link>> {
        let placement = self.scheduler().place(request).await?.into_inner();
        self.node(&placement.node_id).map(NodeClient::new)
    }

    fn record(&self, id: &str) -> Result<SandboxRecord> {
        let record = self.records().get(&keys::sandbox(id))?.map(|stored| stored.value);
        let exists = |sandbox: &Sandbox| sandbox.end_cause() != EndCause::Deleted;
        record
            .filter(|it| it.sandbox.as_ref().is_some_and(exists))
            .ok_or_else(|| sandbox_not_found(id))
    }

    fn node(&self, id: &str) -> Result<Link> {
        let unreachable = || Reason::Unavailable.error(format!("node {id} is out of reach"));
        self.config.nodes.get(id).cloned().ok_or_else(unreachable)
    }
}

impl coppice_relay::Router for Gateway {
    type Hop = Link;

    async fn route(&self, call: &Extensions, sandbox_id: &str) -> Result<Link> {
        self.node(&self.own_record(call, sandbox_id)?.node_id)
    }
}

fn with_owner(record: SandboxRecord) -> (Caller, Sandbox) {
    (Caller { tenant: record.tenant, admin: false }, record.sandbox.unwrap_or_default())
}
