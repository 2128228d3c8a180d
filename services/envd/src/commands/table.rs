//! The commands that can be found by id, and the bounds on them.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::{Duration, Instant},
};

use coppice_proto::{
    Reason,
    v1::{self, ExecRequest},
};
use parking_lot::Mutex;
use tonic::Result;

use super::{
    command::Command,
    output::{Budget, Ring},
};
use crate::random;

/// Commands that still have a process.
const MAX_LIVE: usize = 1024;
const MAX_FINISHED: usize = 1024;
const MAX_OUTPUT_BYTES: u64 = 32 << 20;
/// Kept output takes at most one part in this many of a small guest's memory.
const MEMORY_SHARE: u64 = 16;

pub struct Table {
    entries: Mutex<Entries>,
    budget: Arc<Budget>,
    made_at: Instant,
}

#[derive(Default)]
struct Entries {
    by_id: BTreeMap<String, Entry>,
    /// Those without a process, in the order that they ended.
    finished: VecDeque<String>,
    admitted: u64,
    /// Those whose main process keeps the sandbox from being idle.
    active: BTreeSet<String>,
    last_exit: Option<Instant>,
}

struct Entry {
    command: Arc<Command>,
    number: u64,
    fingerprint: u64,
}

impl Table {
    pub fn new(memory_bytes: u64) -> Self {
        let limit = (memory_bytes / MEMORY_SHARE).min(MAX_OUTPUT_BYTES);
        Self {
            entries: Mutex::default(),
            budget: Budget::new(limit as usize),
            made_at: Instant::now(),
        }
    }

    /// Returns the request's command, and whether it is new and so has yet to be started.
    pub fn admit(&self, request: &ExecRequest) -> Result<(Arc<Command>, bool)> {
        let id =
            if request.command_id.is_empty() { random::id() } else { request.command_id.clone() };
        let fingerprint = fingerprint(request);
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.by_id.get(&id) {
            if entry.fingerprint != fingerprint {
                let message = format!("command {id} was started with other arguments");
                return Err(Reason::IdempotencyConflict.error(message));
            }
            return Ok((entry.command.clone(), false));
        }
        if entries.by_id.len() - entries.finished.len() >= MAX_LIVE {
            return Err(Reason::GuestFull.error(format!("{MAX_LIVE} commands are running already")));
        }
        let command = Arc::new(Command::new(id.clone(), request, &self.budget));
        entries.admitted += 1;
        let entry = Entry { command: command.clone(), number: entries.admitted, fingerprint };
        entries.active.insert(id.clone());
        entries.by_id.insert(id, entry);
        Ok((command, true))
    }

    pub fn get(&self, id: &str) -> Result<Arc<Command>> {
        let command = self.entries.lock().by_id.get(id).map(|entry| entry.command.clone());
        command.ok_or_else(|| {
            Reason::CommandNotFound.error(format!("no command has the id {id:.128}"))
        })
    }

    pub fn list(&self) -> Vec<v1::Command> {
        self.oldest_first().iter().filter_map(|command| command.describe()).collect()
    }

    /// For a command that was refused, which frees its id.
    pub fn withdraw(&self, command: &Command) {
        self.note_exit(command);
        self.entries.lock().by_id.remove(&command.id);
    }

    pub fn note_exit(&self, command: &Command) {
        let mut entries = self.entries.lock();
        entries.active.remove(&command.id);
        entries.last_exit = Some(Instant::now());
    }

    pub fn idle_for(&self) -> Option<Duration> {
        let entries = self.entries.lock();
        entries.active.is_empty().then(|| entries.last_exit.unwrap_or(self.made_at).elapsed())
    }

    /// For a command whose last process is gone.
    pub fn retire(&self, command: &Command) {
        let mut entries = self.entries.lock();
        entries.finished.push_back(command.id.clone());
        entries.keep_finished(MAX_FINISHED);
    }

    /// What still runs is the template's start command, which must not keep every sandbox awake.
    pub fn forget_finished(&self) {
        let mut entries = self.entries.lock();
        entries.keep_finished(0);
        entries.active.clear();
    }

    /// Drops the oldest commands' output, that of exited ones first, and unsent tails last.
    pub fn enforce_budget(&self) {
        if !self.budget.is_spent() {
            return;
        }
        let mut commands = self.oldest_first();
        commands.sort_by_cached_key(|command| command.state.lock().exit.is_none());
        for shed in [Ring::shed, Ring::shed_tail] {
            for command in commands.iter().take_while(|_| self.budget.surplus() > 0) {
                let output = &mut command.state.lock().output;
                output.iter_mut().for_each(|ring| shed(ring, self.budget.surplus()));
            }
        }
    }

    fn oldest_first(&self) -> Vec<Arc<Command>> {
        let entries = self.entries.lock();
        let mut sorted: Vec<_> = entries.by_id.values().collect();
        sorted.sort_by_key(|entry| entry.number);
        sorted.into_iter().map(|entry| entry.command.clone()).collect()
    }
}

impl Entries {
    fn keep_finished(&mut self, count: usize) {
        for id in self.finished.drain(..self.finished.len().saturating_sub(count)) {
            self.by_id.remove(&id);
        }
    }
}

/// Leaves out the sandbox's id, so that a repeat is known in a fork too.
fn fingerprint(request: &ExecRequest) -> u64 {
    let ExecRequest {
        sandbox_id: _,
        command_id: _,
        argv,
        script,
        user,
        directory,
        env,
        timeout,
        stdin,
        keep_stdin_open,
        terminal,
        tag,
        cap,
    } = request;
    let mut hasher = DefaultHasher::new();
    (argv, script, user, directory, env, timeout, stdin, keep_stdin_open, terminal, tag, cap)
        .hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admit(table: &Table, id: usize) -> Result<Arc<Command>> {
        Ok(table.admit(&ExecRequest { command_id: id.to_string(), ..Default::default() })?.0)
    }

    #[test]
    fn running_commands_are_limited_and_the_first_to_finish_is_the_first_forgotten() {
        let table = Table::new(1 << 30);
        let commands: Vec<_> = (0..MAX_LIVE).map(|id| admit(&table, id).unwrap()).collect();
        let refusal = admit(&table, MAX_LIVE).err().unwrap();
        assert_eq!(Reason::of(&refusal), Some(Reason::GuestFull));
        commands.iter().rev().for_each(|command| table.retire(command));
        table.retire(&admit(&table, MAX_LIVE).unwrap());
        assert!(table.get("0").is_ok());
        assert!(table.get(&(MAX_LIVE - 1).to_string()).is_err());
    }

    #[test]
    fn a_guest_is_idle_once_only_its_templates_commands_run() {
        let table = Table::new(1 << 30);
        admit(&table, 0).unwrap();
        assert_eq!(table.idle_for(), None);
        table.forget_finished();
        let commands = [1, 2].map(|id| admit(&table, id).unwrap());
        table.note_exit(&commands[0]);
        assert_eq!(table.idle_for(), None);
        table.withdraw(&commands[1]);
        assert!(table.idle_for().is_some());
    }

    #[test]
    fn output_over_the_budget_is_taken_from_exited_commands_first() {
        let table = Table::new(8000 * MEMORY_SHARE);
        let commands = [0, 1].map(|id| admit(&table, id).unwrap());
        commands[1].update(|state| state.exit = Some(v1::Exit::default()));
        commands
            .iter()
            .for_each(|command| command.update(|state| state.output[0].append(&[0; 5000])));
        table.enforce_budget();
        let skipped = commands.map(|command| {
            let ring = &mut command.state.lock().output[0];
            ring.attach(1, 0);
            ring.read(1).unwrap().skipped
        });
        assert_eq!(skipped, [0, 3000]);
    }
}
