//! The disk server is this program again, in a process of its own. A process that served FUSE to
//! itself could not be killed while it waited for its own answer.

use std::{fs::File, process::Stdio};

use anyhow::{Context, Result, bail};
use coppice_disk::{Config, Server};
use coppice_proto::Link;
use tokio::{
    io::{AsyncReadExt, stdin},
    process::{Child, ChildStdin, Command},
    signal::unix::{SignalKind, signal},
};

use crate::{host, options::Options};

pub struct DiskProcess {
    child: Child,
    /// The child serves until this closes, as it does when the parent dies.
    lifeline: Option<ChildStdin>,
}

impl DiskProcess {
    pub async fn start(options: &Options) -> Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("coppiced").args(["disk-server", "--disk", &options.front_end().to_string()]);
        command.arg("--data-dir").arg(&options.data_dir);
        command.args(["--cache-size", &options.cache_size.as_u64().to_string()]);
        // In a group of its own, it outlasts Ctrl-C and can store what is being paused.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().context("starting the disk server")?;
        let mut announcement = child.stdout.take().context("the disk server has no output")?;
        if announcement.read_u8().await.is_err() {
            bail!("the disk server did not start ({})", child.wait().await?);
        }
        Ok(Self { lifeline: child.stdin.take(), child })
    }

    /// Safe to cancel.
    pub async fn died(&mut self) -> anyhow::Error {
        match self.child.wait().await {
            Ok(status) => anyhow::anyhow!("the disk server died ({status})"),
            Err(error) => error.into(),
        }
    }

    pub async fn stop(mut self) -> Result<()> {
        drop(self.lifeline);
        Ok(self.child.wait().await.map(drop)?)
    }
}

/// The child's side.
pub async fn run(options: &Options) -> Result<()> {
    // A service manager signals every process at once, and this one must stop last.
    let _ignored = signal(SignalKind::terminate())?;
    let cache = options.data_dir.join("cache");
    host::create_private_directory(&cache)?;
    // Waits for the server of a killed coppiced, which may still be on its way out.
    File::open(&cache)?.lock()?;

    let config = Config {
        socket: host::DISK_SOCKET.into(),
        mount: host::FILES.into(),
        cache,
        cache_bytes: options.cache_size.as_u64(),
        layer_store: Link::unix(host::SNAPSHOTD_SOCKET.into()),
        front_end: options.front_end(),
    };
    let server = Server::start(config).await.context("starting the disk server")?;
    println!("ready");
    Ok(server.run(async { drop(stdin().read_u8().await) }).await?)
}
