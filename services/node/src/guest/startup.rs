//! A template's own start and ready commands.

use std::time::Duration;

use coppice_proto::{
    Link, Reason,
    internal::Startup,
    v1::{CommandEvent, ExecRequest, command_event::Event, commands_client::CommandsClient},
};
use tokio::time::{sleep, timeout};
use tonic::{Result, Status, Streaming};

use super::{Guest, distrust, policy};

const READY_WITHIN: Duration = Duration::from_secs(600);
const BETWEEN_TRIES: Duration = Duration::from_millis(500);
const TAIL_BYTES: usize = 1024;

impl Guest {
    /// Returns once the ready command passes. The start command is left running.
    pub async fn start_up(&mut self, startup: &Startup) -> Result<()> {
        self.set_policy(policy(None)?);
        let link = self.link().await?;
        let (mut start_output, mut ready_output) = (Vec::new(), Vec::new());
        let start = async {
            let started = Script::start(&link, &startup.start_command).await?;
            let ready = async {
                while Script::start(&link, &startup.ready_command)
                    .await?
                    .end(&mut ready_output)
                    .await?
                    != 0
                {
                    sleep(BETWEEN_TRIES).await;
                }
                Ok(())
            };
            let failure = async {
                match started.end(&mut start_output).await? {
                    0 => std::future::pending().await,
                    code => Err(not_ready(
                        &format!("start command exited with code {code}"),
                        &start_output,
                    )),
                }
            };
            tokio::select! {
                biased;
                failure = failure => failure,
                ready = ready => ready,
            }
        };
        let stopping = self.node.stopping.clone();
        let outcome = tokio::select! {
            outcome = timeout(READY_WITHIN, start) => outcome,
            _ = self.machine.exited() => Ok(Err(not_ready("guest stopped", &[]))),
            () = stopping.cancelled() => Ok(self.node.must_be_open()),
        };
        let late = format!("ready command did not pass within {} s", READY_WITHIN.as_secs());
        outcome.unwrap_or_else(|_| Err(not_ready(&late, &ready_output)))
    }
}

/// `None` for an empty script, which succeeds.
struct Script(Option<Streaming<CommandEvent>>);

impl Script {
    async fn start(link: &Link, script: &str) -> Result<Self> {
        if script.is_empty() {
            return Ok(Self(None));
        }
        let request = ExecRequest { script: script.into(), ..ExecRequest::default() };
        Ok(Self(Some(
            CommandsClient::new(link.clone()).exec(request).await.map_err(distrust)?.into_inner(),
        )))
    }

    /// Gives the exit code, and leaves the last of the output in `tail`.
    async fn end(self, tail: &mut Vec<u8>) -> Result<i32> {
        let Some(mut events) = self.0 else { return Ok(0) };
        while let Some(event) = events.message().await.map_err(distrust)? {
            match event.event {
                Some(Event::Exit(exit)) => return Ok(exit.code),
                Some(Event::Stdout(output) | Event::Stderr(output)) => tail.extend(output.data),
                _ => {}
            }
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        }
        Err(distrust(Status::unknown("a command had no exit")))
    }
}

fn not_ready(what: &str, output: &[u8]) -> Status {
    let message = format!("the template's {what}\n{}", String::from_utf8_lossy(output));
    Reason::TemplateNotReady.error(message.trim_end())
}
