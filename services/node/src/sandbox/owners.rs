//! The owners' queues. A sandbox that does not run has an owner only while it has requests.

use std::collections::HashMap;

use coppice_proto::{OrInternal, Reason};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tonic::Result;

use super::Owner;
use crate::Node;

const QUEUE: usize = 4096;

type Job = Box<dyn for<'a> FnOnce(Result<&'a mut Owner>) -> BoxFuture<'a, ()> + Send>;

#[derive(Default)]
pub struct Owners(Mutex<HashMap<String, mpsc::Sender<Job>>>);

impl Node {
    /// Queues a request at once. The future only waits for its answer.
    pub(crate) fn ask<T, F>(
        &self,
        id: &str,
        request: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Owner) -> BoxFuture<'a, Result<T>> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        let job: Job = Box::new(move |owner| {
            Box::pin(async move {
                let answer = match owner {
                    Ok(owner) => match request(owner).await {
                        Err(error) => Err(owner.explain(error).await),
                        answer => answer,
                    },
                    Err(error) => Err(error),
                };
                let _ = reply.send(answer);
            })
        });
        let queued = self.enqueue(id, job);
        async move {
            queued?;
            answer.await.or_internal("waiting for a sandbox's owner")?
        }
    }

    fn enqueue(&self, id: &str, job: Job) -> Result<()> {
        let mut queues = self.owners.0.lock();
        self.must_be_open()?;
        if queues.get(id).is_none_or(mpsc::Sender::is_closed) {
            let (queue, jobs) = mpsc::channel(QUEUE);
            queues.insert(id.into(), queue);
            self.tasks.spawn(self.clone().own(id.into(), jobs));
        }
        let busy =
            |_| Reason::Unavailable.error(format!("sandbox {id} has too many requests waiting"));
        queues[id].try_send(job).map_err(busy)
    }

    async fn own(self, id: String, mut jobs: mpsc::Receiver<Job>) {
        let mut owner = Owner::load(self.clone(), id.clone());
        loop {
            if let Ok(owner) = &mut owner {
                owner.catch_up().await;
            }
            let job = match &mut owner {
                Ok(owner) if owner.is_running() => tokio::select! {
                    biased;
                    () = owner.due() => continue,
                    job = jobs.recv() => job,
                },
                _ => {
                    // Under the lock, no request can slip in between the look and the leaving.
                    let mut queues = self.owners.0.lock();
                    jobs.try_recv().inspect_err(|_| drop(queues.remove(&id))).ok()
                }
            };
            let Some(job) = job else { return };
            job(owner.as_mut().map_err(|error| error.clone())).await;
        }
    }
}
