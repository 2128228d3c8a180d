//! The life of a sandbox.

use std::{collections::BTreeMap, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};

use crate::{Client, Error, Reason, Result, time, v1};

const DELETES_AT_ONCE: usize = 32;

/// A handle: dropping it leaves the sandbox as it is.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub(crate) client: Client,
    pub(crate) id: String,
}

/// A fork's children, each as soon as it is ready. One child's failure does not end the stream.
pub type Children = BoxStream<'static, Result<Sandbox>>;

impl Client {
    /// Starts a sandbox from a template name or a snapshot id.
    pub async fn create(&self, template: &str) -> Result<Sandbox> {
        self.create_with(v1::CreateRequest { template: template.into(), ..<_>::default() }).await
    }

    pub async fn create_with(&self, request: v1::CreateRequest) -> Result<Sandbox> {
        Ok(self.sandbox(self.raw().sandboxes().create(request).await?.into_inner().id))
    }

    /// A handle on an existing sandbox. Makes no call.
    pub fn sandbox(&self, id: impl Into<String>) -> Sandbox {
        Sandbox { client: self.clone(), id: id.into() }
    }

    /// Forks a sandbox or a snapshot. [`Sandbox::fork`] is the short form.
    pub async fn fork(&self, request: v1::ForkRequest) -> Result<Children> {
        let client = self.clone();
        let results = self.raw().sandboxes().fork(request).await?.into_inner();
        Ok(Box::pin(results.map(move |child| match child?.result {
            Some(v1::fork_result::Result::Sandbox(child)) => Ok(client.sandbox(child.id)),
            Some(v1::fork_result::Result::Failure(failure)) => Err(failure.into()),
            None => Err(Error::missing("child")),
        })))
    }

    /// Every running and paused sandbox of this tenant, newest start first.
    pub async fn list(&self) -> Result<Vec<v1::Sandbox>> {
        self.list_with(<_>::default()).await
    }

    /// Every match, over all pages.
    pub async fn list_with(
        &self,
        mut filter: v1::ListSandboxesRequest,
    ) -> Result<Vec<v1::Sandbox>> {
        let mut sandboxes = Vec::new();
        loop {
            let page = self.raw().sandboxes().list(filter.clone()).await?.into_inner();
            sandboxes.extend(page.sandboxes);
            if page.next_page_token.is_empty() {
                return Ok(sandboxes);
            }
            filter.page_token = page.next_page_token;
        }
    }

    /// Deletes every sandbox that has all these labels, which children inherit. No labels match
    /// nothing. One failure does not stop the rest.
    pub async fn delete_labelled(&self, labels: BTreeMap<String, String>) -> Result<()> {
        if labels.is_empty() {
            return Ok(());
        }
        let found = self.list_with(v1::ListSandboxesRequest { labels, ..<_>::default() }).await?;
        let deletions = stream::iter(found).map(|found| async move {
            match self.sandbox(found.id).delete().await {
                Err(error) if error.reason() == Some(Reason::SandboxNotFound) => Ok(()),
                deleted => deleted,
            }
        });
        let deleted: Vec<_> = deletions.buffer_unordered(DELETES_AT_ONCE).collect().await;
        deleted.into_iter().collect()
    }
}

impl Sandbox {
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Its record as of now.
    pub async fn info(&self) -> Result<v1::Sandbox> {
        Ok(self.client.raw().sandboxes().get(self.reference()).await?.into_inner())
    }

    /// Starts `count` copies, with this sandbox's processes, memory and files.
    pub async fn fork(&self, count: u32) -> Result<Children> {
        let source = Some(v1::fork_request::Source::SandboxId(self.id.clone()));
        self.client.fork(v1::ForkRequest { source, count, options: None }).await
    }

    /// Stores it durably and stops its VM.
    pub async fn pause(&self) -> Result<v1::Transition> {
        self.pause_with(<_>::default()).await
    }

    /// Like every `_with` method here, fills in the request's `sandbox_id`.
    pub async fn pause_with(&self, request: v1::PauseRequest) -> Result<v1::Transition> {
        let request = v1::PauseRequest { sandbox_id: self.id.clone(), ..request };
        Ok(self.client.raw().sandboxes().pause(request).await?.into_inner())
    }

    pub async fn resume(&self) -> Result<v1::Transition> {
        self.resume_with(<_>::default()).await
    }

    pub async fn resume_with(&self, request: v1::ResumeRequest) -> Result<v1::Transition> {
        let request = v1::ResumeRequest { sandbox_id: self.id.clone(), ..request };
        Ok(self.client.raw().sandboxes().resume(request).await?.into_inner())
    }

    /// Moves its deadline to `timeout` from now.
    pub async fn set_timeout(&self, timeout: Duration) -> Result<v1::Sandbox> {
        let timeout = Some(time::span(timeout));
        let request = v1::SetTimeoutRequest { sandbox_id: self.id.clone(), timeout };
        Ok(self.client.raw().sandboxes().set_timeout(request).await?.into_inner())
    }

    /// Replaces its whole network policy.
    pub async fn set_network(&self, network: v1::Network) -> Result<v1::Sandbox> {
        let request = v1::SetNetworkRequest { sandbox_id: self.id.clone(), network: Some(network) };
        Ok(self.client.raw().sandboxes().set_network(request).await?.into_inner())
    }

    pub async fn delete(&self) -> Result<()> {
        self.client.raw().sandboxes().delete(self.reference()).await?;
        Ok(())
    }

    fn reference(&self) -> v1::SandboxRef {
        v1::SandboxRef { sandbox_id: self.id.clone() }
    }
}
