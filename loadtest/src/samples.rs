//! Taking samples, and what they come to.

use std::time::Instant;

use anyhow::Result;

pub const MIB: usize = 1 << 20;

pub fn milliseconds_since(began: Instant) -> f64 {
    began.elapsed().as_secs_f64() * 1e3
}

/// In milliseconds.
pub async fn timed<T, E: Into<anyhow::Error>>(
    work: impl Future<Output = Result<T, E>>,
) -> Result<f64> {
    let began = Instant::now();
    let _outcome = work.await.map_err(Into::into)?;
    Ok(milliseconds_since(began))
}

/// By nearest rank, so it is always a value that was measured.
pub fn percentile(samples: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied()
}

#[test]
fn percentiles_go_by_nearest_rank() {
    let few = [5.0, 1.0, 4.0, 2.0, 3.0];
    assert_eq!([5, 50, 95].map(|percent| percentile(&few, percent).unwrap()), [1.0, 3.0, 5.0]);
    let many = Vec::from_iter((1..=200).rev().map(f64::from));
    assert_eq!([50, 95].map(|percent| percentile(&many, percent).unwrap()), [100.0, 190.0]);
    assert_eq!(percentile(&[], 50), None);
}
