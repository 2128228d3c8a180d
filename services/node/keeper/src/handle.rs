//! One task drives each machine, so that a request ends even if its caller dies.

use coppice_proto::{Reason, v1::EndCause};
use futures::future::BoxFuture;
use tokio::sync::{mpsc, oneshot, watch};
use tonic::{Result, Status};

use crate::machine::Machine;

/// A machine's owner sends one request at a time, but may give up on some.
const QUEUE: usize = 16;

type Job = Box<dyn for<'a> FnOnce(&'a mut Machine) -> BoxFuture<'a, ()> + Send>;

#[derive(Clone)]
pub struct Handle {
    jobs: mpsc::Sender<Job>,
    /// Closed once the machine is destroyed.
    exit: watch::Receiver<Option<EndCause>>,
    doomed: watch::Sender<bool>,
    pid: watch::Receiver<u32>,
}

impl Handle {
    pub fn new(mut machine: Machine) -> Self {
        let (jobs, mut queue) = mpsc::channel::<Job>(QUEUE);
        let ((exited, exit), (doomed, mut doom)) = (watch::channel(None), watch::channel(false));
        let (latest_pid, pid) = watch::channel(machine.pid());
        tokio::spawn(async move {
            loop {
                latest_pid.send_replace(machine.pid());
                let running = exited.borrow().is_none();
                tokio::select! {
                    cause = machine.exited(), if running => {
                        exited.send_replace(Some(cause));
                    }
                    job = queue.recv() => match job {
                        Some(job) => job(&mut machine).await,
                        None => break,
                    },
                    _ = doom.changed() => break,
                }
            }
            machine.destroy().await;
        });
        Self { jobs, exit, doomed, pid }
    }

    pub fn pid(&self) -> u32 {
        *self.pid.borrow()
    }

    pub async fn ask<T, F>(&self, request: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Machine) -> BoxFuture<'a, Result<T>> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        let job: Job = Box::new(move |machine| {
            Box::pin(async move { drop(reply.send(request(machine).await)) })
        });
        self.jobs.send(job).await.map_err(|_| gone())?;
        answer.await.map_err(|_| gone())?
    }

    pub async fn exited(mut self) -> EndCause {
        let exit = self.exit.wait_for(Option::is_some).await;
        exit.ok().and_then(|cause| *cause).unwrap_or(EndCause::Lost)
    }

    pub async fn destroy(mut self) {
        self.doomed.send_replace(true);
        while self.exit.changed().await.is_ok() {}
    }
}

pub fn gone() -> Status {
    Reason::Internal.error("the VM is gone")
}
