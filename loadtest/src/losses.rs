//! The rig loses about one guest in a hundred restores or checkpoints. These notice that soon, and
//! let long measurements go on where a loss does not change the figure.

use std::{pin::pin, time::Duration};

use anyhow::{Context, Result, ensure};
use coppice_client::Sandbox;
use futures::{Stream, StreamExt};
use tokio::time::timeout;

use crate::{worker::Bench, workload::Shell};

/// With no answer from any guest for this long, the rest hang.
const SILENCE: Duration = Duration::from_secs(25);
/// Plain's first answer comes after a copy of the disk and a cold start.
const FIRST_SILENCE: Duration = Duration::from_secs(120);
const MOST_RESTARTS: usize = 5;

/// Fails at the first guest that is lost.
pub async fn all_of<T>(count: usize, answers: impl Stream<Item = Result<T>>) -> Result<Vec<T>> {
    gather(count, 0, answers).await
}

/// Outside the rig, as `all_of`. In it, a tenth may be lost.
pub async fn most_of<T>(
    bench: &Bench,
    count: usize,
    answers: impl Stream<Item = Result<T>>,
) -> Result<Vec<T>> {
    let answered = gather(count, if bench.in_rig { count / 10 } else { 0 }, answers).await?;
    bench.report_lost_guests(count - answered.len());
    Ok(answered)
}

async fn gather<T>(
    count: usize,
    may_lose: usize,
    answers: impl Stream<Item = Result<T>>,
) -> Result<Vec<T>> {
    let (mut answers, mut answered, mut failed) = (pin!(answers), Vec::new(), 0);
    while let Ok(Some(answer)) =
        timeout(if answered.is_empty() { FIRST_SILENCE } else { SILENCE }, answers.next()).await
    {
        match answer {
            Ok(answer) => answered.push(answer),
            Err(error) if failed == may_lose => return Err(error),
            Err(_) => failed += 1,
        }
    }
    ensure!(answered.len() + may_lose >= count, "{} of {count} guests answered", answered.len());
    Ok(answered)
}

/// A sandbox that is checkpointed after each step. In the rig, one that is lost goes on from its
/// last checkpoint.
pub struct History<'a> {
    bench: &'a Bench,
    pub sandbox: Sandbox,
    pub checkpoints: Vec<String>,
    restarts: usize,
}

impl<'a> History<'a> {
    pub fn of(bench: &'a Bench, sandbox: Sandbox) -> Self {
        Self { bench, sandbox, checkpoints: Vec::new(), restarts: 0 }
    }

    pub async fn step(&mut self, script: &str) -> Result<()> {
        loop {
            let ran = timeout(SILENCE, self.sandbox.sh(script)).await.context("the guest hangs");
            let Err(error) = ran.flatten() else { break };
            let may_restart = self.bench.in_rig && self.restarts < MOST_RESTARTS;
            let last = self.checkpoints.last().filter(|_| may_restart).ok_or(error)?;
            self.bench.report_lost_guests(1);
            self.sandbox.delete().await?;
            (self.sandbox, self.restarts) =
                (self.bench.create_from(last).await?, self.restarts + 1);
        }
        self.checkpoints.push(self.sandbox.checkpoint().await?.id);
        Ok(())
    }
}
