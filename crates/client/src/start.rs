//! New sandboxes: created or forked, alone or many at once. Every request gets an idempotency key.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::BoxStream};
use tonic::{Response, Streaming};

use crate::{
    Client, Error, Options, Raw, Result, Sandbox,
    options::shortened,
    retry::{Repeat, rpc},
    v1::{self, fork_request::Source, fork_result},
};

/// The sandboxes of a fork or batch, each as soon as it is ready, and then an error for each one
/// that failed. Dropping it cancels those that still wait for room.
pub type Children = BoxStream<'static, Result<Sandbox>>;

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
        let (repeat, began) = (Repeat::keyed(&mut request.idempotency_key), Instant::now());
        let request = || v1::CreateRequest {
            options: self.options(&request.options, began.elapsed()),
            ..request.clone()
        };
        Ok(self.started(self.call_each(repeat, rpc!(sandboxes.create), request).await?))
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
        let request = move |elapsed| {
            let options = client.options(&create.options, elapsed);
            v1::CreateBatchRequest {
                create: Some(v1::CreateRequest { options, ..create.clone() }),
                count,
            }
        };
        self.children(repeat, count, rpc!(sandboxes.create_batch), request).await
    }

    /// Forks a sandbox or a snapshot. [`Sandbox::fork`] is the short form.
    pub async fn fork(&self, mut fork: v1::ForkRequest) -> Result<Children> {
        let (repeat, client, count) =
            (Repeat::keyed(&mut fork.idempotency_key), self.clone(), fork.count);
        let request = move |elapsed| v1::ForkRequest {
            options: client.options(&fork.options, elapsed),
            ..fork.clone()
        };
        self.children(repeat, count, rpc!(sandboxes.fork), request).await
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

    fn started(&self, record: v1::Sandbox) -> Sandbox {
        let queued = crate::time::duration(record.queued.unwrap_or_default());
        Sandbox { queued, ..self.sandbox(record.id) }
    }

    /// A repeat sends every child again, and may start one that had failed. So each is given out
    /// once, and failures only when no repeat can follow.
    async fn children<Q: Send + 'static, Reply>(
        &self,
        repeat: Repeat,
        count: u32,
        rpc: impl Fn(Raw, Q) -> Reply + Send + Sync + 'static,
        request: impl Fn(Duration) -> Q + Send + Sync + 'static,
    ) -> Result<Children>
    where
        Reply: Future<Output = tonic::Result<Response<Streaming<v1::ForkResult>>>> + Send,
    {
        let (client, began, mut backoff) = (self.clone(), Instant::now(), self.backoff(repeat));
        let send = move |raw| rpc(raw, request(began.elapsed()));
        let mut open = loop {
            match send(client.raw()).await {
                Ok(results) => break Ok(results.into_inner()),
                Err(status) => backoff.after(status.into()).await?,
            }
        };
        Ok(Box::pin(async_stream::stream! {
            let mut given = BTreeSet::new();
            loop {
                let mut failed = BTreeMap::new();
                let cause = match open {
                    Err(status) => Error::from(status),
                    Ok(mut results) => loop {
                        if given.len() + failed.len() >= count as usize {
                            // Hanging up before the end would tell the server to cancel.
                            let _ = results.next().await;
                            let passing = failed.iter().find(|(_, error)| repeat.allows(error));
                            match passing.map(|(index, _)| *index).and_then(|it| failed.remove(&it)) {
                                Some(error) => break error,
                                None => {
                                    for error in failed.into_values() {
                                        yield Err(backoff.verdict(error));
                                    }
                                    return;
                                }
                            }
                        }
                        let v1::ForkResult { index, result } = match results.next().await {
                            Some(Ok(child)) => child,
                            Some(Err(status)) => break status.into(),
                            None => break Error::Interrupted("some children are missing".into()),
                        };
                        match result {
                            _ if given.contains(&index) => {}
                            Some(fork_result::Result::Sandbox(child)) => {
                                given.insert(index);
                                backoff.progress();
                                yield Ok(client.started(child));
                            }
                            Some(fork_result::Result::Failure(failure)) => {
                                failed.insert(index, Error::from(failure));
                            }
                            None => break Error::missing("child"),
                        }
                    },
                };
                if let Err(error) = backoff.after(cause).await {
                    for error in failed.into_values() {
                        yield Err(backoff.verdict(error));
                    }
                    yield Err(error);
                    return;
                }
                open = send(client.raw()).await.map(Response::into_inner);
            }
        }))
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
        self.only_child(v1::ForkRequest { disk_only: true, ..request }).await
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
        self.only_child(v1::ForkRequest { graft, ..request }).await
    }

    async fn only_child(&self, request: v1::ForkRequest) -> Result<Sandbox> {
        let mut all: Vec<_> = self.client.fork(request).await?.collect().await;
        all.pop().unwrap_or_else(|| Err(Error::missing("child")))
    }
}

fn creation(template: &str, options: Options) -> v1::CreateRequest {
    v1::CreateRequest { template: template.into(), options: Some(options.into()), ..<_>::default() }
}

fn forking(source: Source, count: u32, options: Options) -> v1::ForkRequest {
    v1::ForkRequest { source: Some(source), count, options: Some(options.into()), ..<_>::default() }
}
