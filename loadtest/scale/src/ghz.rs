//! One run of the `create` scenario.

use std::{collections::BTreeMap, fs, net::SocketAddr, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use coppice_test_servers::root;
use serde::{Deserialize, Serialize};

use crate::cluster::{Cluster, DOOR_NAME, run};

/// The unit of `/proc/PID/stat` on x86_64.
const TICK_MICROS: u64 = 10_000;

#[derive(Serialize)]
pub struct Figures {
    pub calls: u32,
    pub per_second: f64,
    pub median_ms: f64,
    pub p99_ms: f64,
    /// By process, background work included.
    pub cpu_micros_per_call: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Output {
    count: u32,
    rps: f64,
    error_distribution: Option<BTreeMap<String, u32>>,
    latency_distribution: Option<Vec<Percentile>>,
}

#[derive(Deserialize)]
struct Percentile {
    percentage: u8,
    /// In nanoseconds.
    latency: f64,
}

pub fn creates(
    cluster: &Cluster,
    door: &SocketAddr,
    concurrency: u32,
    duration: Duration,
) -> Result<Figures> {
    let file = |name| cluster.certificates().join(name);
    let mut command = Command::new(root().join("loadtest/ghz/run"));
    command
        .env("COPPICE_URL", format!("https://{door}"))
        .env("COPPICE_API_KEY", &cluster.api_key)
        .env("COPPICE_CA_FILE", file("ca.pem"))
        .args(["create", "--format=json", "--cname", DOOR_NAME])
        .arg(format!("--concurrency={concurrency}"))
        .arg(format!("--duration={}ms", duration.as_millis().max(1)));
    command.arg("--cert").arg(file("gateway.pem")).arg("--key").arg(file("gateway.key"));

    let before = cpu_micros(cluster)?;
    let output: Output = serde_json::from_str(&run(&mut command)?).context("ghz's report")?;
    let errors = output.error_distribution.unwrap_or_default();
    ensure!(output.count > 0 && errors.is_empty(), "creates at {door} failed: {errors:?}");

    let mut cpu_micros_per_call = cpu_micros(cluster)?;
    for (name, micros) in &mut cpu_micros_per_call {
        *micros = (*micros - before[name]) / u64::from(output.count);
    }
    let millis = |percentage| {
        let mut all = output.latency_distribution.iter().flatten();
        all.find(|it| it.percentage == percentage).map_or(f64::NAN, |it| it.latency / 1e6)
    };
    let (median_ms, p99_ms) = (millis(50), millis(99));
    Ok(Figures {
        calls: output.count,
        per_second: output.rps,
        median_ms,
        p99_ms,
        cpu_micros_per_call,
    })
}

fn cpu_micros(cluster: &Cluster) -> Result<BTreeMap<String, u64>> {
    let used = |(name, pid): (&str, u32)| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
        let user_and_system =
            stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
        let ticks: u64 = user_and_system.map(str::parse::<u64>).sum::<Result<_, _>>()?;
        Ok((name.to_owned(), ticks * TICK_MICROS))
    };
    cluster.pids().map(used).collect()
}
