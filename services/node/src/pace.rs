//! Starts take turns, so that a large fork's first children are ready early, and work done ahead
//! of time waits for a lull.

use std::{num::NonZero, pin::pin, thread, time::Duration};

use tokio::{
    sync::{Semaphore, SemaphorePermit, watch},
    time::{Instant, sleep},
};

/// A start waits for I/O about half of the time.
const STARTS_PER_CPU: usize = 2;
const LONGEST_FIRST_COMMAND: Duration = Duration::from_millis(500);
const LONGEST_IN_A_GUESTS_HANDS: Duration = Duration::from_secs(5);

pub struct Pace {
    cpus: usize,
    turns: Semaphore,
    /// Apart from `turns`, so that no start keeps a node from making room.
    stores: Semaphore,
    /// Starts under way, or just over.
    busy: watch::Sender<usize>,
}

pub struct Turn<'a> {
    busy: &'a watch::Sender<usize>,
    began: Instant,
    _permit: Option<SemaphorePermit<'a>>,
}

impl Pace {
    pub fn new() -> Self {
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        let [turns, stores] = [cpus * STARTS_PER_CPU; 2].map(Semaphore::new);
        Self { cpus, turns, stores, busy: watch::Sender::new(0) }
    }

    #[tracing::instrument(target = "phase", name = "turn", skip_all)]
    pub async fn turn(&self) -> Turn<'_> {
        self.begin(self.turns.acquire().await.ok())
    }

    /// A warm guest's start is too light to wait, but its replacement waits for it.
    pub fn turn_at_once(&self) -> Turn<'_> {
        self.begin(None)
    }

    fn begin<'a>(&'a self, permit: Option<SemaphorePermit<'a>>) -> Turn<'a> {
        self.busy.send_modify(|busy| *busy += 1);
        Turn { busy: &self.busy, began: Instant::now(), _permit: permit }
    }

    pub async fn turn_to_store(&self) -> Option<SemaphorePermit<'_>> {
        self.stores.acquire().await.ok()
    }

    /// How many tasks refill each kind of pool.
    pub fn fillers(&self) -> usize {
        self.cpus.div_ceil(4)
    }

    pub async fn lull(&self) {
        let _ = self.busy.subscribe().wait_for(|busy| *busy < self.cpus.div_ceil(2)).await;
    }
}

/// Waits for a guest, which may never answer, and lets the turn pass to the next if that takes long.
pub async fn briefly<T>(turn: Turn<'_>, answer: impl Future<Output = T>) -> T {
    let mut answer = pin!(answer);
    let early = tokio::time::timeout(LONGEST_IN_A_GUESTS_HANDS, &mut answer).await;
    drop(turn);
    match early {
        Ok(answer) => answer,
        Err(_) => answer.await,
    }
}

impl Drop for Turn<'_> {
    /// The sandbox's first command comes next, and takes about as long again.
    fn drop(&mut self) {
        let (busy, rest) = (self.busy.clone(), self.began.elapsed().min(LONGEST_FIRST_COMMAND));
        tokio::spawn(async move {
            sleep(rest).await;
            busy.send_modify(|busy| *busy -= 1);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_guest_that_never_answers_keeps_no_other_from_starting() {
        let pace = Pace { turns: Semaphore::new(1), ..Pace::new() };
        let silent = briefly(pace.turn().await, std::future::pending::<()>());
        tokio::select! {
            () = silent => unreachable!(),
            next = tokio::time::timeout(2 * LONGEST_IN_A_GUESTS_HANDS, pace.turn()) => {
                assert!(next.is_ok());
            }
        }
    }
}
