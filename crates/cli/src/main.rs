//! `coppice`, the command-line client.

mod arguments;
mod build;
mod commands;
mod copy;
mod doctor;
mod env;
mod events;
mod exec;
mod forward;
mod import;
mod interruption;
mod keys;
mod leases;
mod network;
mod nodes;
mod output;
mod profiles;
mod pull;
mod quotas;
mod relay;
mod sandboxes;
mod snapshots;
mod start;
mod templates;
mod terminal;
mod text;
mod top;
mod tree;

use std::{
    io::{self, Write},
    process,
};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use coppice_client::{Client, Error};

use crate::output::Format;

/// What a shell reports for a process that SIGPIPE ended.
const BROKEN_PIPE: i32 = 128 + 13;

/// Start, fork and snapshot microVM sandboxes.
///
/// The server and key come from --profile, or COPPICE_URL and COPPICE_API_KEY, or the profile in
/// use, or else from client.env in COPPICE_DATA_DIR or /var/lib/coppice.
#[derive(Parser)]
#[command(name = "coppice", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    server: profiles::Choice,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Call(Box<Call>),
    /// Make a template from a Dockerfile, and print NAME:BUILD
    Build(build::Build),
    /// Keep servers and their keys under names
    #[command(subcommand)]
    Profile(profiles::Profile),
    /// Check that the server answers and can run a command, or that this machine could be one
    Doctor,
    /// Print `export` lines that point other clients at the profile or the local server
    Env,
    /// Print a script that completes commands and flags
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
enum Call {
    /// Start sandboxes and print their ids
    Start(start::Start),
    /// Copy a sandbox with its processes and memory, and print each child's id when it is ready
    Fork(start::Fork),
    /// Run a command in a sandbox and exit with its code
    Exec(exec::Exec),
    /// Open an interactive shell in a sandbox
    Shell(exec::Shell),
    /// List a sandbox's running and finished commands
    Ps(commands::List),
    /// Print a command's output
    Logs(commands::Logs),
    /// Signal a command and all its processes
    Kill(commands::Kill),
    /// Copy a file or directory into or out of a sandbox
    Cp(copy::Copy),
    /// Lead local ports to a sandbox's
    PortForward(forward::Forward),
    /// List sandboxes
    Ls(sandboxes::List),
    /// Print all that is known of a sandbox, such as why it ended
    Inspect(sandboxes::Inspect),
    /// Watch the CPU, memory and disk of running sandboxes
    Top(top::Top),
    /// Follow the lifecycle events of your sandboxes
    Events(events::Events),
    /// Store sandboxes durably and stop their VMs
    Pause(sandboxes::Pause),
    /// Resume paused sandboxes
    Resume(sandboxes::Resume),
    /// Delete sandboxes
    Rm(sandboxes::Remove),
    /// Show or replace a sandbox's outbound network rules
    Network(network::Network),
    /// Take a quick snapshot that stays on its node, and print its id
    Checkpoint(snapshots::Capture),
    /// Put a sandbox back in a checkpoint's or snapshot's state, under the same id
    Rollback(snapshots::Rollback),
    /// Make a checkpoint durable
    Promote(snapshots::Promote),
    /// Show which snapshot came from which, and their sizes
    Tree(tree::Tree),
    /// Create, list and delete snapshots and templates
    #[command(subcommand)]
    Snapshot(snapshots::Snapshot),
    /// Convert and boot an OCI image ahead of its first use, and print its snapshot's id
    Pull(pull::Pull),
    /// Turn a root filesystem tar, an image archive or an OCI layout into a template
    Import(import::Import),
    /// List, tag and delete templates
    #[command(subcommand)]
    Template(templates::Template),
    /// List and release trainers' leases
    #[command(subcommand)]
    Lease(leases::Lease),
    /// Create, list and revoke API keys
    #[command(subcommand)]
    Key(keys::Key),
    /// List and set tenants' quotas
    #[command(subcommand)]
    Quota(quotas::Quota),
    /// List and drain nodes
    #[command(subcommand)]
    Node(nodes::Node),
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let Cli { command, server, format } = Cli::parse();
    let failure = match &command {
        Command::Call(call) if matches!(**call, Call::Exec(_) | Call::Shell(_)) => {
            relay::OWN_FAILURE
        }
        _ => 1,
    };
    let code = command.run(&server, format).await.unwrap_or_else(|error| {
        if local_failure(&error).is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) {
            return BROKEN_PIPE;
        }
        format.failure(&error);
        failure
    });
    // Returning would wait for the thread that reads standard input.
    process::exit(code)
}

/// A failure of this program's own files or pipes.
fn local_failure(error: &anyhow::Error) -> Option<&io::Error> {
    match error.downcast_ref() {
        Some(Error::Io(error)) => Some(error),
        _ => error.downcast_ref(),
    }
}

impl Command {
    async fn run(self, server: &profiles::Choice, format: Format) -> Result<i32> {
        match self {
            Self::Call(call) => return call.run(&server.connect().await?, format).await,
            Self::Doctor => return doctor::run(server, format).await,
            Self::Build(build) => build.run(server, format).await?,
            Self::Profile(profile) => profile.run(format)?,
            Self::Env => env::run(server, format)?,
            Self::Completions { shell } => {
                // The generator panics if its writer fails.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "coppice", &mut script);
                io::stdout().write_all(&script)?;
            }
        }
        Ok(0)
    }
}

impl Call {
    async fn run(self, client: &Client, format: Format) -> Result<i32> {
        match self {
            Self::Exec(it) => return it.run(client, format).await,
            Self::Shell(it) => return it.run(client).await,
            Self::Start(it) => it.run(client, format).await,
            Self::Fork(it) => it.run(client, format).await,
            Self::Ps(it) => it.run(client, format).await,
            Self::Logs(it) => it.run(client, format).await,
            Self::Kill(it) => it.run(client, format).await,
            Self::Cp(it) => it.run(client, format).await,
            Self::PortForward(it) => it.run(client, format).await,
            Self::Ls(it) => it.run(client, format).await,
            Self::Inspect(it) => it.run(client, format).await,
            Self::Top(it) => it.run(client, format).await,
            Self::Events(it) => it.run(client, format).await,
            Self::Pause(it) => it.run(client, format).await,
            Self::Resume(it) => it.run(client, format).await,
            Self::Rm(it) => it.run(client, format).await,
            Self::Network(it) => it.run(client, format).await,
            Self::Checkpoint(it) => it.run(client, format, true).await,
            Self::Rollback(it) => it.run(client, format).await,
            Self::Promote(it) => it.run(client, format).await,
            Self::Tree(it) => it.run(client, format).await,
            Self::Snapshot(it) => it.run(client, format).await,
            Self::Pull(it) => it.run(client, format).await,
            Self::Import(it) => it.run(client, format).await,
            Self::Template(it) => it.run(client, format).await,
            Self::Lease(it) => it.run(client, format).await,
            Self::Key(it) => it.run(client, format).await,
            Self::Quota(it) => it.run(client, format).await,
            Self::Node(it) => it.run(client, format).await,
        }?;
        Ok(0)
    }
}

#[test]
fn the_flags_are_consistent() {
    Cli::command().debug_assert();
}
