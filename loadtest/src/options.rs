use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, value_parser};
use serde::{Deserialize, Serialize};

use crate::{rows::Group, workload::Workload};

/// Measures Coppice beside its references, and prints a Markdown table. It needs root.
#[derive(Parser)]
#[command(version)]
pub struct Options {
    /// Measure only these groups of rows
    #[arg(long, value_delimiter = ',', value_name = "GROUPS")]
    pub only: Vec<Group>,
    /// Measure Firecracker and ublk in scripts/rig
    #[arg(long, conflicts_with_all = ["running", "docker"])]
    pub rig: bool,
    /// Measure the server that the `coppice` command finds, as far as its API allows
    #[arg(long)]
    pub running: bool,
    /// Where the results go, with every sample. The table and the plots go beside it
    #[arg(long, default_value = "target/bench.json")]
    pub output: PathBuf,
    #[command(flatten)]
    pub settings: Settings,
    #[command(subcommand)]
    pub part: Option<Part>,
}

#[derive(Args, Clone, Serialize, Deserialize)]
pub struct Settings {
    /// Samples of a row. Slow rows get a third of them, and the slowest a fifth
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..=1000))]
    pub rounds: u16,
    /// Quick rows are sampled for at least this long
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(..=120))]
    pub seconds: u64,
    /// Creates a minute, in the row for pool hits
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u32).range(1..=60_000))]
    pub rate: u32,
    /// Sandboxes in the large fork and in the rows for memory
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..=100))]
    pub crowd: u32,
    /// The size of the large transfers
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u16).range(1..=256))]
    pub large_mib: u16,
    /// What guests do before each capture
    #[arg(long, default_value = "file")]
    pub workload: Workload,
    /// After each group, print the mean time of each phase in the server
    #[arg(long)]
    pub profile: bool,
    /// A Python that has the `e2b` package, to time that SDK beside the native API
    #[arg(long, value_name = "PYTHON")]
    pub e2b_python: Option<PathBuf>,
    /// The Unix socket of a Docker engine to compare with
    #[arg(long, value_name = "SOCKET")]
    pub docker: Option<PathBuf>,
}

/// How the benchmark calls itself.
#[derive(Subcommand)]
pub enum Part {
    #[command(hide = true)]
    Worker { job: String },
    #[command(hide = true)]
    Envd,
}
