//! How large a pool should be: as large as its recent use, within bounds.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

const REMEMBERED_FOR: Duration = Duration::from_secs(30);
/// A pool grows to this many times the size that the operator set.
const MOST_GROWTH: usize = 8;

pub struct Demand {
    least: usize,
    uses: VecDeque<Instant>,
}

impl Demand {
    pub fn new(least: usize) -> Self {
        Self { least, uses: VecDeque::new() }
    }

    pub fn note_use(&mut self) {
        self.uses.push_front(Instant::now());
        self.uses.truncate(self.least * MOST_GROWTH);
    }

    pub fn wanted(&self) -> usize {
        self.uses.partition_point(|at| at.elapsed() < REMEMBERED_FOR).max(self.least)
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
        tokio::time::sleep(REMEMBERED_FOR).await;
        assert_eq!(pool.wanted(), 2);
    }
}
