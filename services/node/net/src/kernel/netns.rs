//! A network namespace belongs to a thread, and a socket stays in the one where it was made. So
//! any thread can step in, make a socket and step out, and no namespace needs a thread of its own.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sched::{CloneFlags, setns, unshare};

use crate::{Error, Result};

pub struct Netns(pub(super) File);

impl Netns {
    /// Runs `furnish` inside a new namespace.
    pub fn create<T>(furnish: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let failed = Error::trying("make a network namespace");
        let _visit = Visit::begin(|| unshare(CloneFlags::CLONE_NEWNET)).map_err(&failed)?;
        Ok((Self::current().map_err(failed)?, furnish()?))
    }

    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _visit = Visit::begin(|| setns(self, CloneFlags::CLONE_NEWNET))?;
        work()
    }

    fn current() -> io::Result<Self> {
        File::open("/proc/thread-self/ns/net").map(Self)
    }
}

impl AsFd for Netns {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Brings the thread home, even from a panic.
struct Visit {
    home: Netns,
}

impl Visit {
    fn begin(leave: impl FnOnce() -> nix::Result<()>) -> io::Result<Self> {
        let home = Netns::current()?;
        leave()?;
        Ok(Self { home })
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        if let Err(error) = setns(&self.home, CloneFlags::CLONE_NEWNET) {
            // This thread would go on to make other sandboxes' sockets in the wrong namespace.
            tracing::error!(%error, "a thread cannot leave a sandbox's network namespace");
            std::process::abort();
        }
    }
}
