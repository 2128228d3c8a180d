//! Process 1's duty: collects every child, orphans included, and tells whoever waits for one.

use std::{
    io,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    sync::{
        Arc,
        atomic::{AtomicI32, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

#[derive(Default)]
pub struct Reaper {
    waiting: Mutex<Vec<(Arc<AtomicI32>, oneshot::Sender<ExitStatus>)>>,
}

impl Reaper {
    pub fn start() -> io::Result<Arc<Self>> {
        let mut deaths = signal(SignalKind::child())?;
        let reaper = Arc::new(Self::default());
        let collector = reaper.clone();
        tokio::spawn(async move {
            while deaths.recv().await.is_some() {
                collector.collect();
            }
        });
        Ok(reaper)
    }

    /// Waits for a child yet to be made. The kernel must write its pid to the returned cell before
    /// it runs, so that even the quickest exit finds its owner.
    pub fn expect(&self) -> (Arc<AtomicI32>, oneshot::Receiver<ExitStatus>) {
        let pid = Arc::new(AtomicI32::new(0));
        let (sender, receiver) = oneshot::channel();
        let mut waiting = self.waiting.lock();
        waiting.retain(|(_, sender)| !sender.is_closed());
        waiting.push((pid.clone(), sender));
        (pid, receiver)
    }

    fn collect(&self) {
        loop {
            let mut status = 0;
            // SAFETY: `status` is a place for the result. nix's wrapper fails on real-time signals.
            let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::__WALL) };
            if pid <= 0 {
                return;
            }
            // A child that asked to be traced reports its stops too.
            if libc::WIFSTOPPED(status) {
                continue;
            }
            let mut waiting = self.waiting.lock();
            if let Some(at) =
                waiting.iter().position(|(cell, _)| cell.load(Ordering::Acquire) == pid)
            {
                let _ = waiting.swap_remove(at).1.send(ExitStatus::from_raw(status));
            }
        }
    }
}
