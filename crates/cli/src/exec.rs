//! `exec` and `shell`, which behave like `docker exec` except that the command ends when they do.

use std::{io::IsTerminal, pin::pin, time::Duration};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Args;
use coppice_client::{Client, Execution, Sandbox, time, v1};
use serde_json::json;
use tokio::{
    io,
    signal::unix::{Signal, SignalKind, signal},
    time::timeout,
};

use crate::{
    arguments::{Pair, span, variable},
    interruption::interruption,
    local_failure,
    output::Format,
    relay::relay,
    terminal,
};

/// How long an interrupted CLI stays to kill its command.
const KILL_DEADLINE: Duration = Duration::from_secs(20);
/// How long it then stays for the last output, which may have no reader.
const DRAIN_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Surroundings {
    /// Name or uid, optionally with :GROUP [default: the template's user]
    #[arg(short, long)]
    user: Option<String>,
    /// Where it runs [default: the template's directory, or the user's home]
    #[arg(short = 'w', long = "workdir", value_name = "DIRECTORY")]
    directory: Option<String>,
    /// A variable. NAME alone takes its value from here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<Pair>,
}

impl From<Surroundings> for v1::ExecRequest {
    fn from(Surroundings { user, directory, env }: Surroundings) -> Self {
        let (user, directory) = (user.unwrap_or_default(), directory.unwrap_or_default());
        Self { user, directory, env: env.into_iter().collect(), ..<_>::default() }
    }
}

#[derive(Args)]
pub struct Exec {
    sandbox: String,
    /// The program and its arguments, with no shell between
    #[arg(trailing_var_arg = true, required_unless_present = "script", value_name = "COMMAND")]
    argv: Vec<String>,
    /// Run this in the guest's shell instead
    #[arg(short = 'c', long, conflicts_with = "argv", allow_hyphen_values = true)]
    script: Option<String>,
    /// Pass standard input on. Otherwise the command's is empty
    #[arg(short = 'i', long = "interactive")]
    stdin: bool,
    /// Run it on a terminal
    #[arg(short = 't', long = "tty")]
    terminal: bool,
    /// Print the command's id and leave it running. `logs` and `kill` take that id
    #[arg(short, long, conflicts_with = "stdin")]
    detach: bool,
    #[command(flatten)]
    surroundings: Surroundings,
    /// Kill it after this long, such as 500ms or 10m
    #[arg(long, value_name = "DURATION", value_parser = span)]
    timeout: Option<time::Span>,
    /// Keep only this much of the start of each stream, such as 4KiB
    #[arg(long, value_name = "SIZE")]
    head: Option<ByteSize>,
    /// Keep only this much of the end of each stream
    #[arg(long, value_name = "SIZE")]
    tail: Option<ByteSize>,
}

impl Exec {
    pub async fn run(self, client: &Client, format: Format) -> Result<i32> {
        let bytes =
            |size: Option<ByteSize>| size.unwrap_or_default().0.try_into().unwrap_or(u32::MAX);
        let cap = v1::OutputCap { head_bytes: bytes(self.head), tail_bytes: bytes(self.tail) };
        let request = v1::ExecRequest {
            argv: self.argv,
            script: self.script.unwrap_or_default(),
            timeout: self.timeout,
            keep_stdin_open: self.stdin,
            terminal: self.terminal.then(terminal::size),
            cap: self.head.or(self.tail).map(|_| cap),
            ..self.surroundings.into()
        };
        let sandbox = client.sandbox(self.sandbox);
        if !self.detach {
            return run(sandbox, request, format).await;
        }
        let execution = sandbox.spawn(request).await?;
        format.either(json!({ "id": execution.id() }), execution.id()).map(|()| 0)
    }
}

#[derive(Args)]
pub struct Shell {
    sandbox: String,
    #[command(flatten)]
    surroundings: Surroundings,
}

impl Shell {
    pub async fn run(self, client: &Client) -> Result<i32> {
        let request = v1::ExecRequest {
            // Not a login shell, whose profile would replace the image's PATH.
            script: r#"exec "${BASH:-sh}""#.into(),
            tag: "shell".into(),
            keep_stdin_open: true,
            terminal: std::io::stdin().is_terminal().then(terminal::size),
            ..self.surroundings.into()
        };
        run(client.sandbox(self.sandbox), request, Format { json: false }).await
    }
}

async fn run(sandbox: Sandbox, request: v1::ExecRequest, format: Format) -> Result<i32> {
    let (interactive, capped) = (request.keep_stdin_open, request.cap.is_some());
    let resizes = request.terminal.map(|_| signal(SignalKind::window_change())).transpose()?;
    let mut interruption = pin!(interruption()?);
    let mut starting = pin!(sandbox.spawn(request));
    let execution: Execution = tokio::select! {
        started = &mut starting => started?,
        code = &mut interruption => {
            stop(async { starting.await?.kill().await }).await?;
            return Ok(code);
        }
    };

    let raw = (interactive && resizes.is_some()).then(terminal::Mode::raw);
    let (kill, mut stdin, id) = (execution.kill(), execution.stdin(), execution.id().to_owned());
    let mut relay = pin!(relay(execution, None, format));
    let feed = async {
        if interactive && stdin.copy_from(io::stdin()).await? {
            stdin.close().await?;
        }
        anyhow::Ok(())
    };
    let failure = tokio::select! {
        relayed = &mut relay => match relayed {
            Ok(relayed) => {
                drop(raw);
                return Ok(relayed.code(capped, format));
            }
            Err(error) => error,
        },
        Err(error) = feed => error.context("passing on standard input"),
        Some(never) = follow_size(&sandbox, &id, resizes) => never,
        code = interruption => {
            drop(raw);
            stop(kill).await?;
            let _ = timeout(DRAIN_DEADLINE, relay).await;
            return Ok(code);
        }
    };
    // With its pipe gone a local command would end too. Other failures put it out of reach.
    if local_failure(&failure).is_some() {
        stop(kill).await?;
    }
    Err(failure)
}

async fn follow_size<T>(sandbox: &Sandbox, id: &str, mut resizes: Option<Signal>) -> Option<T> {
    loop {
        resizes.as_mut()?.recv().await?;
        let v1::TerminalSize { columns, rows } = terminal::size();
        // If the command is out of reach, its output says so.
        let _ = sandbox.resize(id, columns, rows).await;
    }
}

async fn stop(kill: impl Future<Output = coppice_client::Result<()>>) -> Result<()> {
    let killed = async { anyhow::Ok(timeout(KILL_DEADLINE, kill).await??) };
    killed.await.context("could not kill the command, so it may still be running")
}
