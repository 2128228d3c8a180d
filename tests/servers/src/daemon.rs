use std::{
    fs::{self, File},
    net::{IpAddr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::Scratch;

const LONGEST_START: Duration = Duration::from_secs(180);
const SHOWN_LINES: usize = 25;

/// What the three servers have in common. Each dereferences to it.
pub struct Daemon {
    name: &'static str,
    process: Option<Child>,
    scratch: Scratch,
}

impl Daemon {
    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, process: None, scratch: Scratch::new(name) }
    }

    /// Sends SIGKILL, so that connections are reset and refused.
    pub fn kill(&mut self) {
        let mut process = self.process.take().expect("the server is not running");
        let _ = process.kill();
        self.scratch.set_server(None);
        let _ = process.wait();
    }

    /// Sends SIGSTOP, so that connections stay open and get no answer.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// What it has logged since it last started.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into()
    }

    pub(crate) fn directory(&self) -> &Path {
        self.scratch.path()
    }

    pub(crate) fn spawn(&mut self, command: &mut Command) {
        assert!(self.process.is_none(), "{} is still running", self.name);
        let log = File::create(self.log_path()).expect("creating the log");
        command.current_dir(self.directory()).stdin(Stdio::null());
        command.stdout(log.try_clone().expect("sharing the log")).stderr(log);
        let process = self.process.insert(command.spawn().expect("starting the server"));
        self.scratch.set_server(Some(process.id()));
    }

    pub(crate) fn wait_until(&mut self, mut is_ready: impl FnMut(&Self) -> bool) {
        let began = Instant::now();
        while !is_ready(self) {
            let ended = self.process.as_mut().and_then(|process| process.try_wait().ok()?);
            assert!(ended.is_none(), "{} ended before it was ready", self.name);
            assert!(began.elapsed() < LONGEST_START, "{} did not become ready", self.name);
            thread::sleep(Duration::from_millis(50));
        }
    }

    fn signal(&self, signal: Signal) {
        let process = self.process.as_ref().expect("the server is not running");
        kill(Pid::from_raw(process.id() as i32), signal).expect("signalling the server");
    }

    fn log_path(&self) -> PathBuf {
        self.directory().join("log")
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let shown = &lines[lines.len().saturating_sub(SHOWN_LINES)..];
            eprintln!("---- {}'s log ----\n{}", self.name, shown.join("\n"));
        }
        if self.process.is_some() {
            self.kill();
        }
    }
}

macro_rules! dereferences_to_daemon {
    ($server:ty) => {
        impl std::ops::Deref for $server {
            type Target = Daemon;

            fn deref(&self) -> &Daemon {
                &self.daemon
            }
        }

        impl std::ops::DerefMut for $server {
            fn deref_mut(&mut self) -> &mut Daemon {
                &mut self.daemon
            }
        }
    };
}
pub(crate) use dereferences_to_daemon;

/// Below the ports that the kernel hands out, so that nobody takes it while its server is down.
pub(crate) fn free_address(ip: IpAddr) -> SocketAddr {
    let bind = |_| TcpListener::bind((ip, rand::random_range(10_000..32_000))).ok();
    let listener = (0..100).find_map(bind).unwrap_or_else(|| panic!("cannot listen on {ip}"));
    listener.local_addr().expect("a bound address")
}

/// Its standard output, or else its standard error.
pub(crate) fn output(command: &mut Command) -> Result<String, String> {
    let output = command.stdin(Stdio::null()).output().map_err(|error| error.to_string())?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}
