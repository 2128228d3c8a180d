//! The life of a sandbox.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::{
    Client, Reason, Result,
    options::shortened,
    paging,
    retry::{Repeat, rpc},
    time, v1,
};

/// A handle: dropping it leaves the sandbox as it is.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub(crate) client: Client,
    pub(crate) id: String,
    pub(crate) queued: Duration,
}

impl Client {
    /// A handle on an existing sandbox. Makes no call.
    pub fn sandbox(&self, id: impl Into<String>) -> Sandbox {
        Sandbox { client: self.clone(), id: id.into(), queued: Duration::ZERO }
    }

    /// Every running and paused sandbox of this tenant, newest start first.
    pub async fn list(&self) -> Result<Vec<v1::Sandbox>> {
        self.list_with(v1::ListSandboxesRequest { page_size: 1000, ..<_>::default() }).await
    }

    /// Every match, over all pages.
    pub async fn list_with(&self, filter: v1::ListSandboxesRequest) -> Result<Vec<v1::Sandbox>> {
        paging::all(filter.page_token.clone(), |page_token| async {
            let request = v1::ListSandboxesRequest { page_token, ..filter.clone() };
            let page = self.call(rpc!(sandboxes.list), request).await?;
            Ok((page.sandboxes, page.next_page_token))
        })
        .await
    }

    /// Deletes every sandbox that has all these labels, which children inherit, and counts those
    /// that the last attempt deleted. It needs at least one label.
    pub async fn delete_labelled(&self, labels: BTreeMap<String, String>) -> Result<u32> {
        let request = v1::DeleteByLabelRequest { labels };
        Ok(self.call(rpc!(sandboxes.delete_by_label), request).await?.deleted)
    }
}

impl Sandbox {
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// How long the call that gave this handle waited for room.
    pub fn queued(&self) -> Duration {
        self.queued
    }

    /// Its record as of now.
    pub async fn info(&self) -> Result<v1::Sandbox> {
        self.client.call(rpc!(sandboxes.get), self.reference()).await
    }

    /// What the guest says of its CPU, memory and disk: recent samples, and last one taken now.
    pub async fn metrics(&self) -> Result<Vec<v1::Metric>> {
        let request = v1::GetMetricsRequest { sandbox_id: self.id.clone() };
        Ok(self.client.call(rpc!(monitor.get_metrics), request).await?.metrics)
    }

    /// Stores it durably and stops its VM.
    pub async fn pause(&self) -> Result<v1::Transition> {
        self.pause_with(<_>::default()).await
    }

    /// Like every `_with` method that takes a request, fills in its `sandbox_id`.
    pub async fn pause_with(&self, request: v1::PauseRequest) -> Result<v1::Transition> {
        let request = v1::PauseRequest { sandbox_id: self.id.clone(), ..request };
        self.client.call(rpc!(sandboxes.pause), request).await
    }

    pub async fn resume(&self) -> Result<v1::Transition> {
        self.resume_with(<_>::default()).await
    }

    pub async fn resume_with(&self, request: v1::ResumeRequest) -> Result<v1::Transition> {
        let began = Instant::now();
        let request = || v1::ResumeRequest {
            sandbox_id: self.id.clone(),
            queueing: shortened(request.queueing, began.elapsed()),
            ..request
        };
        self.client.call_each(Repeat::Safe, rpc!(sandboxes.resume), request).await
    }

    /// Puts it in the state of a checkpoint or snapshot, under the same id, and leaves it running.
    pub async fn rollback(&self, snapshot: &str) -> Result<v1::Sandbox> {
        self.rollback_with(v1::RollbackRequest { snapshot: snapshot.into(), ..<_>::default() })
            .await
    }

    pub async fn rollback_with(&self, request: v1::RollbackRequest) -> Result<v1::Sandbox> {
        let began = Instant::now();
        let request = || v1::RollbackRequest {
            sandbox_id: self.id.clone(),
            queueing: shortened(request.queueing, began.elapsed()),
            ..request.clone()
        };
        self.client.call_each(Repeat::Safe, rpc!(sandboxes.rollback), request).await
    }

    /// Moves its deadline to `timeout` from now.
    pub async fn set_timeout(&self, timeout: Duration) -> Result<v1::Sandbox> {
        let timeout = Some(time::span(timeout));
        let request = v1::SetTimeoutRequest { sandbox_id: self.id.clone(), timeout };
        self.client.call(rpc!(sandboxes.set_timeout), request).await
    }

    /// Replaces its whole network policy.
    pub async fn set_network(&self, network: v1::Network) -> Result<v1::Sandbox> {
        let request = v1::SetNetworkRequest { sandbox_id: self.id.clone(), network: Some(network) };
        self.client.call(rpc!(sandboxes.set_network), request).await
    }

    pub async fn delete(&self) -> Result<()> {
        self.client.remove(rpc!(sandboxes.delete), self.reference(), Reason::SandboxNotFound).await
    }

    fn reference(&self) -> v1::SandboxRef {
        v1::SandboxRef { sandbox_id: self.id.clone() }
    }
}
