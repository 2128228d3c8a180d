//! How large a pool should be: as large as its largest recent burst of use, within bounds.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

const BURST: Duration = Duration::from_secs(30);
/// A trainer's bursts come a training step apart.
const REMEMBERED_FOR: Duration = Duration::from_secs(300);
/// A pool grows to this many times the size that the operator set.
const MOST_GROWTH: usize = 8;

pub struct Demand {
    least: usize,
    uses: VecDeque<Instant>,
    largest_burst: (usize, Instant),
}

impl Demand {
    pub fn new(least: usize) -> Self {
        Self { least, uses: VecDeque::new(), largest_burst: (0, Instant::now()) }
    }

    pub fn note_use(&mut self) {
        self.uses.push_front(Instant::now());
        self.uses.truncate(self.least * MOST_GROWTH);
        if self.burst() >= self.remembered() {
            self.largest_burst = (self.burst(), Instant::now());
        }
    }

    pub fn wanted(&self) -> usize {
        self.burst().max(self.remembered()).max(self.least)
    }

    fn burst(&self) -> usize {
        self.uses.partition_point(|at| at.elapsed() < BURST)
    }

    fn remembered(&self) -> usize {
        let (size, at) = self.largest_burst;
        if at.elapsed() < REMEMBERED_FOR { size } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pool_grows_with_a_burst_and_shrinks_after_it() {
        let (mut pool, mut none) = (Demand::new(2), Demand::new(0));
        for uses in 1..100 {
            pool.note_use();
            none.note_use();
            assert_eq!((pool.wanted(), none.wanted()), (uses.clamp(2, 16), 0));
        }
        for _ in 0..10 {
            assert_eq!(pool.wanted(), 16);
            tokio::time::sleep(BURST).await;
            pool.note_use();
        }
        assert_eq!(pool.wanted(), 2, "a trickle is no burst");
    }
}
