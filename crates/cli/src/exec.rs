//! `exec`, which behaves like `docker exec` except that the command ends when it does.

use std::{pin::pin, time::Duration};

use anyhow::{Context, Result};
use clap::Args;
use coppice_client::{Client, Error, Event, Execution, time, v1};
use tokio::{
    io::{self, AsyncWrite, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    time::timeout,
};

use crate::{
    arguments::{Pair, variable},
    text,
};

/// As in Docker, a code that commands do not use.
pub const OWN_FAILURE: i32 = 125;
/// How long an interrupted CLI stays to kill its command.
const KILL_DEADLINE: Duration = Duration::from_secs(20);
/// How long it then stays for the last output, which may have no reader.
const DRAIN_DEADLINE: Duration = Duration::from_secs(2);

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
    /// Name or uid, optionally with :GROUP [default: the template's user]
    #[arg(short, long)]
    user: Option<String>,
    /// Where it runs [default: the user's home]
    #[arg(short = 'w', long = "workdir", value_name = "DIRECTORY")]
    directory: Option<String>,
    /// A variable. NAME alone takes its value from here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<Pair>,
    /// Kill it after this long, such as 500ms or 10m
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
}

impl Exec {
    pub async fn run(self, client: &Client) -> Result<i32> {
        let sandbox = client.sandbox(self.sandbox);
        let mut interruption = pin!(interruption()?);
        let mut starting = pin!(sandbox.spawn(v1::ExecRequest {
            argv: self.argv,
            script: self.script.unwrap_or_default(),
            user: self.user.unwrap_or_default(),
            directory: self.directory.unwrap_or_default(),
            env: self.env.into_iter().collect(),
            timeout: self.timeout.map(time::span),
            keep_stdin_open: self.stdin,
            ..<_>::default()
        }));
        let execution = tokio::select! {
            started = &mut starting => started?,
            code = &mut interruption => {
                stop(async { starting.await?.kill().await }).await?;
                return Ok(code);
            }
        };

        let (kill, mut stdin) = (execution.kill(), execution.stdin());
        let mut relay = pin!(relay(execution));
        let feed = async {
            if self.stdin && stdin.copy_from(io::stdin()).await? {
                stdin.close().await?;
            }
            anyhow::Ok(())
        };
        let failure = tokio::select! {
            relayed = &mut relay => match relayed {
                Ok(code) => return Ok(code),
                Err(error) => error,
            },
            Err(error) = feed => error.context("passing on standard input"),
            code = interruption => {
                stop(kill).await?;
                let _ = timeout(DRAIN_DEADLINE, relay).await;
                return Ok(code);
            }
        };
        // With its pipe gone a local command would end too. Other failures put it out of reach.
        if failure.is::<io::Error>() || matches!(failure.downcast_ref(), Some(Error::Io(_))) {
            stop(kill).await?;
        }
        Err(failure)
    }
}

/// Passes the output on, and returns the code to exit with.
async fn relay(mut execution: Execution) -> Result<i32> {
    let (mut stdout, mut stderr, mut whole) = (io::stdout(), io::stderr(), true);
    loop {
        match execution.next().await? {
            Event::Stdout(output) => whole &= show(output, "stdout", &mut stdout).await?,
            Event::Stderr(output) => whole &= show(output, "stderr", &mut stderr).await?,
            Event::Exit(exit) => {
                // A copy with a hole in it must not look like a good one.
                let code = report(exit);
                return Ok(if code == 0 && !whole { OWN_FAILURE } else { code });
            }
        }
    }
}

/// Returns false if there is a gap before this output.
async fn show(output: v1::Output, name: &str, to: &mut (impl AsyncWrite + Unpin)) -> Result<bool> {
    if output.skipped > 0 {
        text::note(format_args!("{} bytes of {name} were dropped unread", output.skipped));
    }
    let written = async {
        to.write_all(&output.data).await?;
        to.flush().await
    };
    written.await.with_context(|| format!("writing to {name}"))?;
    Ok(output.skipped == 0)
}

/// Says what the code alone does not, and returns the code to exit with.
fn report(exit: v1::Exit) -> i32 {
    match exit.outcome() {
        v1::Outcome::TimedOut => text::note("the command timed out"),
        v1::Outcome::OutOfMemory => text::note("the command ran out of memory"),
        v1::Outcome::GuestStopped => text::note("the guest's kernel stopped, ending the sandbox"),
        _ => {}
    }
    // The system keeps only the low byte, and no failure may come out as success.
    match exit.code {
        0 if exit.outcome() == v1::Outcome::Exited => 0,
        code @ 1..=255 => code,
        _ => 255,
    }
}

async fn stop(kill: impl Future<Output = coppice_client::Result<()>>) -> Result<()> {
    let killed = async { anyhow::Ok(timeout(KILL_DEADLINE, kill).await??) };
    killed.await.context("could not kill the command, so it may still be running")
}

/// Takes over the signals that ask a program to stop, and resolves to the code that a shell would
/// report for the first one.
fn interruption() -> io::Result<impl Future<Output = i32>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        let kind = tokio::select! {
            _ = interrupt.recv() => SignalKind::interrupt(),
            _ = terminate.recv() => SignalKind::terminate(),
        };
        128 + kind.as_raw_value()
    })
}
