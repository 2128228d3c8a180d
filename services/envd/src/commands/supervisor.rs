//! The task that owns a command, from its launch until the last of its processes is gone.

use std::{
    future::pending, os::unix::process::ExitStatusExt, process::ExitStatus, sync::Arc,
    time::Duration,
};

use coppice_proto::{
    time,
    v1::{ExecRequest, Exit, Outcome},
};
use futures::future::join_all;
use nix::errno::Errno;
use tokio::{
    sync::{OwnedMutexGuard, oneshot},
    time::{sleep, timeout},
};

use super::{
    Shared,
    cgroup::Cgroup,
    command::{Command, STDOUT},
    cooling::{self, Cooling},
    input::Input,
    launch::{Launched, launch},
    output::Ring,
    pump::Pump,
};
use crate::{blocking, metrics};

pub fn start(shared: Arc<Shared>, command: Arc<Command>, request: ExecRequest) {
    // Taken now, so that no `WriteStdin` gets ahead of the request's own input.
    let input = command.input.clone().try_lock_owned().expect("nobody else has seen the command");
    tokio::spawn(async move {
        let launcher = shared.clone();
        match blocking(move || Ok((launch(&launcher, &request)?, request))).await {
            Ok((launched, request)) => {
                Supervisor { shared, command }.run(launched, request, input).await
            }
            Err(refusal) => {
                shared.table.withdraw(&command);
                command.update(|state| state.start = Some(Err(refusal)));
            }
        }
    });
}

struct Supervisor {
    shared: Arc<Shared>,
    command: Arc<Command>,
}

impl Supervisor {
    async fn run(
        self,
        launched: Launched,
        request: ExecRequest,
        mut input: OwnedMutexGuard<Input>,
    ) {
        let (shared, command) = (&self.shared, &self.command);
        let Launched { pid, status, cgroup, stdio, argv, directory, at } = launched;
        let ExecRequest { env, stdin, keep_stdin_open, timeout, .. } = request;
        let pump = |(stream, pipe)| Pump { table: &shared.table, command, stream, pipe };
        let pumps: Vec<_> = stdio.outputs.into_iter().enumerate().map(pump).collect();
        let program = format!("{:.256}", argv[0]);
        shared.guest.log.info(format!("command {} started: {program}", command.id));
        command.update(|state| {
            state.start = Some(Ok(pid.unwrap_or(0)));
            state.cgroup = Some(cgroup.clone());
            state.terminal = command.has_terminal.then(|| pumps[STDOUT].pipe.clone());
            (state.argv, state.env, state.directory) = (argv, env, directory.display().to_string());
        });

        input.pipe = stdio.input;
        let feed = async move {
            // A command is free to leave its input unread.
            let close = !keep_stdin_open && !command.has_terminal;
            let _ = input.write(command, None, &stdin, close).await;
        };
        let mut cooling = Cooling::new(&shared.climate, cgroup.clone());
        let serve = async {
            let pumping = join_all(pumps.iter().map(Pump::run));
            tokio::join!(feed, pumping, self.sample_metrics(), cooling.keep_on());
            pending().await
        };
        let exit = tokio::select! {
            biased;
            exit = wait(command, status, &cgroup, timeout.map(time::duration)) => exit,
            exit = serve => exit,
        };
        let exit = match (pid, pumps.last()) {
            (Err(error), Some(stderr)) => not_runnable(stderr, &program, error),
            _ => exit,
        };
        drop(stdio.peer);
        pumps.into_iter().for_each(Pump::finish);
        let run_time = Some(time::span(at.elapsed()));
        let peak_memory_bytes = cgroup.peak_memory();
        self.finish(Exit { run_time, peak_memory_bytes, ..exit });

        command.input.lock().await.pipe = None;
        let emptied = tokio::select! {
            biased;
            emptied = cgroup.emptied() => emptied,
            () = cooling.keep_on() => return,
        };
        shared.table.retire(command);
        command.update(|state| state.cgroup = None);
        if emptied.is_ok() {
            shared.cgroups.give_back(cgroup);
        }
        if peak_memory_bytes >= cooling::LEAST_BYTES {
            // The table alone decides how long the command's output is kept.
            drop(self.command);
            cooling.finish().await;
        }
    }

    fn finish(&self, exit: Exit) {
        let Self { shared, command } = self;
        let (id, code) = (&command.id, exit.code);
        match exit.outcome() {
            Outcome::TimedOut => shared.guest.log.warn(format!("command {id} timed out")),
            Outcome::OutOfMemory => {
                shared.guest.log.warn(format!("command {id} ran out of memory"))
            }
            _ => shared.guest.log.info(format!("command {id} ended with code {code}")),
        }
        shared.table.note_exit(command);
        command.update(|state| {
            let [stdout_bytes, stderr_bytes] = state.output.each_mut().map(Ring::close);
            state.exit = Some(Exit { stdout_bytes, stderr_bytes, ..exit });
            (state.argv, state.env, state.terminal) = Default::default();
        });
    }

    /// Only running commands cause samples, so that an idle guest sleeps.
    async fn sample_metrics(&self) {
        loop {
            sleep(metrics::INTERVAL).await;
            self.shared.guest.metrics.sample_if_due();
        }
    }
}

/// Waits for the main process. The limit runs on the monotonic clock, which skips pauses.
async fn wait(
    command: &Command,
    mut status: oneshot::Receiver<ExitStatus>,
    cgroup: &Cgroup,
    limit: Option<Duration>,
) -> Exit {
    let (status, timed_out) = match timeout(limit.unwrap_or(Duration::MAX), &mut status).await {
        Ok(status) => (status, false),
        Err(_) => {
            let _ = command.send(libc::SIGKILL);
            let _ = cgroup.emptied().await;
            (status.await, true)
        }
    };
    let status = status.expect("the reaper answers everyone who waits");
    let signal = status.signal().unwrap_or(0);
    let code = status.code().unwrap_or(128 + signal);
    let outcome = match signal {
        libc::SIGKILL if timed_out => Outcome::TimedOut,
        _ if code != 0 && cgroup.ran_out_of_memory() => Outcome::OutOfMemory,
        0 => Outcome::Exited,
        _ => Outcome::Signalled,
    };
    Exit { outcome: outcome.into(), code, signal, ..Exit::default() }
}

/// Reports it as a shell would.
fn not_runnable(stderr: &Pump, program: &str, error: Errno) -> Exit {
    stderr.keep(format!("{program}: {}\n", error.desc()).as_bytes());
    let code = if error == Errno::ENOENT { 127 } else { 126 };
    Exit { outcome: Outcome::Exited.into(), code, ..Exit::default() }
}
