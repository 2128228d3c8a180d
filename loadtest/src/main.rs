//! Times what a trainer waits for. `docs/benchmarks.md` gives the method.

mod builds;
mod data_path;
mod e2b;
mod lifecycle;

use std::{collections::BTreeMap, fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use clap::{Parser, ValueEnum};
use coppice_bench::{report, samples};
use coppice_client::{Client, Sandbox, time, v1};

use crate::{report::Report, samples::Sampler};

/// Times a Coppice server, found as the `coppice` command finds it.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// How long to sample each row. Every row gets at least five samples
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(..=120))]
    seconds: u64,
    /// Measure one half of the rows
    #[arg(long)]
    only: Option<Half>,
    /// The size of the large transfers
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=1024))]
    large_mib: u16,
    /// A Python that has the `e2b` package, to time that SDK beside the native API
    #[arg(long, value_name = "PYTHON")]
    e2b_python: Option<PathBuf>,
    /// Where the results go, with every sample
    #[arg(long, default_value = "target/bench.json")]
    output: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Half {
    /// Create, snapshot, pause, resume and fork
    Lifecycle,
    /// Exec, files and ports
    Data,
}

/// What every measurement needs.
struct Bench {
    client: Client,
    /// On every sandbox of this run, so that none is left behind.
    labels: BTreeMap<String, String>,
    sampler: Sampler,
}

impl Bench {
    async fn create(&self) -> Result<Sandbox> {
        let options = v1::SandboxOptions { labels: self.labels.clone(), ..<_>::default() };
        let request = v1::CreateRequest { options: Some(options), ..<_>::default() };
        Ok(self.client.create_with(request).await?)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let bench = Bench {
        client: Client::from_env().await?,
        labels: [("bench".into(), format!("{}-{}", std::process::id(), time::now()))].into(),
        sampler: Sampler { budget: Duration::from_secs(options.seconds) },
    };
    let unwritable = || format!("cannot write {}", options.output.display());
    fs::create_dir_all(options.output.with_file_name("")).with_context(unwritable)?;

    let mut report = Report::begin(bench.client.describe().await?);
    let measure = async {
        if options.only != Some(Half::Data) {
            lifecycle::measure(&bench, &mut report).await?;
        }
        if options.only == Some(Half::Lifecycle) {
            return Ok(());
        }
        builds::measure(&bench, &mut report).await?;
        let large = usize::from(options.large_mib) << 20;
        data_path::measure(&bench, large, options.e2b_python.as_deref(), &mut report).await
    };
    let outcome = tokio::select! {
        outcome = measure => outcome,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    let cleaned = bench.client.delete_labelled(bench.labels.clone()).await;
    outcome?;
    cleaned?;

    fs::write(&options.output, format!("{:#}\n", report.json())).with_context(unwritable)?;
    if options.e2b_python.is_none() && options.only != Some(Half::Lifecycle) {
        println!("\nGive --e2b-python to time the E2B SDK too.");
    }
    println!("\nEvery sample is in {}.", options.output.display());
    Ok(())
}
