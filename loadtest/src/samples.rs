//! Taking samples, and what they come to.

use std::time::{Duration, Instant};

use anyhow::Result;

const FEWEST: usize = 5;
const MOST: usize = 1000;

pub struct Sampler {
    pub budget: Duration,
}

impl Sampler {
    /// Runs `round` once to warm up, and then until the budget is spent. A round gives one time
    /// for each of `N` rows, which therefore see the same conditions.
    pub async fn take<const N: usize>(
        &self,
        mut round: impl AsyncFnMut() -> Result<[Duration; N]>,
    ) -> Result<[Samples; N]> {
        round().await?;
        let (began, mut rounds) = (Instant::now(), Vec::new());
        while rounds.len() < FEWEST || (rounds.len() < MOST && began.elapsed() < self.budget) {
            rounds.push(round().await?);
        }
        Ok(std::array::from_fn(|row| {
            Samples(rounds.iter().map(|round| round[row].as_secs_f64() * 1e3).collect())
        }))
    }
}

pub async fn timed(work: impl Future<Output = Result<()>>) -> Result<Duration> {
    let began = Instant::now();
    work.await.map(|()| began.elapsed())
}

/// Milliseconds, in the order taken. Never empty.
pub struct Samples(pub Vec<f64>);

impl Samples {
    /// By nearest rank, so it is always a time that was measured.
    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() * percent).div_ceil(100).saturating_sub(1)]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }
}

#[test]
fn percentiles_go_by_nearest_rank() {
    let few = Samples(vec![5.0, 1.0, 4.0, 2.0, 3.0]);
    assert_eq!([few.median(), few.percentile(95)], [3.0, 5.0]);
    let many = Samples((1..=200).rev().map(f64::from).collect());
    assert_eq!([50, 95, 100].map(|percent| many.percentile(percent)), [100.0, 190.0, 200.0]);
}
