//! Create, snapshot, pause, resume and fork. Each is timed until a command has completed, so work
//! that a call leaves for the guest's first page faults is counted too.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use coppice_client::{Command, Sandbox, v1};
use futures::{StreamExt, TryStreamExt, future::try_join_all};

use crate::{Bench, report::Report, samples::timed};

const GROUP: usize = 16;
/// Stands for an agent's step, so that each capture has something new to store.
const STEP: &str = "head -c 4M /dev/urandom > step";
/// Lets the last round's background work finish, such as refilling pools.
const REST: Duration = Duration::from_millis(500);

pub async fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    let sampler = &bench.sampler;
    let [created] = sampler.take(async || create(bench).await).await?;
    report.add("create", &created);

    let sandbox = &bench.create().await?;
    for (name, node_local) in [("snapshot, durable", false), ("snapshot, node-local", true)] {
        let [samples] = sampler.take(async || snapshot(sandbox, node_local).await).await?;
        report.add(name, &samples);
    }
    let [pause, resume] = sampler.take(async || pause_and_resume(sandbox).await).await?;
    report.add("pause", &pause);
    report.add("resume", &resume);
    let [first, last] = sampler.take(async || fork(sandbox).await).await?;
    report.add(&format!("fork to {GROUP}, first child"), &first);
    report.add(&format!("fork to {GROUP}, last child"), &last);
    Ok(sandbox.delete().await?)
}

pub async fn run(sandbox: &Sandbox, command: impl Into<Command>) -> Result<()> {
    let output = sandbox.exec(command).await?;
    ensure!(output.success(), "a command failed, {:?}: {}", output.exit, output.stderr_text());
    Ok(())
}

pub async fn first_command(sandbox: &Sandbox) -> Result<()> {
    run(sandbox, Command::argv(["true"])).await
}

async fn step(sandbox: &Sandbox) -> Result<()> {
    // The rest comes first, so that no background capture can store the step ahead of the call.
    tokio::time::sleep(REST).await;
    run(sandbox, STEP).await
}

async fn create(bench: &Bench) -> Result<[Duration; 1]> {
    tokio::time::sleep(REST).await;
    let began = Instant::now();
    let sandbox = bench.create().await?;
    first_command(&sandbox).await?;
    let took = began.elapsed();
    sandbox.delete().await?;
    Ok([took])
}

async fn snapshot(sandbox: &Sandbox, node_local: bool) -> Result<[Duration; 1]> {
    step(sandbox).await?;
    let began = Instant::now();
    let request = v1::CreateSnapshotRequest { node_local, ..<_>::default() };
    let snapshot = sandbox.snapshot_with(request).await?;
    let took = first_command(sandbox).await.map(|()| began.elapsed());
    sandbox.client().delete_snapshot(&snapshot.id).await?;
    Ok([took?])
}

async fn pause_and_resume(sandbox: &Sandbox) -> Result<[Duration; 2]> {
    step(sandbox).await?;
    let pause = timed(async { Ok(sandbox.pause().await.map(drop)?) }).await?;
    let resume = timed(async {
        sandbox.resume().await?;
        first_command(sandbox).await
    });
    Ok([pause, resume.await?])
}

async fn fork(parent: &Sandbox) -> Result<[Duration; 2]> {
    step(parent).await?;
    let began = Instant::now();
    let answers = parent.fork(GROUP as u32).await?.map(async |child| {
        let child = child?;
        first_command(&child).await.map(|()| (began.elapsed(), child))
    });
    let answers: Vec<_> = answers.buffer_unordered(GROUP).try_collect().await?;
    ensure!(answers.len() == GROUP, "the fork gave {} children", answers.len());
    try_join_all(answers.iter().map(|(_, child)| child.delete())).await?;
    Ok([answers[0].0, answers[GROUP - 1].0])
}
