//! Follows a command by offset, so that a dropped connection loses and repeats nothing.

use std::mem;

use bytes::Bytes;
use coppice_proto::CHUNK_BYTES;
use tonic::Streaming;

use crate::{
    Command, Error, Output, Result, Sandbox, Stdin,
    retry::{Backoff, Repeat, rpc},
    v1::{self, command_event::Event as Wire},
};

#[derive(Clone, Debug)]
pub enum Event {
    Stdout(v1::Output),
    Stderr(v1::Output),
    /// The main process is gone. Nothing follows.
    Exit(v1::Exit),
}

/// A command in a sandbox. Dropping this leaves it running.
#[derive(Debug)]
pub struct Execution {
    sandbox: Sandbox,
    /// The command, and how far its output has been read.
    position: v1::AttachRequest,
    initial_stdin: u64,
    events: Option<Streaming<v1::CommandEvent>>,
    backoff: Backoff,
    started: bool,
    exit: Option<v1::Exit>,
}

impl Sandbox {
    /// Runs a command to its end and collects its output.
    pub async fn exec(&self, command: impl Into<Command>) -> Result<Output> {
        let Command(mut request) = command.into();
        if request.stdin.len() <= CHUNK_BYTES {
            return self.spawn(request).await?.output().await;
        }
        let input = mem::take(&mut request.stdin);
        let keep_open = mem::replace(&mut request.keep_stdin_open, true);
        let execution = self.spawn(request).await?;
        let (mut stdin, id) = (execution.stdin(), execution.id().to_owned());
        let feed = async {
            if stdin.copy_from(&input[..]).await? && !keep_open {
                stdin.close().await?;
            }
            Ok(())
        };
        tokio::select! {
            output = execution.output() => output,
            Err(error) = feed => Err(Error::after_start(error, &id)),
        }
    }

    /// Starts a command, and returns once it has started. It runs once, however often the
    /// request has to be sent.
    pub async fn spawn(&self, command: impl Into<Command>) -> Result<Execution> {
        let Command(mut request) = command.into();
        request.sandbox_id = self.id.clone();
        let repeat = Repeat::keyed(&mut request.command_id);
        let events = self
            .client
            .retry(repeat, || async {
                let mut events =
                    self.client.raw().commands().exec(request.clone()).await?.into_inner();
                match receive(&mut events).await? {
                    Some(Wire::Started(_)) => Ok(events),
                    _ => Err(Error::missing("`started` event")),
                }
            })
            .await?;
        Ok(Execution {
            events: Some(events),
            started: true,
            initial_stdin: request.stdin.len() as u64,
            ..self.attach(&request.command_id)
        })
    }

    /// Follows a running or finished command from its beginning, also one inherited in a fork.
    /// Makes no call until it is read.
    pub fn attach(&self, command_id: &str) -> Execution {
        Execution {
            sandbox: self.clone(),
            position: v1::AttachRequest {
                sandbox_id: self.id.clone(),
                command_id: command_id.into(),
                ..<_>::default()
            },
            initial_stdin: 0,
            events: None,
            backoff: self.client.backoff(Repeat::Safe),
            started: false,
            exit: None,
        }
    }

    /// Signals a command's process tree. Zero is SIGKILL, and returns once the tree is gone.
    pub async fn signal(&self, command_id: &str, signal: i32) -> Result<()> {
        let request =
            v1::KillRequest { sandbox_id: self.id.clone(), command_id: command_id.into(), signal };
        // A program may act on each signal that it can catch.
        let repeat = if signal == 0 { Repeat::Safe } else { Repeat::Unsent };
        self.client.call_as(repeat, rpc!(commands.kill), request).await.map(drop)
    }

    /// Tells a command on a terminal its new size.
    pub async fn resize(&self, command_id: &str, columns: u32, rows: u32) -> Result<()> {
        let (sandbox_id, size) = (self.id.clone(), Some(v1::TerminalSize { columns, rows }));
        let request = v1::ResizeRequest { sandbox_id, command_id: command_id.into(), size };
        self.client.call(rpc!(commands.resize), request).await.map(drop)
    }

    /// Running commands, and the finished ones still kept, oldest first.
    pub async fn commands(&self) -> Result<Vec<v1::Command>> {
        let request = v1::ListCommandsRequest { sandbox_id: self.id.clone() };
        Ok(self.client.call(rpc!(commands.list), request).await?.commands)
    }
}

impl Execution {
    pub fn id(&self) -> &str {
        &self.position.command_id
    }

    /// A writer that carries on after [`Command::stdin`]. Take one per command: it counts offsets.
    pub fn stdin(&self) -> Stdin {
        Stdin::new(self.sandbox.clone(), self.id().into(), self.initial_stdin)
    }

    /// Kills the whole process tree. The output so far and the exit can still be read.
    pub fn kill(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let (sandbox, id) = (self.sandbox.clone(), self.id().to_owned());
        async move { sandbox.signal(&id, 0).await }
    }

    /// The next output, or the exit, which is then repeated. Reattaches if the connection drops.
    /// After an error such as `SANDBOX_PAUSED`, or after being cancelled,
    /// another call carries on where this one stopped.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(exit) = self.exit {
                return Ok(Event::Exit(exit));
            }
            let end = |output: &v1::Output| output.offset.saturating_add(output.data.len() as u64);
            match self.receive().await {
                Ok(Some(Wire::Stdout(output))) => {
                    self.position.stdout_offset = end(&output);
                    return Ok(Event::Stdout(output));
                }
                Ok(Some(Wire::Stderr(output))) => {
                    self.position.stderr_offset = end(&output);
                    return Ok(Event::Stderr(output));
                }
                Ok(Some(Wire::Exit(exit))) => self.exit = Some(exit),
                Ok(Some(Wire::Started(_))) => {
                    self.started = true;
                    self.backoff.progress();
                }
                Ok(None) => {}
                Err(error) => {
                    self.events = None;
                    match self.backoff.after(error).await {
                        Err(error) if self.started => return Err(error.after_start(self.id())),
                        waited => waited?,
                    }
                }
            }
        }
    }

    /// Collects the output that has not been read yet, up to the exit.
    pub async fn output(mut self) -> Result<Output> {
        let (mut stdout, mut stderr, mut skipped) = (Vec::new(), Vec::new(), 0_u64);
        loop {
            let (collected, output) = match self.next().await? {
                Event::Stdout(output) => (&mut stdout, output),
                Event::Stderr(output) => (&mut stderr, output),
                Event::Exit(exit) => {
                    let [stdout, stderr] = [stdout, stderr].map(Bytes::from);
                    return Ok(Output { stdout, stderr, exit, skipped });
                }
            };
            let room = Output::LIMIT - collected.len();
            let (kept, over) = output.data.split_at(output.data.len().min(room));
            collected.extend_from_slice(kept);
            skipped = skipped.saturating_add(output.skipped).saturating_add(over.len() as u64);
        }
    }

    async fn receive(&mut self) -> Result<Option<Wire>> {
        let events = match &mut self.events {
            Some(events) => events,
            detached => {
                let mut commands = self.sandbox.client.raw().commands();
                detached.insert(commands.attach(self.position.clone()).await?.into_inner())
            }
        };
        receive(events).await
    }
}

/// `None` is an event of a kind that this client does not know.
async fn receive(events: &mut Streaming<v1::CommandEvent>) -> Result<Option<Wire>> {
    let cut_short = || Error::Interrupted("the command's events ended before its exit".into());
    Ok(events.message().await?.ok_or_else(cut_short)?.event)
}
