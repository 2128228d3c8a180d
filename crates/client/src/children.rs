//! Makes one stream of sandboxes out of however many attempts a keyed start takes.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use coppice_proto::Replies;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::BoxStream};
use tokio::runtime::Handle;

use crate::{
    Client, Error, Raw, Result, Sandbox,
    retry::{Backoff, Repeat},
    time,
    v1::{ForkResult, fork_result},
};

const DELETES_AT_ONCE: usize = 32;

/// The sandboxes of a fork or batch, each as soon as it is ready, and then an error for each one
/// that failed. Dropping it cancels the rest, and deletes those that it has not given out.
pub type Children = BoxStream<'static, Result<Sandbox>>;

type Opened = tonic::Result<Replies<ForkResult>>;
/// Sends the request, as it stands this long after the first attempt.
type Sender = Arc<dyn Fn(Raw, Duration) -> BoxFuture<'static, Opened> + Send + Sync>;

struct Launch {
    client: Client,
    send: Sender,
    began: Instant,
    repeat: Repeat,
    backoff: Backoff,
    count: usize,
    given: BTreeSet<u32>,
    /// The server may have sandboxes that nobody has been told of.
    unsettled: bool,
}

impl Client {
    /// Returns once the server has accepted the request.
    pub(crate) async fn children<Reply: Future<Output = Opened> + Send + 'static>(
        &self,
        repeat: Repeat,
        count: u32,
        send: impl Fn(Raw, Duration) -> Reply + Send + Sync + 'static,
    ) -> Result<Children> {
        let mut launch = Launch {
            client: self.clone(),
            send: Arc::new(move |raw, elapsed| send(raw, elapsed).boxed()),
            began: Instant::now(),
            repeat,
            backoff: self.backoff(repeat),
            count: count as usize,
            given: BTreeSet::new(),
            unsettled: true,
        };
        let results = launch.open().await?;
        Ok(launch.follow(results))
    }
}

impl Launch {
    async fn open(&mut self) -> Result<Replies<ForkResult>> {
        loop {
            match (self.send)(self.client.raw(), self.began.elapsed()).await {
                Ok(results) => return Ok(results),
                Err(status) => self.wait_after(status.into()).await?,
            }
        }
    }

    async fn wait_after(&mut self, error: Error) -> Result<()> {
        let in_doubt = self.backoff.is_in_doubt(&error);
        self.backoff.after(error).await.inspect_err(|_| self.unsettled = in_doubt)
    }

    /// A repeat sends every child again, and may start one that had failed. So each is given out
    /// once, and failures only when no repeat can follow.
    fn follow(mut self, mut results: Replies<ForkResult>) -> Children {
        Box::pin(async_stream::stream! {
            let mut failed = BTreeMap::new();
            let last = loop {
                let cause = if self.given.len() + failed.len() < self.count {
                    match results.next().await {
                        Some(Ok(ForkResult { index, .. })) if self.given.contains(&index) => continue,
                        Some(Ok(ForkResult { index, result: Some(result) })) => {
                            match result {
                                fork_result::Result::Sandbox(record) => {
                                    self.given.insert(index);
                                    self.backoff.progress();
                                    let queued = time::duration(record.queued.unwrap_or_default());
                                    yield Ok(Sandbox { queued, ..self.client.sandbox(record.id) });
                                }
                                fork_result::Result::Failure(failure) => {
                                    failed.insert(index, Error::from(failure));
                                }
                            }
                            continue;
                        }
                        Some(Ok(_)) => Error::missing("child"),
                        Some(Err(status)) => status.into(),
                        None => Error::Interrupted("some children are missing".into()),
                    }
                } else {
                    let passing = failed.iter().find(|(_, error)| self.repeat.allows(error));
                    match passing.map(|(index, _)| *index).and_then(|index| failed.remove(&index)) {
                        Some(error) => error,
                        None => {
                            self.unsettled = failed.values().any(|it| self.backoff.is_in_doubt(it));
                            break None;
                        }
                    }
                };
                let again = async {
                    self.wait_after(cause).await?;
                    self.open().await
                };
                match again.await {
                    Ok(next) => (results, failed) = (next, BTreeMap::new()),
                    Err(error) => break Some(error),
                }
            };
            for error in failed.into_values().chain(last) {
                yield Err(self.backoff.verdict(error));
            }
        })
    }
}

/// The server keeps a keyed call's sandboxes for a repeat, and only this launch knows its key. So it
/// repeats the call once more, without waiting for room, and deletes what nobody was given.
impl Drop for Launch {
    fn drop(&mut self) {
        let owed = self.unsettled && self.repeat == Repeat::OwnKey && self.given.len() < self.count;
        let Some(runtime) = Handle::try_current().ok().filter(|_| owed) else { return };
        let (client, send, given) =
            (self.client.clone(), self.send.clone(), mem::take(&mut self.given));
        let sweep = async move {
            let (client, given) = (&client, &given);
            let open = || async { Ok(send(client.raw(), Duration::MAX).await?) };
            let Ok(results) = client.retry(Repeat::Safe, open).await else { return };
            let delete = |child| async move {
                if let Ok(ForkResult { index, result: Some(fork_result::Result::Sandbox(it)) }) =
                    child
                    && !given.contains(&index)
                {
                    // Failing that, its timeout or its lease ends it.
                    let _ = client.sandbox(it.id).delete().await;
                }
            };
            results.for_each_concurrent(DELETES_AT_ONCE, delete).await;
        };
        self.client.sweeps.spawn_on(sweep, &runtime);
    }
}
