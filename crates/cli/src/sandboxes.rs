//! `start`, `ls`, `pause`, `resume`, `fork` and `rm`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use coppice_client::{
    Client, time,
    v1::{self, SandboxState, fork_request::Source},
};
use futures::StreamExt;

use crate::{
    arguments::{Options, Pair, Size, for_each, pair},
    text,
};

#[derive(Args)]
pub struct Start {
    /// A template name or snapshot id [default: base]
    template: Option<String>,
    /// An OCI image instead, such as python:3.12. The login comes from Docker's config file
    #[arg(long, conflicts_with = "template")]
    image: Option<String>,
    #[command(flatten)]
    options: Options,
    #[command(flatten, next_help_heading = "Size (default: the template's)")]
    size: Size,
}

impl Start {
    pub async fn run(self, client: &Client) -> Result<()> {
        let request = v1::CreateRequest {
            template: self.template.unwrap_or_default(),
            image: self.image.as_deref().map(coppice_client::image).transpose()?,
            resources: Some(self.size.into()),
            options: Some(self.options.into()),
            ..<_>::default()
        };
        Ok(text::line(client.create_with(request).await?.id())?)
    }
}

#[derive(Args)]
pub struct List {
    /// Only those with this label
    #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = pair)]
    labels: Vec<Pair>,
    /// Only running ones
    #[arg(long, conflicts_with = "paused")]
    running: bool,
    /// Only paused ones
    #[arg(long)]
    paused: bool,
    /// Print ids only
    #[arg(short, long)]
    quiet: bool,
}

impl List {
    pub async fn run(self, client: &Client) -> Result<()> {
        let state = match (self.running, self.paused) {
            (true, _) => SandboxState::Running,
            (_, true) => SandboxState::Paused,
            _ => SandboxState::Unspecified,
        };
        let labels = self.labels.into_iter().collect();
        let filter = v1::ListSandboxesRequest { labels, state: state.into(), ..<_>::default() };
        let rows = client.list_with(filter).await?.into_iter().map(|sandbox| {
            let state = if sandbox.state() == SandboxState::Paused { "paused" } else { "running" };
            let labels = sandbox.labels.iter().map(|(name, value)| format!("{name}={value}"));
            [
                sandbox.id,
                state.into(),
                sandbox.template,
                text::size(sandbox.resources),
                text::when(sandbox.started_at),
                text::when(sandbox.deadline),
                labels.collect::<Vec<_>>().join(" "),
            ]
        });
        let heading = ["ID", "STATE", "TEMPLATE", "SIZE", "STARTED", "EXPIRES", "LABELS"];
        Ok(text::table(self.quiet, heading, rows)?)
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
    pub async fn run(self, client: &Client) -> Result<()> {
        let request = v1::PauseRequest { disk_only: self.disk_only, ..<_>::default() };
        for_each(&self.ids, async |id| client.sandbox(id).pause_with(request.clone()).await).await
    }
}

#[derive(Args)]
pub struct Resume {
    #[arg(required = true, value_name = "SANDBOX")]
    ids: Vec<String>,
    /// How long until it times out, such as 90s or 2h [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Boot from the disk, and drop the stored memory with any writes that it had not synced
    #[arg(long)]
    disk_only: bool,
}

impl Resume {
    pub async fn run(self, client: &Client) -> Result<()> {
        let timeout = self.timeout.map(time::span);
        let request = v1::ResumeRequest { timeout, disk_only: self.disk_only, ..<_>::default() };
        for_each(&self.ids, async |id| client.sandbox(id).resume_with(request.clone()).await).await
    }
}

#[derive(Args)]
pub struct Fork {
    /// A running or paused sandbox, which stays as it is
    #[arg(required_unless_present = "snapshot")]
    sandbox: Option<String>,
    /// Fork this snapshot or template instead
    #[arg(long, conflicts_with = "sandbox")]
    snapshot: Option<String>,
    /// How many children, 1 to 100
    #[arg(short = 'n', long, default_value_t = 1)]
    count: u32,
    #[command(flatten)]
    options: Options,
}

impl Fork {
    pub async fn run(self, client: &Client) -> Result<()> {
        let Self { count, .. } = self;
        let source = self.sandbox.map(Source::SandboxId).or(self.snapshot.map(Source::Snapshot));
        let request = v1::ForkRequest { source, count, options: Some(self.options.into()) };
        let mut children = client.fork(request).await?;
        let mut started = 0;
        while let Some(child) = children.next().await {
            match child {
                Ok(child) => {
                    text::line(child.id())?;
                    started += 1;
                }
                Err(error) => text::note(error),
            }
        }
        ensure!(started == count, "{started} of {count} children started");
        Ok(())
    }
}

#[derive(Args)]
pub struct Remove {
    #[arg(required = true, value_name = "SANDBOX")]
    ids: Vec<String>,
}

impl Remove {
    pub async fn run(self, client: &Client) -> Result<()> {
        for_each(&self.ids, async |id| client.sandbox(id).delete().await).await
    }
}
