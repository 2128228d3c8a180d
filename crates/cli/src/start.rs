//! `start` and `fork`.

use std::{
    future,
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use coppice_client::{
    Children, Client, Sandbox, time,
    v1::{self, fork_request::Source},
};
use futures::StreamExt;
use tokio::{
    signal::ctrl_c,
    time::{sleep, timeout},
};

use crate::{
    arguments::{Options, Size},
    interruption::interruption,
    output::{Format, to_json},
};

const SILENT_WAIT: Duration = Duration::from_secs(3);
const SWEEP_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Start {
    /// A template name or snapshot id [default: base]
    template: Option<String>,
    /// An OCI image instead, such as python:3.15. The login comes from Docker's config file
    #[arg(long, conflicts_with = "template")]
    image: Option<String>,
    /// How many, 1 to 1,000
    #[arg(short = 'n', long, default_value_t = 1)]
    count: u32,
    /// A repeat with this key prints the same sandboxes and starts no more
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    #[command(flatten)]
    options: Options,
    #[command(flatten, next_help_heading = "Size (default: the template's)")]
    size: Size,
}

impl Start {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let request = v1::CreateRequest {
            template: self.template.unwrap_or_default(),
            image: self.image.as_deref().map(coppice_client::image).transpose()?,
            resources: Some(self.size.into()),
            options: Some(self.options.into()),
            idempotency_key: self.idempotency_key.unwrap_or_default(),
        };
        leaving_no_strays(client, format, async {
            match self.count {
                1 => show(client.create_with(request).await?, format).await,
                count => show_all(client.create_batch(request, count).await?, count, format).await,
            }
        })
        .await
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
    /// Copy the files and boot from them, so that no process survives
    #[arg(long)]
    disk_only: bool,
    /// The sandbox that --graft takes from
    #[arg(long, value_name = "SANDBOX", requires = "graft")]
    graft_from: Option<String>,
    /// An absolute path that replaces the child's own
    #[arg(long, value_name = "PATH", requires = "graft_from")]
    graft: Vec<String>,
    /// A repeat with this key prints the same children and starts no more
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    #[command(flatten)]
    options: Options,
}

impl Fork {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let request = v1::ForkRequest {
            source: self.sandbox.map(Source::SandboxId).or(self.snapshot.map(Source::Snapshot)),
            count: self.count,
            options: Some(self.options.into()),
            idempotency_key: self.idempotency_key.unwrap_or_default(),
            disk_only: self.disk_only,
            graft: self.graft_from.map(|sandbox_id| v1::Graft { sandbox_id, paths: self.graft }),
        };
        let fork = async { show_all(client.fork(request).await?, self.count, format).await };
        leaving_no_strays(client, format, fork).await
    }
}

/// A sandbox whose id cannot be printed is deleted.
async fn show(sandbox: Sandbox, format: Format) -> Result<()> {
    let shown = print(&sandbox, format).await;
    if shown.is_err() {
        let _ = sandbox.delete().await;
    }
    shown
}

async fn print(sandbox: &Sandbox, format: Format) -> Result<()> {
    let mut record = v1::Sandbox::default();
    if format.json {
        record =
            v1::Sandbox { queued: Some(time::span(sandbox.queued())), ..sandbox.info().await? };
    }
    format.either(to_json(&record), sandbox.id())
}

async fn show_all(mut children: Children, count: u32, format: Format) -> Result<()> {
    let mut started = 0;
    while let Some(child) = children.next().await {
        match child {
            Ok(child) => {
                show(child, format).await?;
                started += 1;
            }
            Err(error) if count == 1 => return Err(error.into()),
            Err(error) => format.failure(&error.into()),
        }
    }
    ensure!(started == count, "{started} of {count} sandboxes started");
    Ok(())
}

/// However it ends, the only sandboxes left are those whose ids were printed.
async fn leaving_no_strays(
    client: &Client,
    format: Format,
    start: impl Future<Output = Result<()>>,
) -> Result<()> {
    let outcome = tokio::select! {
        outcome = explaining_the_wait(client, format, start) => outcome,
        _ = interruption()? => Err(anyhow!("interrupted")),
    };
    tokio::select! {
        _ = timeout(SWEEP_DEADLINE, client.swept()) => {}
        _ = ctrl_c() => {}
    }
    outcome
}

/// A wait for room looks like a hang unless somebody says so.
pub async fn explaining_the_wait(
    client: &Client,
    format: Format,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let explain = async {
        sleep(SILENT_WAIT).await;
        if io::stderr().is_terminal()
            && let Ok(v1::Description { queued: queued @ 1.., .. }) = client.describe().await
        {
            format.remark(format_args!("{queued} of your sandboxes wait for room; Ctrl-C cancels"));
        }
        future::pending().await
    };
    tokio::select! {
        done = work => done,
        never = explain => never,
    }
}
