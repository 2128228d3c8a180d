//! Forks, by turns with Floor and Plain.

use std::time::Instant;

use anyhow::Result;
use coppice_bench::{row::Row, samples::milliseconds_since};
use coppice_client::{Children, Sandbox};
use futures::{Stream, StreamExt, future::try_join_all};

use crate::{
    losses::all_of,
    options::Settings,
    worker::{Bench, Cost},
    workload::Shell,
};

pub const GROUP: usize = 16;

pub fn rows() -> Vec<Row> {
    let last = || Row::new("fork", format!("fork to {GROUP}, last child"));
    vec![
        Row::new("fork.first", format!("fork to {GROUP}, first child")),
        last().beside("floor", "fork.floor").at_most(1.25),
        last().beside("plain", "fork.plain").at_most(0.2),
    ]
}

pub fn large_rows(settings: &Settings) -> Vec<Row> {
    let last = Row::new("large-fork", format!("fork to {}, last child", settings.crowd));
    vec![last.beside("floor", "large-fork.floor").at_most(1.25)]
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let (references, parent) = (bench.references().await?, bench.create_for_work().await?);
    let round = async || {
        let [first, last] = fork(bench, &parent, GROUP).await?;
        let [floor] = floor(bench, GROUP).await?;
        Ok([first, last, floor])
    };
    bench.sample(["fork.first", "fork", "fork.floor"], Cost::High, round).await?;
    let plain = async || {
        bench.settle().await;
        bench.settings.workload.step(&references.parent_shell).await?;
        Ok([references.plain(GROUP).await?])
    };
    bench.sample(["fork.plain"], Cost::Highest, plain).await
}

/// In two rounds, since a rig seldom survives both.
pub async fn measure_large(bench: &Bench) -> Result<()> {
    let count = bench.settings.crowd as usize;
    let own = async || Ok([fork(bench, &bench.create_for_work().await?, count).await?[1]]);
    bench.sample(["large-fork"], Cost::Highest, own).await?;
    bench.sample(["large-fork.floor"], Cost::Highest, async || floor(bench, count).await).await
}

async fn floor(bench: &Bench, count: usize) -> Result<[f64; 1]> {
    let references = bench.references().await?;
    references.warm_floor()?;
    bench.settle().await;
    Ok([references.floor(count).await?])
}

/// The first child, and the last.
async fn fork(bench: &Bench, parent: &Sandbox, count: usize) -> Result<[f64; 2]> {
    bench.settle().await;
    bench.settings.workload.step(parent).await?;
    let began = Instant::now();
    let children = all_of(count, ready(parent.fork(count as u32).await?, began)).await?;
    try_join_all(children.iter().map(|(_, child)| child.delete())).await?;
    Ok([children[0].0, children[count - 1].0])
}

/// Each child with the time at which it completed a command, in that order.
pub fn ready(children: Children, began: Instant) -> impl Stream<Item = Result<(f64, Sandbox)>> {
    let answers = children.map(move |child| async move {
        let child = child?;
        child.first_command().await.map(|()| (milliseconds_since(began), child))
    });
    answers.buffer_unordered(usize::MAX)
}
