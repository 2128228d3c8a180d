//! What to run, and what came of it.

use std::{borrow::Cow, time::Duration};

use bytes::Bytes;

use crate::{time, v1};

/// A string converts to a script, and a `v1::ExecRequest` as it stands.
#[derive(Clone, Debug)]
#[must_use]
pub struct Command(pub(crate) v1::ExecRequest);

impl Command {
    /// A program and its arguments, with no shell between.
    pub fn argv(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(v1::ExecRequest { argv: argv.into_iter().map(Into::into).collect(), ..<_>::default() })
    }

    /// Run by `bash -c`, or by `sh -c` in an image without bash.
    pub fn script(script: impl Into<String>) -> Self {
        Self(v1::ExecRequest { script: script.into(), ..<_>::default() })
    }

    /// Replaces the random id. The same command with the same id runs only once in a sandbox.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.0.command_id = id.into();
        self
    }

    /// `name`, `uid`, or either with `:group`.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.0.user = user.into();
        self
    }

    pub fn directory(mut self, directory: impl Into<String>) -> Self {
        self.0.directory = directory.into();
        self
    }

    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.env.insert(name.into(), value.into());
        self
    }

    /// Kills the process tree after this much running time.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = Some(time::span(timeout));
        self
    }

    /// Its input. [`crate::Sandbox::exec`] takes any amount. [`crate::Sandbox::spawn`] sends it in
    /// one request, so write large input to [`crate::Execution::stdin`] there.
    pub fn stdin(mut self, input: impl Into<Bytes>) -> Self {
        self.0.stdin = input.into();
        self
    }

    /// Leaves its input open for [`crate::Execution::stdin`].
    pub fn keep_stdin_open(mut self) -> Self {
        self.0.keep_stdin_open = true;
        self
    }

    /// Keeps only the first and last bytes of stdout, and of stderr; each figure is at most 4 MiB.
    /// The exit tells how much there was.
    pub fn cap(mut self, head_bytes: u32, tail_bytes: u32) -> Self {
        self.0.cap = Some(v1::OutputCap { head_bytes, tail_bytes });
        self
    }

    /// Runs it on a terminal. All output is then stdout, and stdin stays open.
    pub fn terminal(mut self, columns: u32, rows: u32) -> Self {
        self.0.terminal = Some(v1::TerminalSize { columns, rows });
        self
    }
}

impl From<&str> for Command {
    fn from(script: &str) -> Self {
        Self::script(script)
    }
}

impl From<String> for Command {
    fn from(script: String) -> Self {
        Self::script(script)
    }
}

impl From<v1::ExecRequest> for Command {
    fn from(request: v1::ExecRequest) -> Self {
        Self(request)
    }
}

/// A finished command.
#[derive(Clone, Debug, Default)]
pub struct Output {
    pub stdout: Bytes,
    pub stderr: Bytes,
    /// The outcome and code, peak memory, and how many bytes each stream had in all.
    pub exit: v1::Exit,
    /// Bytes missing from `stdout` and `stderr`: those that [`Command::cap`] left out, those that
    /// the sandbox no longer kept, and those past [`Self::LIMIT`].
    pub skipped: u64,
}

impl Output {
    /// How much of each stream is collected. [`crate::Execution::next`] has no such limit.
    pub const LIMIT: usize = 128 << 20;

    pub fn success(&self) -> bool {
        self.exit.outcome() == v1::Outcome::Exited && self.exit.code == 0
    }

    /// Without the time spent paused.
    pub fn run_time(&self) -> Duration {
        time::duration(self.exit.run_time.unwrap_or_default())
    }

    /// How long it waited for its sandbox to wake.
    pub fn queued(&self) -> Duration {
        time::duration(self.exit.queued.unwrap_or_default())
    }

    /// Invalid UTF-8 is replaced.
    pub fn stdout_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stdout)
    }

    /// Invalid UTF-8 is replaced.
    pub fn stderr_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stderr)
    }
}
