//! `ls`, `inspect`, `pause`, `resume` and `rm`.

use anyhow::Result;
use clap::Args;
use coppice_client::{
    Client, time,
    v1::{self, SandboxState},
};
use serde_json::json;

use crate::{
    arguments::{Labelled, Pair, Queueing, pair, span},
    output::{Format, to_json},
    start::explaining_the_wait,
    text,
};

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    labels: Labelled,
    /// Only running ones
    #[arg(long, conflicts_with = "paused")]
    running: bool,
    /// Only paused and sleeping ones
    #[arg(long)]
    paused: bool,
    /// Only those of this lease
    #[arg(long, value_name = "LEASE_ID")]
    lease: Option<String>,
    /// Only those on this node
    #[arg(long, value_name = "NODE_ID")]
    node: Option<String>,
    /// Print ids only
    #[arg(short, long)]
    quiet: bool,
}

impl List {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let wanted = match (self.running, self.paused) {
            (true, _) => SandboxState::Running,
            (_, true) => SandboxState::Paused,
            _ => SandboxState::Unspecified,
        };
        let filter = v1::ListSandboxesRequest {
            labels: self.labels.into(),
            state: wanted.into(),
            lease_id: self.lease.unwrap_or_default(),
            node_id: self.node.unwrap_or_default(),
            page_size: 1000,
            ..<_>::default()
        };
        let heading = ["ID", "STATE", "TEMPLATE", "SIZE", "STARTED", "EXPIRES", "LABELS"];
        format.table(self.quiet, heading, client.list_with(filter).await?, |sandbox| {
            [
                sandbox.id.clone(),
                state(&sandbox),
                sandbox.template,
                text::size(sandbox.resources),
                text::when(sandbox.started_at),
                text::when(sandbox.deadline),
                text::labels(&sandbox.labels),
            ]
        })
    }
}

fn state(sandbox: &v1::Sandbox) -> String {
    let name = if sandbox.asleep { "asleep" } else { sandbox.state().as_str_name() };
    text::variant(name, "SANDBOX_STATE_")
}

#[derive(Args)]
pub struct Inspect {
    sandbox: String,
}

impl Inspect {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let record = to_json(&client.sandbox(self.sandbox).info().await?);
        if format.json {
            return format.value(record);
        }
        Ok(format!("{record:#}").lines().try_for_each(text::line)?)
    }
}

#[derive(Args)]
pub struct Pause {
    #[arg(required = true, value_name = "SANDBOX")]
    ids: Vec<String>,
    /// Keep the files and drop the processes
    #[arg(long)]
    disk_only: bool,
}

impl Pause {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let request = v1::PauseRequest { disk_only: self.disk_only, ..<_>::default() };
        format
            .each(&self.ids, async |id| client.sandbox(id).pause_with(request.clone()).await)
            .await
    }
}

#[derive(Args)]
pub struct Resume {
    #[arg(required = true, value_name = "SANDBOX")]
    ids: Vec<String>,
    /// How long until it times out, such as 90s or 2h [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = span)]
    timeout: Option<time::Span>,
    /// Boot from the disk, and drop the stored memory with any writes that it had not synced
    #[arg(long)]
    disk_only: bool,
    #[command(flatten)]
    queueing: Queueing,
}

impl Resume {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let Self { ids, timeout, disk_only, queueing } = self;
        let queueing = Some(queueing.into());
        let request = v1::ResumeRequest { timeout, disk_only, queueing, ..<_>::default() };
        let all =
            format.each(&ids, async |id| client.sandbox(id).resume_with(request.clone()).await);
        explaining_the_wait(client, format, all).await
    }
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Remove {
    #[arg(value_name = "SANDBOX")]
    ids: Vec<String>,
    /// Delete every sandbox that has all these labels
    #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = pair)]
    labels: Vec<Pair>,
}

impl Remove {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        if self.labels.is_empty() {
            return format.each(&self.ids, async |id| client.sandbox(id).delete().await).await;
        }
        let labels: std::collections::BTreeMap<_, _> = self.labels.iter().cloned().collect();
        // Keeping only the last value would delete more than all of them describe.
        let agree = self.labels.iter().all(|(name, value)| labels[name] == *value);
        anyhow::ensure!(agree, "a label has one value, so give each name once");
        let deleted = client.delete_labelled(labels).await?;
        format.either(json!({ "deleted": deleted }), format_args!("deleted {deleted}"))
    }
}
