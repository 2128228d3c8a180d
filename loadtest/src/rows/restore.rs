//! The three ways to restore one guest, each by turns with Floor.

use std::time::Instant;

use anyhow::Result;
use coppice_bench::{
    row::Row,
    samples::{milliseconds_since, timed},
};

use crate::{
    worker::{Bench, Cost},
    workload::Shell,
};

pub fn rows() -> Vec<Row> {
    let near_floor =
        |key, name| Row::new(key, name).beside("floor", format!("{key}.floor")).at_most(1.25);
    vec![
        near_floor("miss", "create, pool miss"),
        Row::new("pause", "pause"),
        near_floor("resume", "resume"),
        near_floor("rollback", "rollback"),
    ]
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let references = bench.references().await?;
    references.warm_floor()?;
    let floor = async || {
        bench.settle().await;
        references.floor(1).await
    };
    let sandbox = &bench.create_for_work().await?;
    // The rest comes first, so that no background capture stores the step ahead of the call.
    let step = async || {
        bench.settle().await;
        bench.settings.workload.step(sandbox).await
    };
    step().await?;
    sandbox.first_command().await?;
    let checkpoint = &sandbox.checkpoint().await?.id;

    // A snapshot with memory has no warm guests, so every create from it misses.
    let miss = async || {
        bench.settle().await;
        let began = Instant::now();
        let created = bench.create_from(checkpoint).await?;
        created.first_command().await?;
        let took = milliseconds_since(began);
        created.delete().await?;
        Ok([took, floor().await?])
    };
    bench.sample(["miss", "miss.floor"], Cost::Moderate, miss).await?;

    let resume = async || {
        step().await?;
        let pause = timed(sandbox.pause()).await?;
        bench.settle().await;
        let resume = timed(async {
            sandbox.resume().await?;
            sandbox.first_command().await
        });
        Ok([pause, resume.await?, floor().await?])
    };
    bench.sample(["pause", "resume", "resume.floor"], Cost::Moderate, resume).await?;

    let rollback = async || {
        step().await?;
        let rollback = timed(async {
            sandbox.rollback(checkpoint).await?;
            sandbox.first_command().await
        });
        Ok([rollback.await?, floor().await?])
    };
    bench.sample(["rollback", "rollback.floor"], Cost::Moderate, rollback).await
}
