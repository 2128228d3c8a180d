use std::{
    io::{self, Write},
    process,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use crate::log::Log;

const LONGEST_TEST: Duration = Duration::from_secs(600);

/// Lives as long as a test. Ends the run if the test hangs, and leaves the server's log in the
/// test's output, which libtest shows if it failed.
pub(crate) struct Watchdog {
    log: Option<Log>,
    _alive: Sender<()>,
}

impl Watchdog {
    pub(crate) fn start(log: Log) -> Self {
        let test = thread::current().name().unwrap_or("a test").to_owned();
        let (alive, ended) = mpsc::channel();
        let watched = log.clone();
        thread::spawn(move || {
            if ended.recv_timeout(LONGEST_TEST) == Err(RecvTimeoutError::Timeout) {
                // Not `eprintln`, which libtest would capture and never show.
                let _ = writeln!(io::stderr(), "{}{test} hangs", watched.tail());
                process::exit(101);
            }
        });
        Self { log: Some(log), _alive: alive }
    }

    /// For programs that show their own logs when a test fails.
    pub(crate) fn only_for_hangs(log: Log) -> Self {
        let mut watchdog = Self::start(log);
        watchdog.log = None;
        watchdog
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some(log) = &self.log {
            eprint!("{}", log.tail());
        }
    }
}
