//! From a request to a process: user, directory, environment and program.

use std::{
    collections::BTreeMap,
    ffi::CString,
    fs,
    os::{fd::AsFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    process::ExitStatus,
    sync::Arc,
    time::Instant,
};

use coppice_proto::v1::ExecRequest;
use nix::errno::Errno;
use tokio::sync::oneshot;
use tonic::Result;

use super::{
    Shared,
    cgroup::Cgroup,
    output::KEPT_BYTES,
    spawn::{Failure, Program, spawn},
    stdio::{self, Stdio},
};
use crate::{
    accounts::{Accounts, User},
    errors::{Explain, invalid},
    files::paths,
    identity::Identity,
};

const MAX_NAME_BYTES: usize = 128;
/// The kernel's limit on one argument or variable, with its closing NUL.
const MAX_STRING_BYTES: usize = 128 << 10;
const BASH: [&str; 3] = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"];
const SH: [&str; 2] = ["/bin/sh", "/usr/bin/sh"];

pub struct Launched {
    /// The pid, or why the program cannot run.
    pub pid: Result<u32, Errno>,
    pub status: oneshot::Receiver<ExitStatus>,
    pub cgroup: Arc<Cgroup>,
    pub stdio: Stdio,
    pub argv: Vec<String>,
    pub directory: PathBuf,
    pub at: Instant,
}

pub fn validate(request: &ExecRequest) -> Result<()> {
    if request.argv.is_empty() == request.script.is_empty() {
        return Err(invalid("give either argv or script"));
    }
    if request.command_id.len().max(request.tag.len()) > MAX_NAME_BYTES {
        return Err(invalid(format!("a command's id and tag are at most {MAX_NAME_BYTES} bytes")));
    }
    if let Some(name) = request.env.keys().find(|name| name.is_empty() || name.contains('=')) {
        return Err(invalid(format!("\"{name:.64}\" cannot name an environment variable")));
    }
    if request.timeout.is_some_and(|timeout| timeout.seconds < 0 || timeout.nanos < 0) {
        return Err(invalid("the timeout is negative"));
    }
    if request.cap.is_some_and(|cap| cap.head_bytes.max(cap.tail_bytes) as usize > KEPT_BYTES) {
        return Err(invalid("a cap's head and tail are at most 4 MiB each"));
    }
    request.terminal.map(stdio::window).transpose().map(drop)
}

/// May wait for the disk.
pub fn launch(shared: &Shared, request: &ExecRequest) -> Result<Launched> {
    let identity = shared.guest.identity.get();
    let user = Accounts::load().user(identity.user(&request.user))?;
    let directory = directory(&request.directory, &identity, &user)?;
    let env = environment(request, &identity, &user);
    let argv = argv(request);
    let (stdio, ends) = stdio::open(request, &user).or_status("opening the command's stdio")?;
    let program = Program {
        candidates: c_strings(candidates(&argv[0], env.get("PATH").unwrap_or(&"")))?,
        argv: c_strings(argv.iter().cloned())?,
        env: c_strings(env.iter().map(|(name, value)| format!("{name}={value}")))?,
        directory: c_string(directory.as_os_str().as_bytes().into())?,
        user: &user,
        stdio: ends,
        terminal: request.terminal.is_some(),
    };
    let cgroup = shared.cgroups.take().or_status("making the command's cgroup")?;
    let (cell, status) = shared.reaper.expect();
    let at = Instant::now();
    let pid = match spawn(&program, cgroup.directory.as_fd(), &cell) {
        Ok(pid) => Ok(pid),
        Err(Failure::Exec(error)) => Err(error),
        Err(Failure::Setup(error)) => return Err(error).or_status("starting a process"),
    };
    Ok(Launched { pid, status, cgroup, stdio, argv, directory, at })
}

fn directory(requested: &str, identity: &Identity, user: &User) -> Result<PathBuf> {
    let named = if requested.is_empty() { &identity.directory } else { requested };
    let directory = paths::resolve(named, &user.home)?;
    match directory.is_dir() {
        true => Ok(directory),
        false if named.is_empty() => Ok("/".into()),
        // Docker makes an image's working directory too.
        false if requested.is_empty() => {
            fs::create_dir_all(&directory).at(&directory).map(|()| directory)
        }
        false => Err(invalid(format!("the directory {} does not exist", directory.display()))),
    }
}

fn environment<'a>(
    request: &'a ExecRequest,
    identity: &'a Identity,
    user: &'a User,
) -> BTreeMap<&'a str, &'a str> {
    let home = user.home.to_str().unwrap_or("/");
    let mut env = BTreeMap::from([("HOME", home), ("USER", &user.name), ("LOGNAME", &user.name)]);
    if request.terminal.is_some() {
        env.insert("TERM", "xterm-256color");
    }
    let chosen = identity.env.iter().chain(&request.env);
    env.extend(chosen.map(|(name, value)| (name.as_str(), value.as_str())));
    env
}

fn argv(request: &ExecRequest) -> Vec<String> {
    if request.script.is_empty() {
        return request.argv.clone();
    }
    let shell = BASH.into_iter().chain(SH).find(|shell| Path::new(shell).exists()).unwrap_or("sh");
    vec![shell.into(), "-c".into(), request.script.clone()]
}

fn candidates(program: &str, search_path: &str) -> Vec<String> {
    if program.is_empty() || program.contains('/') {
        return vec![program.into()];
    }
    let directories = search_path.split(':').map(|part| if part.is_empty() { "." } else { part });
    directories.map(|directory| format!("{directory}/{program}")).collect()
}

fn c_strings(strings: impl IntoIterator<Item = String>) -> Result<Vec<CString>> {
    strings.into_iter().map(|string| c_string(string.into())).collect()
}

fn c_string(bytes: Vec<u8>) -> Result<CString> {
    if bytes.len() >= MAX_STRING_BYTES {
        return Err(invalid(
            "a script, argument or variable must be under 128 KiB; use stdin or a file",
        ));
    }
    CString::new(bytes).map_err(|_| invalid("a script, argument or variable holds a NUL byte"))
}
