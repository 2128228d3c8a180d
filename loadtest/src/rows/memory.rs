//! What sandboxes cost their host, on a server without pools.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use coppice_bench::row::{Row, Unit};
use futures::{StreamExt, stream};
use tokio::time::sleep;

use super::fork;
use crate::{
    host::Hypervisor,
    losses::{History, most_of},
    options::Settings,
    worker::{Bench, CannotRun, Cost},
    workload::{Shell, fill},
};

const HELD_MIB: usize = 256;
const BACK_WITHIN: Duration = Duration::from_secs(30);
const BACK_PERCENT: f64 = 90.0;
const AT_ONCE: usize = 8;
/// Long enough for a restored guest to have reported its free pages.
const IDLE: Duration = Duration::from_secs(10);

pub fn density_rows(settings: &Settings) -> Vec<Row> {
    let kinds = [
        ("children", "children of one snapshot", 9.0),
        ("strangers", "from different checkpoints", 19.0),
    ];
    let rows = kinds.into_iter().flat_map(|(key, kind, limit)| {
        let name = format!("memory per idle sandbox, {} {kind}", settings.crowd);
        [Row::new(key, name).at_most(limit), Row::new(format!("{key}.kernel"), "of which kernel")]
    });
    rows.map(|row| row.unit(Unit::Mebibytes)).collect()
}

pub fn give_back_rows() -> Vec<Row> {
    let row = |key, kind| Row::new(key, format!("{kind} memory back at the host in 30 s"));
    let rows = [row("freed", "freed"), row("cached", "cached")];
    rows.map(|row| row.unit(Unit::Percent).at_least(BACK_PERCENT)).into()
}

pub async fn measure_density(bench: &Bench) -> Result<()> {
    bench.server()?;
    let (count, workload) = (bench.settings.crowd as usize, bench.settings.workload);
    let children = async || {
        clear(bench).await?;
        let parent = bench.create_for_work().await?;
        workload.step(&parent).await?;
        let forking = async {
            let children = fork::ready(parent.fork(count as u32).await?, Instant::now());
            most_of(bench, count, children).await
        };
        cost_of_each(bench, forking).await
    };
    bench.sample(["children", "children.kernel"], Cost::Highest, children).await?;

    let strangers = async || {
        clear(bench).await?;
        let mut history = History::of(bench, bench.create_for_work().await?);
        workload.step(&history.sandbox).await?;
        for _ in 0..count {
            history.step("echo step >> log").await?;
        }
        let starts = stream::iter(&history.checkpoints)
            .map(async |checkpoint| bench.create_from(checkpoint).await?.first_command().await);
        cost_of_each(bench, most_of(bench, count, starts.buffer_unordered(AT_ONCE))).await
    };
    bench.sample(["strangers", "strangers.kernel"], Cost::Highest, strangers).await
}

/// In all, and in the kernel. What a lost guest holds counts against the others.
async fn cost_of_each<T>(
    bench: &Bench,
    starting: impl Future<Output = Result<Vec<T>>>,
) -> Result<[f64; 2]> {
    bench.settle().await;
    let before = bench.server()?.memory()?;
    let count = starting.await?.len() as f64;
    sleep(IDLE).await;
    let after = bench.server()?.memory()?;
    ensure!(
        after.kernel > before.kernel && after.total - after.kernel > before.total - before.kernel,
        CannotRun("something else on this machine freed memory meanwhile")
    );
    Ok([(after.total - before.total) / count, (after.kernel - before.kernel) / count])
}

/// Of the round before.
async fn clear(bench: &Bench) -> Result<()> {
    bench.clear().await?;
    // The kernel frees network namespaces a little later.
    sleep(Duration::from_secs(2)).await;
    Ok(())
}

pub async fn measure_give_back(bench: &Bench) -> Result<()> {
    let server = bench.server()?;
    let hold = async |path: &str, let_go: &str| {
        let sandbox = bench.create().await?;
        let hypervisor = server.hypervisor_of(&sandbox).await?;
        let before = hypervisor.private_memory()?;
        fill(&sandbox, path, HELD_MIB).await?;
        let peak = hypervisor.private_memory()?;
        ensure!(peak - before > HELD_MIB as f64 / 2.0, "the hypervisor did not grow");
        sandbox.sh(let_go).await?;
        anyhow::Ok((hypervisor, peak, Instant::now()))
    };
    let share_back = async |(hypervisor, peak, since): (Hypervisor, f64, Instant)| {
        loop {
            let percent =
                (100.0 * (peak - hypervisor.private_memory()?) / HELD_MIB as f64).clamp(0., 100.);
            if percent >= BACK_PERCENT || since.elapsed() >= BACK_WITHIN {
                return anyhow::Ok(percent);
            }
            sleep(Duration::from_millis(250)).await;
        }
    };
    let round = async || {
        let freed = hold("/dev/shm/held", "rm /dev/shm/held").await?;
        let cached = async { share_back(hold("held", "sync").await?).await };
        let shares = tokio::try_join!(share_back(freed), cached)?;
        bench.clear().await?;
        Ok(shares.into())
    };
    bench.sample(["freed", "cached"], Cost::Highest, round).await
}
