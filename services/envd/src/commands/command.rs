//! One command as its callers see it. Its supervisor changes the state, and everyone else waits.

use std::{collections::BTreeMap, io, sync::Arc};

use coppice_proto::{
    Reason, Replies,
    v1::{self, CommandEvent, ExecRequest, Exit, Started, command_event::Event},
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tonic::Result;

use super::{
    cgroup::Cgroup,
    input::Input,
    output::{Budget, ReaderId, Ring},
    stdio::Pipe,
};
use crate::errors::{Explain, invalid};

pub const STDOUT: usize = 0;
pub const STDERR: usize = 1;

pub struct Command {
    pub id: String,
    pub tag: String,
    pub has_terminal: bool,
    pub input: Arc<tokio::sync::Mutex<Input>>,
    pub state: Mutex<State>,
    changed: Notify,
}

pub struct State {
    /// The pid or the refusal, once known.
    pub start: Option<Result<u32>>,
    pub exit: Option<Exit>,
    pub output: [Ring; 2],
    /// Set until the last process of the tree is gone.
    pub cgroup: Option<Arc<Cgroup>>,
    pub terminal: Option<Arc<Pipe>>,
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub directory: String,
    readers: ReaderId,
}

impl Command {
    pub fn new(id: String, request: &ExecRequest, budget: &Arc<Budget>) -> Self {
        let state = State {
            start: None,
            exit: None,
            output: [STDOUT, STDERR].map(|_| Ring::new(budget.clone(), request.cap)),
            cgroup: None,
            terminal: None,
            argv: Vec::new(),
            env: BTreeMap::new(),
            directory: String::new(),
            readers: 0,
        };
        Self {
            id,
            tag: request.tag.clone(),
            has_terminal: request.terminal.is_some(),
            input: Arc::default(),
            state: Mutex::new(state),
            changed: Notify::new(),
        }
    }

    pub fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_waiters();
    }

    pub async fn wait_for<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = check(&mut self.state.lock()) {
                return value;
            }
            changed.await;
        }
    }

    async fn started(&self) -> Result<u32> {
        self.wait_for(|state| state.start.clone()).await
    }

    /// Also reaches what a finished command left behind. SIGKILL returns once all are gone.
    pub async fn signal(&self, signal: i32) -> Result<()> {
        self.started().await?;
        self.send(signal).or_status("signalling the command")?;
        if signal == libc::SIGKILL {
            self.wait_for(|state| state.cgroup.is_none().then_some(())).await;
        }
        Ok(())
    }

    pub fn send(&self, signal: i32) -> io::Result<()> {
        let state = self.state.lock();
        // Root can move the main process out of its cgroup, and its exit would then never come.
        if let (libc::SIGKILL, Some(Ok(pid @ 1..)), None) = (signal, &state.start, state.exit) {
            let _ = kill(Pid::from_raw(*pid as i32), Signal::SIGKILL);
        }
        state.cgroup.as_ref().map_or(Ok(()), |cgroup| cgroup.signal(signal))
    }

    pub async fn resize(&self, size: libc::winsize) -> Result<()> {
        self.started().await?;
        let terminal = self.state.lock().terminal.clone();
        let terminal = terminal.ok_or_else(|| {
            Reason::GuestRefused.error(format!("command {} is not running on a terminal", self.id))
        })?;
        super::stdio::resize(terminal.as_ref(), &size).or_status("resizing the terminal")
    }

    /// `None` until it has started.
    pub fn describe(&self) -> Option<v1::Command> {
        let state = self.state.lock();
        Some(v1::Command {
            id: self.id.clone(),
            pid: state.start.clone()?.ok()?,
            tag: self.tag.clone(),
            argv: state.argv.clone(),
            env: state.env.clone(),
            directory: state.directory.clone(),
            exit: state.exit,
            stdout_end: state.output[STDOUT].end(),
            stderr_end: state.output[STDERR].end(),
        })
    }
}

/// One caller's place in a command's output.
pub struct Reader {
    command: Arc<Command>,
    id: ReaderId,
    /// The streams take turns, so that a flood on one does not hide the other.
    order: [usize; 2],
}

impl Reader {
    /// Without offsets, begins where the furthest earlier reader stopped.
    pub fn attach(command: Arc<Command>, offsets: Option<[u64; 2]>) -> Result<Self> {
        let mut state = command.state.lock();
        let offsets = offsets.unwrap_or(state.output.each_ref().map(Ring::furthest_read));
        for (ring, offset) in state.output.iter().zip(offsets) {
            if offset > ring.written() {
                return Err(invalid(format!(
                    "offset {offset} is past the {} bytes written",
                    ring.written()
                )));
            }
        }
        state.readers += 1;
        let id = state.readers;
        state.output.iter_mut().zip(offsets).for_each(|(ring, offset)| ring.attach(id, offset));
        drop(state);
        Ok(Self { command, id, order: [STDOUT, STDERR] })
    }

    /// Fails if the command was refused.
    pub async fn events(mut self) -> Result<Replies<CommandEvent>> {
        let pid = self.command.started().await?;
        let (command_id, terminal) = (self.command.id.clone(), self.command.has_terminal);
        let mut event = Event::Started(Started { command_id, pid, terminal });
        Ok(Box::pin(async_stream::stream! {
            loop {
                let last = matches!(event, Event::Exit(_));
                yield Ok(CommandEvent { event: Some(event) });
                if last {
                    break;
                }
                event = self.next().await;
            }
        }))
    }

    async fn next(&mut self) -> Event {
        let (id, order) = (self.id, self.order);
        let read = |state: &mut State| {
            let output = order.into_iter().find_map(|stream| {
                let output = state.output[stream].read(id)?;
                Some(if stream == STDOUT { Event::Stdout(output) } else { Event::Stderr(output) })
            });
            output.or(state.exit.map(Event::Exit))
        };
        let event = self.command.wait_for(read).await;
        self.order =
            if matches!(event, Event::Stdout(_)) { [STDERR, STDOUT] } else { [STDOUT, STDERR] };
        self.command.changed.notify_waiters();
        event
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.command.update(|state| state.output.iter_mut().for_each(|ring| ring.detach(self.id)));
    }
}
