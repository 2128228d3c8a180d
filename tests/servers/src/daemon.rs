use std::{
    fs::{self, File},
    net::{IpAddr, SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, setsid},
};

use crate::Scratch;

const PATIENCE: Duration = Duration::from_secs(180);
const SHOWN_LINES: usize = 25;
const ETCD_CHATTER: &str = r#"{"level":"info","ts""#;

/// A server's process, directory and log. Each of the three servers dereferences to one.
pub struct Daemon {
    name: String,
    process: Option<Child>,
    log_start: usize,
    scratch: Scratch,
}

impl Daemon {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), process: None, log_start: 0, scratch: Scratch::new(name) }
    }

    /// Sends SIGKILL, so that connections are reset and refused.
    pub fn kill(&mut self) {
        let mut process = self.process.take().expect("the server is not running");
        let _ = process.kill();
        self.scratch.set_server(None);
        let _ = process.wait();
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        let began = Instant::now();
        while self.is_running() {
            assert!(began.elapsed() < PATIENCE, "{} did not stop", self.name);
            thread::sleep(Duration::from_millis(20));
        }
        self.scratch.set_server(None);
        let status = self.process.take().and_then(|mut process| process.wait().ok());
        assert!(status.is_some_and(|it| it.success()), "{} ended with {status:?}", self.name);
    }

    /// Sends SIGSTOP, so that connections stay open and get no answer.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| matches!(process.try_wait(), Ok(None)))
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the server is not running").id()
    }

    /// What it has logged since it last started.
    pub fn log(&self) -> String {
        let log = fs::read(self.log_path()).unwrap_or_default();
        String::from_utf8_lossy(&log[self.log_start..]).into()
    }

    /// The file with the output of all its lives.
    pub fn log_path(&self) -> PathBuf {
        self.directory().join("log")
    }

    pub fn directory(&self) -> &Path {
        self.scratch.path()
    }

    /// Runs it in its directory.
    pub fn spawn(&mut self, command: &mut Command) {
        assert!(self.process.is_none(), "{} is still running", self.name);
        let log = File::options().create(true).append(true).open(self.log_path());
        let log = log.expect("opening the log");
        self.log_start = log.metadata().map_or(0, |file| file.len() as usize);
        command.current_dir(self.directory()).stdin(Stdio::null());
        command.stdout(log.try_clone().expect("sharing the log")).stderr(log);
        // Linux shares the CPUs out by session, so as on a machine of its own, it is not starved.
        // SAFETY: `setsid` is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
        let process = self.process.insert(command.spawn().expect("starting the server"));
        self.scratch.set_victim(process.id());
    }

    pub fn wait_until(&mut self, mut is_ready: impl FnMut(&Self) -> bool) {
        let began = Instant::now();
        while !is_ready(self) {
            assert!(self.is_running(), "{} ended before it was ready", self.name);
            assert!(began.elapsed() < PATIENCE, "{} did not become ready", self.name);
            thread::sleep(Duration::from_millis(50));
        }
    }

    pub(crate) fn copy_data(&self, seed: Option<&Path>, flags: &str) {
        if let Some(seed) = seed {
            let mut copy = Command::new("cp");
            output(copy.arg(flags).arg(seed).arg(self.directory().join("data"))).expect("copying");
        }
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).expect("signalling the server");
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> =
                log.lines().filter(|line| !line.starts_with(ETCD_CHATTER)).collect();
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
pub fn free_address(ip: IpAddr) -> SocketAddr {
    let bind = |_| TcpListener::bind((ip, rand::random_range(10_000..32_000))).ok();
    let listener = (0..100).find_map(bind).unwrap_or_else(|| panic!("cannot listen on {ip}"));
    listener.local_addr().expect("a bound address")
}

/// Its standard output, or else its standard error.
pub fn output(command: &mut Command) -> Result<String, String> {
    let output = command.stdin(Stdio::null()).output().map_err(|error| error.to_string())?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}
