//! The owners' queues. A sandbox that does not run has an owner only while it has requests.

use std::collections::HashMap;

use coppice_proto::{OrInternal, Reason};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tonic::Result;
use tracing::{Instrument, Span};

use super::Owner;
use crate::Node;

const QUEUE: usize = 4096;

type Job = Box<dyn for<'a> FnOnce(Result<&'a mut Owner>) -> BoxFuture<'a, ()> + Send>;

#[derive(Default)]
pub struct Owners(Mutex<HashMap<String, mpsc::Sender<Job>>>);

impl Owners {
    pub fn ids(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }
}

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
        self.ask_of(id, false, request)
    }

    /// As `ask`. An id that `is_new` has no record to read.
    pub(crate) fn ask_of<T, F>(
        &self,
        id: &str,
        is_new: bool,
        request: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Owner) -> BoxFuture<'a, Result<T>> + Send + 'static,
    {
        let ((reply, answer), span) = (oneshot::channel(), Span::current());
        let job: Job = Box::new(move |owner| {
            let answering = async move {
                let answer = match owner {
                    Ok(owner) => match request(owner).await {
                        Err(error) => Err(owner.explain(error).await),
                        answer => answer,
                    },
                    Err(error) => Err(error),
                };
                let _ = reply.send(answer);
            };
            Box::pin(answering.instrument(span))
        });
        let queued = self.enqueue(id, is_new, job);
        async move {
            queued?;
            answer.await.or_internal("waiting for a sandbox's owner")?
        }
    }

    fn enqueue(&self, id: &str, is_new: bool, job: Job) -> Result<()> {
        let mut queues = self.owners.0.lock();
        self.must_be_open()?;
        if queues.get(id).is_none_or(mpsc::Sender::is_closed) {
            let (queue, jobs) = mpsc::channel(QUEUE);
            queues.insert(id.into(), queue);
            self.tasks.spawn(self.clone().own(id.into(), is_new, jobs));
        }
        let busy =
            |_| Reason::Unavailable.error(format!("sandbox {id} has too many requests waiting"));
        queues[id].try_send(job).map_err(busy)
    }

    async fn own(self, id: String, is_new: bool, mut jobs: mpsc::Receiver<Job>) {
        let mut owner = Owner::new(self.clone(), id.clone());
        let loaded = if is_new { Ok(()) } else { owner.reload().await };
        if loaded.is_ok() {
            owner.adopt().await;
        }
        let mut owner = loaded.map(|()| owner);
        loop {
            if let Ok(owner) = &mut owner {
                owner.catch_up().await;
            }
            let job = match &mut owner {
                Ok(owner) if owner.is_needed() => tokio::select! {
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
