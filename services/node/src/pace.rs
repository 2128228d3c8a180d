//! Starts take turns, so that a large fork's first children are ready early, and work done ahead
//! of time waits for a lull.

use std::{num::NonZero, thread};

use tokio::sync::watch;
use tokio::sync::{Semaphore, SemaphorePermit};

/// A start waits for I/O about half of the time.
const STARTS_PER_CPU: usize = 2;

pub struct Pace {
    cpus: usize,
    turns: Semaphore,
    /// Starts under way.
    busy: watch::Sender<usize>,
}

pub struct Turn<'a> {
    busy: &'a watch::Sender<usize>,
    _permit: Option<SemaphorePermit<'a>>,
}

impl Pace {
    pub fn new() -> Self {
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        Self { cpus, turns: Semaphore::new(cpus * STARTS_PER_CPU), busy: watch::Sender::new(0) }
    }

    #[tracing::instrument(target = "phase", name = "turn", skip_all)]
    pub async fn turn(&self) -> Turn<'_> {
        let permit = self.turns.acquire().await.ok();
        self.busy.send_modify(|busy| *busy += 1);
        Turn { busy: &self.busy, _permit: permit }
    }

    /// How many tasks refill each kind of pool.
    pub fn fillers(&self) -> usize {
        self.cpus.div_ceil(4)
    }

    pub async fn lull(&self) {
        let _ = self.busy.subscribe().wait_for(|busy| *busy < self.cpus.div_ceil(2)).await;
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.busy.send_modify(|busy| *busy -= 1);
    }
}
