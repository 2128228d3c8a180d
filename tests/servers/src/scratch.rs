use std::{
    fs,
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

/// Reads lines of a signal and a process id, of which the last counts, until its input ends.
const JANITOR: &str = r#"
    while read -r first second; do signal=$first pid=$second; done
    if [ -n "$pid" ] && kill -s "$signal" "$pid"; then
        timeout 30 tail --pid="$pid" -s 0.05 -f /dev/null || kill -KILL "$pid"
    fi
    # The server's children may write a little longer.
    for _ in 1 2 3; do rm -rf --one-file-system "$0" && exit; sleep 1; done
"#;

/// A server's directory. Another process stops the server and removes the directory, so that this
/// also happens for a shared server, which is never dropped, and when the tests are killed.
pub struct Scratch {
    path: PathBuf,
    janitor: Child,
}

impl Scratch {
    /// It is on the filesystem of the prepared data directories, whose layers are linked.
    pub fn new(name: &str) -> Self {
        let parent = crate::chosen_path("COPPICE_WORK_DIR", "target").join("tmp");
        fs::create_dir_all(&parent).expect("making the scratch directory");
        let directory = tempfile::Builder::new().prefix(&format!("{name}.")).tempdir_in(parent);
        let path = directory.expect("making a server's directory").keep();
        let janitor = Command::new("sh")
            .args(["-c", JANITOR])
            .arg(&path)
            .env_remove("pid")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("starting sh");
        Self { path, janitor }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Names the process to stop at the end.
    pub fn set_server(&mut self, pid: Option<u32>) {
        self.tell_janitor("TERM", pid);
    }

    /// Names the process to kill at the end.
    pub fn set_victim(&mut self, pid: u32) {
        self.tell_janitor("KILL", Some(pid));
    }

    fn tell_janitor(&mut self, signal: &str, pid: Option<u32>) {
        let input = self.janitor.stdin.as_mut().expect("stdin is piped");
        let pid = pid.map(|pid| pid.to_string()).unwrap_or_default();
        writeln!(input, "{signal} {pid}").expect("the janitor is gone");
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.janitor.wait();
    }
}
