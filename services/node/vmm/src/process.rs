//! A hypervisor's process, which outlives neither its owner nor the program that started it.

use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::net::unix::pipe;
use tokio::sync::watch;

use crate::console::Console;
use crate::error::{Context, Error, Result, needs};

/// Missing from `libc`.
const F_SETSIG: libc::c_int = 10;
/// How long a process that broke its connection gets to end, so that its output can explain why.
const LAST_OUTPUT_DEADLINE: Duration = Duration::from_secs(5);

pub struct Process {
    child: Reaped,
    pidfd: AsyncFd<OwnedFd>,
    pub console: watch::Receiver<Console>,
}

/// Kills and waits when dropped.
struct Reaped(Child);

impl Drop for Reaped {
    fn drop(&mut self) {
        if let Err(error) = self.0.kill().and_then(|()| self.0.wait()) {
            tracing::warn!(pid = self.0.id(), %error, "cannot end a hypervisor");
        }
    }
}

impl Process {
    /// Blocks until the program runs. It inherits the calling thread's namespaces.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let (input, lifeline) = io::pipe().context("make a pipe")?;
        let (output, printer) = io::pipe().context("make a pipe")?;
        command
            .env_clear()
            // Ctrl-C at a terminal is for the node, which has guests to save first.
            .process_group(0)
            .stdin(input.try_clone().context("share a pipe")?)
            .stdout(printer.try_clone().context("share a pipe")?)
            .stderr(printer);
        let spawned = command.spawn().at("start", command.get_program().as_ref());
        let child = Reaped(spawned.map_err(needs("CAP_SETUID and CAP_SETGID"))?);
        let pid = child.0.id() as libc::pid_t;
        kill_on_hangup(&input, pid).context("tie the hypervisor's life to ours")?;
        let pidfd = open_pidfd(pid).context("watch the hypervisor")?;
        let output = pipe::Receiver::from_owned_fd(output.into()).context("read the console")?;
        Ok(Self { child, pidfd, console: Console::drain(output, lifeline) })
    }

    pub fn id(&self) -> u32 {
        self.child.0.id()
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.0.try_wait().ok().flatten()
    }

    /// Cancel-safe, and answers again at once when asked again.
    pub async fn ended(&mut self) -> Option<ExitStatus> {
        // This fails only while the runtime shuts down.
        let _ = self.pidfd.readable().await;
        self.status()
    }

    pub async fn kill(&mut self) {
        if self.child.0.kill().is_ok() {
            self.ended().await;
        }
    }

    /// Waits for the process and its output to end, and reports both.
    pub async fn obituary(&mut self, during: &'static str) -> Error {
        let status = self.ended().await.map_or("unknown status".into(), |s| s.to_string());
        while self.console.changed().await.is_ok() {}
        Error::Ended { during, status, output: self.console.borrow().tail() }
    }

    /// Replaces a missed deadline or a broken connection by what the process had to say.
    pub async fn explain<T>(
        &mut self,
        during: &'static str,
        deadline: Duration,
        outcome: Option<Result<T>>,
    ) -> Result<T> {
        match outcome {
            None => Err(Error::Deadline { during, deadline, output: self.console.borrow().tail() }),
            Some(Err(broken @ Error::Connection(_))) => {
                let obituary = tokio::time::timeout(LAST_OUTPUT_DEADLINE, self.obituary(during));
                Err(obituary.await.unwrap_or(broken))
            }
            Some(outcome) => outcome,
        }
    }
}

/// Has the kernel kill `pid` when the pipe's last writer closes, as it does when we die.
/// `PR_SET_PDEATHSIG` would not do: it follows one thread, and a change of uid clears it.
fn kill_on_hangup(pipe: &PipeReader, pid: libc::pid_t) -> io::Result<()> {
    let settings =
        [(libc::F_SETOWN, pid), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)];
    for (command, value) in settings {
        // SAFETY: the descriptor is open, and each of these commands takes a plain integer.
        if unsafe { libc::fcntl(pipe.as_raw_fd(), command, value) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// Becomes readable when the process ends.
fn open_pidfd(pid: libc::pid_t) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the call takes only integers.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it, and an `OwnedFd`
    // keeps it open for as long as it is registered.
    Ok(unsafe { AsyncFd::register(OwnedFd::from_raw_fd(fd as libc::c_int)) }?)
}
