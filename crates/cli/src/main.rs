//! `coppice`, the command-line client.

mod arguments;
mod build;
mod doctor;
mod env;
mod exec;
mod keys;
mod network;
mod pull;
mod sandboxes;
mod snapshots;
mod templates;
mod text;

use std::{io, process};

use anyhow::Result;
use clap::{Parser, Subcommand};
use coppice_client::Client;

/// What a shell reports for a process that SIGPIPE ended.
const BROKEN_PIPE: i32 = 128 + 13;

/// Start, fork and snapshot microVM sandboxes.
///
/// The server and key come from COPPICE_URL and COPPICE_API_KEY, or else from client.env in
/// COPPICE_DATA_DIR or /var/lib/coppice.
#[derive(Parser)]
#[command(name = "coppice", version)]
enum Cli {
    #[command(flatten)]
    Call(Call),
    /// Make a template from a Dockerfile, and print NAME:BUILD
    Build(build::Build),
    /// Check that the server answers and can run a command
    Doctor,
    /// Print `export` lines that point clients at the local server, E2B's included
    Env,
}

#[derive(Subcommand)]
enum Call {
    /// Start a sandbox and print its id
    Start(sandboxes::Start),
    /// Run a command in a sandbox and exit with its code
    Exec(exec::Exec),
    /// List sandboxes
    Ls(sandboxes::List),
    /// Store sandboxes durably and stop their VMs
    Pause(sandboxes::Pause),
    /// Resume paused sandboxes
    Resume(sandboxes::Resume),
    /// Copy a sandbox with its processes and memory, and print each child's id when it is ready
    Fork(sandboxes::Fork),
    /// Delete sandboxes
    Rm(sandboxes::Remove),
    /// Show or replace a sandbox's outbound network rules
    Network(network::Network),
    /// Create, list and delete snapshots and templates
    #[command(subcommand)]
    Snapshot(snapshots::Snapshot),
    /// Convert and boot an OCI image ahead of its first use, and print its snapshot's id
    Pull(pull::Pull),
    /// List, tag and delete templates
    #[command(subcommand)]
    Template(templates::Template),
    /// Turn a root filesystem tar, an image archive or an OCI layout into a template
    Import(snapshots::Import),
    /// Create, list and revoke API keys
    #[command(subcommand)]
    Key(keys::Key),
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let cli = Cli::parse();
    let failure = if matches!(cli, Cli::Call(Call::Exec(_))) { exec::OWN_FAILURE } else { 1 };
    let code = run(cli).await.unwrap_or_else(|error| match error.downcast_ref::<io::Error>() {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => BROKEN_PIPE,
        _ => {
            text::note(format_args!("{error:#}"));
            failure
        }
    });
    // Returning would wait for the thread that reads standard input.
    process::exit(code)
}

async fn run(cli: Cli) -> Result<i32> {
    let call = match cli {
        Cli::Call(call) => call,
        Cli::Build(build) => return build.run().await.map(|()| 0),
        Cli::Doctor => return doctor::run().await,
        Cli::Env => return env::run().map(|()| 0),
    };
    let client = &Client::from_env().await?;
    match call {
        Call::Exec(exec) => return exec.run(client).await,
        Call::Start(start) => start.run(client).await,
        Call::Ls(list) => list.run(client).await,
        Call::Pause(pause) => pause.run(client).await,
        Call::Resume(resume) => resume.run(client).await,
        Call::Fork(fork) => fork.run(client).await,
        Call::Rm(remove) => remove.run(client).await,
        Call::Network(network) => network.run(client).await,
        Call::Snapshot(snapshot) => snapshot.run(client).await,
        Call::Pull(pull) => pull.run(client).await,
        Call::Template(template) => template.run(client).await,
        Call::Import(import) => import.run(client).await,
        Call::Key(key) => key.run(client).await,
    }?;
    Ok(0)
}

#[test]
fn the_flags_are_consistent() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
