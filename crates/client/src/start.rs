//! New sandboxes: created or forked, alone or many at once. Every request gets an idempotency key.

use std::time::Duration;

use futures::{StreamExt, stream};

use crate::{
    Children, Client, Error, Options, Raw, Result, Sandbox,
    options::shortened,
    retry::Repeat,
    v1::{self, fork_request::Source, fork_result},
};

impl Client {
    /// Starts a sandbox from a template name or a snapshot id. At capacity it waits for room.
    pub async fn create(&self, template: &str) -> Result<Sandbox> {
        self.start(template, Options::new()).await
    }

    /// [`Self::create`] with options.
    pub async fn start(&self, template: &str, options: Options) -> Result<Sandbox> {
        self.create_with(creation(template, options)).await
    }

    pub async fn create_with(&self, mut request: v1::CreateRequest) -> Result<Sandbox> {
        let (repeat, client) = (Repeat::keyed(&mut request.idempotency_key), self.clone());
        let send = move |raw: Raw, elapsed| {
            let options = client.options(&request.options, elapsed);
            let request = v1::CreateRequest { options, ..request.clone() };
            async move {
                let sandbox = raw.sandboxes().create(request).await?.into_inner();
                let result = Some(fork_result::Result::Sandbox(sandbox));
                Ok(stream::iter([Ok(v1::ForkResult { result, index: 0 })]).boxed())
            }
        };
        only(self.children(repeat, 1, send).await?).await
    }

    /// Starts 1 to 1,000 sandboxes alike.
    pub async fn start_batch(
        &self,
        template: &str,
        count: u32,
        options: Options,
    ) -> Result<Children> {
        self.create_batch(creation(template, options), count).await
    }

    pub async fn create_batch(
        &self,
        mut create: v1::CreateRequest,
        count: u32,
    ) -> Result<Children> {
        let (repeat, client) = (Repeat::keyed(&mut create.idempotency_key), self.clone());
        let send = move |raw: Raw, elapsed| {
            let options = client.options(&create.options, elapsed);
            let create = Some(v1::CreateRequest { options, ..create.clone() });
            let request = v1::CreateBatchRequest { create, count };
            async move { Ok(raw.sandboxes().create_batch(request).await?.into_inner().boxed()) }
        };
        self.children(repeat, count, send).await
    }

    /// Forks a sandbox or a snapshot. [`Sandbox::fork`] is the short form.
    pub async fn fork(&self, mut fork: v1::ForkRequest) -> Result<Children> {
        let (repeat, client, count) =
            (Repeat::keyed(&mut fork.idempotency_key), self.clone(), fork.count);
        let send = move |raw: Raw, elapsed| {
            let options = client.options(&fork.options, elapsed);
            let request = v1::ForkRequest { options, ..fork.clone() };
            async move { Ok(raw.sandboxes().fork(request).await?.into_inner().boxed()) }
        };
        self.children(repeat, count, send).await
    }

    /// As they are sent in an attempt that comes `elapsed` after the first.
    fn options(
        &self,
        given: &Option<v1::SandboxOptions>,
        elapsed: Duration,
    ) -> Option<v1::SandboxOptions> {
        let mut options = given.clone().unwrap_or_default();
        if options.lease_id.is_empty() {
            options.lease_id = self.lease_id.as_deref().unwrap_or_default().into();
        }
        options.queueing = shortened(options.queueing, elapsed);
        Some(options)
    }
}

impl Sandbox {
    /// Starts `count` copies, with this sandbox's processes, memory and files.
    pub async fn fork(&self, count: u32) -> Result<Children> {
        self.fork_with(count, Options::new()).await
    }

    pub async fn fork_with(&self, count: u32, options: Options) -> Result<Children> {
        self.client.fork(forking(Source::SandboxId(self.id.clone()), count, options)).await
    }

    /// Boots a copy of this sandbox's files, so no process survives. What the policy did to those
    /// files does: for a grader that it cannot tamper with, use [`Self::graft_onto`].
    pub async fn fork_disk(&self, options: Options) -> Result<Sandbox> {
        let request = forking(Source::SandboxId(self.id.clone()), 1, options);
        only(self.client.fork(v1::ForkRequest { disk_only: true, ..request }).await?).await
    }

    /// Starts a sandbox from a clean snapshot, with nothing of this one but these absolute paths.
    pub async fn graft_onto(
        &self,
        snapshot: &str,
        paths: impl IntoIterator<Item = impl Into<String>>,
        options: Options,
    ) -> Result<Sandbox> {
        let paths = paths.into_iter().map(Into::into).collect();
        let graft = Some(v1::Graft { sandbox_id: self.id.clone(), paths });
        let request = forking(Source::Snapshot(snapshot.into()), 1, options);
        only(self.client.fork(v1::ForkRequest { graft, ..request }).await?).await
    }
}

async fn only(mut children: Children) -> Result<Sandbox> {
    children.next().await.unwrap_or_else(|| Err(Error::missing("sandbox")))
}

fn creation(template: &str, options: Options) -> v1::CreateRequest {
    v1::CreateRequest { template: template.into(), options: Some(options.into()), ..<_>::default() }
}

fn forking(source: Source, count: u32, options: Options) -> v1::ForkRequest {
    v1::ForkRequest { source: Some(source), count, options: Some(options.into()), ..<_>::default() }
}
