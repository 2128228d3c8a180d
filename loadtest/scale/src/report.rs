//! Prints each round as it is measured, and keeps it for the JSON file.

use serde_json::{Value, json};

use crate::ghz::Figures;

const FORMAT_VERSION: u32 = 1;

pub struct Report {
    nodes: u32,
    concurrency: u32,
    rounds: Vec<Value>,
    first_rate: Option<f64>,
}

impl Report {
    pub fn begin(nodes: u32, concurrency: u32) -> Self {
        println!("{nodes} simulated nodes, {concurrency} calls in flight\n");
        println!(
            "{:<26}{:>10}{:>10}{:>8}{:>8}{:>9}  CPU µs a create",
            "", "creates/s", "median ms", "p99 ms", "÷ bare", "÷ first"
        );
        Self { nodes, concurrency, rounds: Vec::new(), first_rate: None }
    }

    pub fn add(&mut self, alive: u32, bare: Figures, real: Figures) {
        let to_bare = real.per_second / bare.per_second;
        let to_first = real.per_second / *self.first_rate.get_or_insert(real.per_second);
        print_row("bare chain", &bare, "");
        print_row(
            &format!("Coppice, {alive} alive"),
            &real,
            &format!("{to_bare:>8.2}{to_first:>9.2}"),
        );
        self.rounds.push(json!({
            "alive_at_start": alive, "bare": bare, "coppice": real,
            "ratio_to_bare": to_bare, "ratio_to_first_round": to_first,
        }));
    }

    pub fn json(&self) -> String {
        let report = json!({
            "format_version": FORMAT_VERSION,
            "finished_at": coppice_proto::time::now().to_string(),
            "cores": std::thread::available_parallelism().ok(),
            "nodes": self.nodes,
            "concurrency": self.concurrency,
            "rounds": self.rounds,
        });
        format!("{report:#}\n")
    }
}

fn print_row(name: &str, figures: &Figures, ratios: &str) {
    let Figures { per_second, median_ms, p99_ms, cpu_micros_per_call, .. } = figures;
    let busy = cpu_micros_per_call.iter().filter(|(_, micros)| **micros > 0);
    let cpu: Vec<_> = busy.map(|(process, micros)| format!("{process} {micros}")).collect();
    println!(
        "{name:<26}{per_second:>10.0}{median_ms:>10.1}{p99_ms:>8.1}{ratios:>17}  {}",
        cpu.join(", ")
    );
}
