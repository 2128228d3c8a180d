//! Forks, by turns with Floor and Plain.

use std::time::Instant;

use anyhow::{Result, ensure};
use coppice_bench::{row::Row, samples::milliseconds_since};
use coppice_client::{Children, Sandbox};
use futures::{StreamExt, TryStreamExt, future::try_join_all};

use crate::{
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
    show_demand(&parent, GROUP).await?;
    let round = async || {
        let [first, last, floor] = beside_floor(bench, &parent, GROUP).await?;
        bench.settle().await;
        bench.settings.workload.step(&references.parent_shell).await?;
        Ok([first, last, floor, references.plain(GROUP).await?])
    };
    bench.sample(["fork.first", "fork", "fork.floor", "fork.plain"], Cost::High, round).await
}

pub async fn measure_large(bench: &Bench) -> Result<()> {
    bench.references().await?;
    let parent = bench.create_for_work().await?;
    show_demand(&parent, bench.settings.crowd as usize).await?;
    let round = async || {
        let [_, last, floor] = beside_floor(bench, &parent, bench.settings.crowd as usize).await?;
        Ok([last, floor])
    };
    bench.sample(["large-fork", "large-fork.floor"], Cost::Highest, round).await
}

/// An untimed fork, after which the node's pools stand as they do in a trainer's later steps.
async fn show_demand(parent: &Sandbox, count: usize) -> Result<()> {
    let children: Vec<_> = parent.fork(count as u32).await?.try_collect().await?;
    Ok(try_join_all(children.iter().map(Sandbox::delete)).await.map(drop)?)
}

/// The first child, the last, and Floor's last.
async fn beside_floor(bench: &Bench, parent: &Sandbox, count: usize) -> Result<[f64; 3]> {
    let references = bench.references().await?;
    references.warm_floor()?;
    bench.settle().await;
    let floor = references.floor(count).await?;

    bench.settings.workload.step(parent).await?;
    let began = Instant::now();
    let children = ready(parent.fork(count as u32).await?, count, began).await?;
    try_join_all(children.iter().map(|(_, child)| child.delete())).await?;
    Ok([children[0].0, children[count - 1].0, floor])
}

/// Each child with the time at which it completed a command, in that order.
pub async fn ready(
    children: Children,
    count: usize,
    began: Instant,
) -> Result<Vec<(f64, Sandbox)>> {
    let answers = children.map(async |child| {
        let child = child?;
        child.first_command().await.map(|()| (milliseconds_since(began), child))
    });
    let answers: Vec<_> = answers.buffer_unordered(count).try_collect().await?;
    ensure!(answers.len() == count, "the fork gave {} children", answers.len());
    Ok(answers)
}
