//! How long a checkpoint stops its guest, from the node's own clock.

use std::time::Duration;

use anyhow::{Result, ensure};
use coppice_bench::row::Row;
use coppice_client::Sandbox;
use tokio::time::sleep;

use crate::{
    losses::History,
    worker::{Bench, Cost},
    workload::{Shell, fill},
};

const DIRTY: &str = "/dev/shm/dirty";
const DEPTH: usize = 100;
/// How many checkpoints stand for the 2nd, and for the 100th.
const NEIGHBOURS: usize = 5;
const IDLE: Duration = Duration::from_secs(4);
const REQUESTED: &str = "\"request\"";

pub fn rows() -> Vec<Row> {
    let mut rows = vec![
        Row::new("stall", "stall, 10 MiB dirty").beside("plain", "stall.plain").at_most(0.05),
        Row::new("deep", "stall, 100th checkpoint").beside("the 2nd", "deep.2nd").at_most(1.2),
    ];
    for (key, after) in
        [("written", "1 GiB of direct writes"), ("dirtied", "256 MiB dirtied and 4 s idle")]
    {
        let row = Row::new(key, format!("stall after {after}"));
        rows.push(row.beside("idle", format!("{key}.idle")).at_most(2.0));
        rows.push(Row::new(format!("{key}.all"), format!("sum of all stalls, {after}")));
    }
    rows
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let beside_plain = async || {
        let (references, sandbox) = (bench.references().await?, &captured_sandbox(bench).await?);
        fill(sandbox, DIRTY, 10).await?;
        let own = stall(bench, sandbox).await?;
        sandbox.delete().await?;
        fill(&references.parent_shell, DIRTY, 10).await?;
        Ok([own, references.plain(0).await?])
    };
    bench.sample(["stall", "stall.plain"], Cost::High, beside_plain).await?;

    for _ in 0..bench.rounds_left("deep.2nd", Cost::Highest) {
        deep(bench).await?;
    }
    // Not `fill`, whose interpreter would dirty 10 MiB of memory too.
    let write = "yes | dd of=direct bs=256K count=4096 iflag=fullblock oflag=direct";
    after(bench, "written", async |sandbox| sandbox.sh(write).await).await?;
    let dirty_and_idle = async |sandbox: &Sandbox| {
        fill(sandbox, DIRTY, 256).await?;
        sleep(IDLE).await;
        Ok(())
    };
    after(bench, "dirtied", dirty_and_idle).await
}

/// It has had its first checkpoint.
async fn captured_sandbox(bench: &Bench) -> Result<Sandbox> {
    let sandbox = bench.create_for_work().await?;
    bench.settings.workload.step(&sandbox).await?;
    sandbox.checkpoint().await?;
    bench.settle().await;
    Ok(sandbox)
}

async fn deep(bench: &Bench) -> Result<()> {
    let (mut history, mut stalls) =
        (History::of(bench, captured_sandbox(bench).await?), Vec::new());
    for _ in 2..=DEPTH {
        // So that the disk gains a layer too.
        let step = history.step("echo step | dd of=log oflag=append conv=notrunc,fsync");
        stalls.push(stall_in(bench, step).await?);
    }
    let first = stalls.iter().take(NEIGHBOURS).map(|&stall| ("deep.2nd", stall));
    let last = stalls[stalls.len() - NEIGHBOURS..].iter().map(|&stall| ("deep", stall));
    bench.record(first.chain(last));
    Ok(history.sandbox.delete().await?)
}

async fn after(bench: &Bench, key: &str, work: impl AsyncFn(&Sandbox) -> Result<()>) -> Result<()> {
    let (idle_key, all_key) = (&format!("{key}.idle"), &format!("{key}.all"));
    for _ in 0..bench.rounds_left(key, Cost::Highest) {
        let (sandbox, mut idle) = (captured_sandbox(bench).await?, Vec::new());
        for _ in 0..NEIGHBOURS {
            idle.push((idle_key.as_str(), stall(bench, &sandbox).await?));
        }
        let before = stalled(bench, &[]).await?;
        work(&sandbox).await?;
        let last = stall(bench, &sandbox).await?;
        let all = stalled(bench, &[]).await? - before;
        bench.record([(key, last), (all_key, all)].into_iter().chain(idle));
        sandbox.delete().await?;
    }
    Ok(())
}

/// Makes a checkpoint. No other sandbox is captured meanwhile.
async fn stall(bench: &Bench, sandbox: &Sandbox) -> Result<f64> {
    stall_in(bench, async { Ok(sandbox.checkpoint().await.map(drop)?) }).await
}

async fn stall_in(bench: &Bench, work: impl Future<Output = Result<()>>) -> Result<f64> {
    let before = stalled(bench, &[REQUESTED]).await?;
    work.await?;
    let stall = stalled(bench, &[REQUESTED]).await? - before;
    ensure!(stall > 0.0, "the node reported no stall");
    Ok(stall)
}

async fn stalled(bench: &Bench, labels: &[&str]) -> Result<f64> {
    Ok(bench.server()?.metrics().await?.sum("coppice_guest_stall_seconds_sum", labels) * 1e3)
}
