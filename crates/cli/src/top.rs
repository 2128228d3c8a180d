//! `top`.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::Result;
use clap::Args;
use coppice_client::{Client, v1};
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::{
    arguments::Labelled,
    output::{Format, to_json},
    terminal, text,
};

const CALLS_AT_ONCE: usize = 64;
/// A guest that does not answer must not hold up the rest.
const ANSWER_DEADLINE: Duration = Duration::from_secs(10);
const HEADING: [&str; 6] = ["ID", "CPU", "MEMORY", "DISK", "NODE", "LABELS"];

type Usage = (v1::Sandbox, Option<v1::Metric>);

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    labels: Labelled,
    /// Look at no more than this many, newest first, up to 1,000
    #[arg(short = 'n', long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=1000))]
    limit: u32,
    /// The time between two looks
    #[arg(long, default_value = "2s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    interval: Duration,
    /// Print once and exit, as it does without a terminal
    #[arg(long)]
    once: bool,
}

impl Top {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let filter = v1::ListSandboxesRequest {
            labels: self.labels.into(),
            state: v1::SandboxState::Running.into(),
            page_size: self.limit,
            ..<_>::default()
        };
        loop {
            let usage = measure(client, filter.clone()).await?;
            if format.json {
                let entry = |(sandbox, metric): &Usage| json!({ "sandbox": to_json(sandbox), "metric": metric.as_ref().map(to_json) });
                return format.value(usage.iter().map(entry).collect());
            }
            if self.once || !io::stdout().is_terminal() {
                return format.rows(false, HEADING, usage.iter().map(row));
            }
            draw(&client.describe().await?, &usage)?;
            sleep(self.interval).await;
        }
    }
}

/// Busiest first.
async fn measure(client: &Client, filter: v1::ListSandboxesRequest) -> Result<Vec<Usage>> {
    let listed =
        client.raw().sandboxes().list(filter).await.map_err(coppice_client::Error::from)?;
    let samples = stream::iter(listed.into_inner().sandboxes).map(|sandbox| async {
        // Asking is a call like any other, and would keep it from sleeping.
        if sandbox.lifecycle.is_some_and(|lifecycle| lifecycle.idle_pause.is_some()) {
            return (sandbox, None);
        }
        let samples = timeout(ANSWER_DEADLINE, client.sandbox(&sandbox.id).metrics()).await;
        (sandbox, samples.ok().and_then(|samples| samples.ok()?.pop()))
    });
    let mut usage: Vec<Usage> = samples.buffered(CALLS_AT_ONCE).collect().await;
    let busy = |(_, metric): &Usage| metric.map_or(-1.0, |metric| metric.cpu_used_percent);
    usage.sort_by(|a, b| busy(b).total_cmp(&busy(a)));
    Ok(usage)
}

fn row((sandbox, metric): &Usage) -> [String; 6] {
    let share = |used, total| format!("{} / {}", text::bytes(used), text::bytes(total));
    let figures = metric.map(|it| {
        [
            format!("{:.0}%", it.cpu_used_percent.clamp(0.0, 100.0)),
            share(it.memory_used_bytes, it.memory_total_bytes),
            share(it.disk_used_bytes, it.disk_total_bytes),
        ]
    });
    let [cpu, memory, disk] = figures.unwrap_or_default().map(text::or_dash);
    [sandbox.id.clone(), cpu, memory, disk, sandbox.node_id.clone(), text::labels(&sandbox.labels)]
}

fn draw(server: &v1::Description, usage: &[Usage]) -> io::Result<()> {
    let v1::TerminalSize { columns, rows } = terminal::size();
    let running: u32 = server.nodes.iter().map(|node| node.running_sandboxes).sum();
    let room: u32 = server.nodes.iter().map(|node| node.room).sum();
    let (nodes, queued) = (server.nodes.len(), server.queued);
    let summary =
        format!("nodes: {nodes}  running: {running}  room: {room}  yours queued: {queued}");
    let lines =
        [summary, String::new()].into_iter().chain(text::columns(HEADING, usage.iter().map(row)));
    let mut screen = String::from("\x1b[H");
    for line in lines.take(rows as usize - 1) {
        screen.extend(line.chars().take(columns as usize - 1));
        screen += "\x1b[K\n";
    }
    write!(io::stdout(), "{screen}\x1b[J")?;
    io::stdout().flush()
}
