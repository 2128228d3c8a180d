//! Creates at a steady rate, each right after a command in a warm sandbox.

use std::time::Duration;

use anyhow::Result;
use coppice_bench::{
    row::{Row, rounded},
    samples::{milliseconds_since, timed},
};
use tokio::time::{Instant, interval};

use crate::{
    worker::{Bench, Cost},
    workload::Shell,
};

/// By default enough to empty the pool several times over, were it not refilled.
const CREATES_PER_ROUND: usize = 3;

pub fn rows() -> Vec<Row> {
    let whole = Row::new("create", "create, pool hit").beside("warm command", "create.warm");
    vec![whole.at_most(2.0), Row::new("create.call", "of which the call")]
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let count = CREATES_PER_ROUND * bench.rounds_left("create", Cost::Moderate);
    let warm = bench.create().await?;
    warm.first_command().await?;
    // A template gets a pool on its second use.
    bench.create().await?.delete().await?;
    bench.settle().await;
    let hits = async || match bench.server() {
        Ok(server) => server.metrics().await.map(|it| Some(it.pool_hits("guests"))),
        Err(_) => Ok(None),
    };

    let (hits_before, began) = (hits().await?, Instant::now());
    let mut ticks = interval(Duration::from_secs(60) / bench.settings.rate);
    for _ in 0..count {
        ticks.tick().await;
        let reference = timed(warm.first_command()).await?;
        let began = std::time::Instant::now();
        let sandbox = bench.create().await?;
        let call = milliseconds_since(began);
        sandbox.first_command().await?;
        let whole = milliseconds_since(began);
        bench.record([("create", whole), ("create.call", call), ("create.warm", reference)]);
        sandbox.delete().await?;
    }
    ticks.tick().await;
    if count > 0 {
        let rate = rounded(count as f64 / began.elapsed().as_secs_f64());
        let hits = hits().await?.zip(hits_before).map(|(after, before)| after - before);
        let hits = hits.map_or("unknown".into(), |hits| format!("{hits} of {count}"));
        bench.note("create", format!("{rate} a second; hits: {hits}"));
    }
    Ok(())
}
