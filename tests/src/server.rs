use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use coppice_client::{Client, ClientEnv, Settings};
use coppice_test_servers::Scratch;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{Footprint, PATIENCE, Shared, log::Log, paths, watchdog::Watchdog};

/// A real `coppiced` on free loopback ports, with a data directory of its own and `base` ready.
pub struct Server {
    process: Option<Child>,
    flags: Vec<String>,
    environment: Vec<(String, String)>,
    watchdog: Option<Watchdog>,
    scratch: Scratch,
}

impl Server {
    /// Starts a private server with no pools, unless `flags` ask for them. It is started from the
    /// calling thread, and so in that thread's network namespace.
    pub fn start(flags: &[&str]) -> Self {
        Self::start_with_variables(flags, &[])
    }

    pub fn start_with_variables(flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let environment =
            variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let scratch = Scratch::new("server");
        let flags = flags.iter().map(|&flag| flag.into()).collect();
        let mut server = Self { process: None, flags, environment, watchdog: None, scratch };
        let copied =
            configured(paths::root().join("scripts/data-dir")).arg(server.data_dir()).output();
        let copied = copied.expect("running scripts/data-dir");
        assert!(copied.status.success(), "{}", String::from_utf8_lossy(&copied.stderr));
        server.watchdog = Some(Watchdog::start(server.log_from_now()));
        server.start_again();
        server
    }

    /// The server that most tests use, through [`crate::tenant`].
    pub fn shared() -> &'static Shared {
        Shared::get()
    }

    /// For one that outlives any single test's deadline.
    pub(crate) fn unwatched(mut self) -> Self {
        self.watchdog = None;
        self
    }

    /// A `coppiced` command line for this server's data directory.
    pub fn command(&self) -> Command {
        let mut command = configured(paths::program("coppiced"));
        command
            .env("COPPICE_DATA_DIR", self.data_dir())
            .env("COPPICE_LISTEN", "127.0.0.1:0")
            .env("COPPICE_SPARE_VMS", "0")
            .env("COPPICE_WARM_GUESTS", "0")
            .envs(self.environment.iter().cloned())
            .args(&self.flags);
        command
    }

    /// Starts it after [`Self::stop`] or [`Self::kill`]. Its ports change, so take new clients.
    pub fn start_again(&mut self) {
        assert!(self.process.is_none(), "coppiced is still running");
        let log = File::options().create(true).append(true).open(self.log_path());
        let mut command = self.command();
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.expect("opening the log"));
        let process = self.process.insert(command.spawn().expect("starting coppiced"));
        self.scratch.set_server(Some(process.id()));
        let stdout = BufReader::new(process.stdout.as_mut().expect("stdout is piped"));
        let ready = stdout.lines().map_while(Result::ok).any(|line| line == "coppiced: ready");
        assert!(ready, "coppiced ended before it was ready");
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub fn stop(&mut self) {
        let status = self.end(Signal::SIGTERM);
        assert!(status.success(), "coppiced ended with {status}");
    }

    /// Sends SIGKILL.
    pub fn kill(&mut self) {
        self.end(Signal::SIGKILL);
    }

    pub fn restart(&mut self) {
        self.stop();
        self.start_again();
    }

    /// A client with the administrator's key of tenant `default`.
    pub async fn client(&self) -> Client {
        Client::connect_with(&self.settings()).await.expect("connecting to coppiced")
    }

    pub fn url(&self) -> String {
        self.settings().url
    }

    /// What its `client.env` holds, for the environment of a client program.
    pub fn variables(&self) -> Vec<(String, String)> {
        self.client_env().variables().to_vec()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.scratch.path().join("data")
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("coppiced is not running").id()
    }

    /// What it holds on the host now.
    pub fn footprint(&self) -> Footprint {
        Footprint::of(self.pid(), &self.data_dir())
    }

    /// All that it has logged.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log_path()).unwrap_or_default()).into()
    }

    pub(crate) fn log_from_now(&self) -> Log {
        Log::from_now([("coppiced".into(), self.log_path())])
    }

    fn log_path(&self) -> PathBuf {
        self.scratch.path().join("log")
    }

    fn settings(&self) -> Settings {
        self.client_env().settings().expect("client.env")
    }

    fn client_env(&self) -> ClientEnv {
        ClientEnv::read(&self.data_dir().join("client.env")).expect("client.env")
    }

    fn end(&mut self, signal: Signal) -> ExitStatus {
        let mut process = self.process.take().expect("coppiced is not running");
        let _ = kill(Pid::from_raw(process.id() as i32), signal);
        let began = Instant::now();
        while matches!(process.try_wait(), Ok(None)) && began.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(20));
        }
        let _ = process.kill();
        self.scratch.set_server(None);
        process.wait().expect("waiting for coppiced")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.process.is_some() {
            self.end(Signal::SIGTERM);
        }
    }
}

/// A program that sees the harness's choice of programs, assets and hypervisor.
fn configured(program: PathBuf) -> Command {
    let mut command = Command::new(program);
    command
        .current_dir(paths::root())
        .env("COPPICE_ASSETS", paths::assets())
        .env("COPPICE_HYPERVISOR", paths::hypervisor())
        .env("COPPICE_DISK", paths::disk_front_end())
        .env("NO_COLOR", "1");
    command
}
