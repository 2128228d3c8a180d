//! Prints each row as it is measured, and keeps it for the JSON file.

use std::{fs, thread};

use coppice_client::{time, v1};
use serde_json::{Value, json};

use crate::samples::Samples;

const FORMAT_VERSION: u32 = 1;
const MIB: f64 = (1 << 20) as f64;

pub struct Report {
    server: v1::Description,
    rows: Vec<Value>,
}

impl Report {
    pub fn begin(server: v1::Description) -> Self {
        for node in &server.nodes {
            let v1::NodeInfo { hypervisor, hypervisor_version, disk_front_end, .. } = node;
            println!("Hypervisor: {hypervisor} {hypervisor_version}, {disk_front_end} disks");
            if hypervisor == "qemu" {
                println!(
                    "These guests are emulated in software, so the times are not hardware times."
                );
            }
        }
        println!(
            "\n{:<34}{:>8}{:>10}{:>10}{:>10}{:>8}{:>10}",
            "Times in ms", "samples", "median", "p95", "max", "MiB/s", "÷ native"
        );
        Self { server, rows: Vec::new() }
    }

    pub fn add(&mut self, name: &str, samples: &Samples) {
        self.compare(name, 0, samples, None);
    }

    /// A row that moves `bytes`, and under it the same through the E2B SDK.
    pub fn compare(&mut self, name: &str, bytes: usize, native: &Samples, e2b: Option<&Samples>) {
        self.row(name, "native", bytes, native, None);
        if let Some(e2b) = e2b {
            self.row(name, "e2b", bytes, e2b, Some(e2b.median() / native.median()));
        }
    }

    fn row(&mut self, name: &str, api: &str, bytes: usize, samples: &Samples, ratio: Option<f64>) {
        let [median, p95, max] = [50, 95, 100].map(|percent| samples.percentile(percent));
        let rate = (bytes as f64 >= MIB).then(|| bytes as f64 / MIB / (median / 1e3));
        let line = format!(
            "{:<34}{:>8}{median:>10.1}{p95:>10.1}{max:>10.1}{:>8}{:>10}",
            if ratio.is_some() { "  through the E2B SDK" } else { name },
            samples.0.len(),
            rate.map(|rate| format!("{rate:.0}")).unwrap_or_default(),
            ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default(),
        );
        println!("{}", line.trim_end());
        self.rows.push(json!({
            "name": name, "api": api, "bytes": bytes,
            "median_ms": median, "p95_ms": p95, "max_ms": max,
            "mib_per_second": rate, "ratio_to_native": ratio, "samples_ms": samples.0,
        }));
    }

    pub fn json(&self) -> Value {
        let nodes = self.server.nodes.iter().map(|node| {
            json!({
                "hypervisor": node.hypervisor,
                "hypervisor_version": node.hypervisor_version,
                "disk_front_end": node.disk_front_end,
            })
        });
        json!({
            "format_version": FORMAT_VERSION,
            "finished_at": time::now().to_string(),
            "server_version": self.server.version,
            "nodes": nodes.collect::<Vec<_>>(),
            "client_cpu": cpu_model(),
            "client_cores": thread::available_parallelism().ok(),
            "rows": self.rows,
        })
    }
}

fn cpu_model() -> Option<String> {
    let info = fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = info.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().into())
}
