//! What the demo shows.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use coppice_client::v1::NodeInfo;
use tokio::time::timeout;

use crate::task::TESTS;

const PROGRESS_PERIOD: Duration = Duration::from_secs(10);

/// Does one step, and prints how long it took.
pub async fn step<T, E: Into<anyhow::Error>>(
    title: &str,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    let (began, mut work) = (Instant::now(), pin!(work));
    let outcome = loop {
        match timeout(PROGRESS_PERIOD, &mut work).await {
            Ok(outcome) => break outcome,
            Err(_) => println!("{:>9}  ... {title}", time(began.elapsed())),
        }
    };
    let done = outcome.map_err(Into::into).with_context(|| format!("failed to: {title}"))?;
    println!("{:>9}  {title}", time(began.elapsed()));
    Ok(done)
}

pub fn hypervisor(node: &NodeInfo) {
    println!("\nHypervisor: {} {}", node.hypervisor, node.hypervisor_version);
    println!("Why: {}", node.hypervisor_reason);
    if node.hypervisor == "qemu" {
        println!("These guests are emulated in software, so the times are not hardware times.");
    }
    println!();
}

pub fn reward_heading() {
    println!("\n{:11}{:<20}  {:<10}  {:>7}  patch", "", "child", "reward", "time");
}

pub fn reward(child: &str, passed: usize, took: Duration, fix: &str) {
    let bar = "█".repeat(passed) + &"·".repeat(TESTS - passed);
    let reward = passed as f64 / TESTS as f64;
    println!("{:11}{child}  {bar} {reward:.2}  {:>7}  return {fix}", "", time(took));
}

pub fn time(took: Duration) -> String {
    match took.as_millis() {
        millis @ ..1000 => format!("{millis} ms"),
        _ => format!("{:.1} s", took.as_secs_f64()),
    }
}
