//! A group rollout from nothing: start one, set it up, and run a command in 16 copies of it.

use std::{
    path::Path,
    process::{self, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use coppice_bench::{row::Row, samples::timed};
use futures::future::join_all;
use tokio::{io::AsyncWriteExt, process::Command};

use super::fork::{self, GROUP};
use crate::{
    host,
    losses::all_of,
    worker::{Bench, CannotRun, Cost},
    workload::Shell,
};

pub fn rows() -> Vec<Row> {
    let row = Row::new("rollout", format!("create, set up and fork to {GROUP}"));
    vec![row.beside("Docker", "rollout.docker")]
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let socket = bench.settings.docker.as_deref();
    let socket = socket.ok_or(CannotRun("no Docker engine was named with `--docker`"))?;
    let engine = Engine { socket, name: format!("coppice-bench-{}", process::id()) };
    let version = engine.call(&["version", "--format={{.Server.Version}}"]).await;
    let version = version.map_err(|_| CannotRun("the Docker engine does not answer"))?;
    bench.note("rollout", format!("Docker {}", version.trim()));

    let (base, tar) = (format!("{}:base", engine.name), host::assets().join("base.tar"));
    let tar = tar.display().to_string();
    engine.call(&["import", "-c", "USER user", "-c", "WORKDIR /home/user", &tar, &base]).await?;
    bench.create().await?.delete().await?;
    let round = async || {
        bench.settle().await;
        let own = on_coppice(bench).await?;
        bench.clear().await?;
        bench.settle().await;
        let reference = timed(engine.roll_out(bench, &base)).await;
        engine.clear().await?;
        Ok([own, reference?])
    };
    let outcome = bench.sample(["rollout", "rollout.docker"], Cost::High, round).await;
    outcome.and(engine.call(&["rmi", &base]).await.map(drop))
}

async fn on_coppice(bench: &Bench) -> Result<f64> {
    let began = Instant::now();
    let parent = bench.create_for_work().await?;
    bench.settings.workload.step(&parent).await?;
    let children = fork::ready(parent.fork(GROUP as u32).await?, began);
    Ok(all_of(GROUP, children).await?[GROUP - 1].0)
}

struct Engine<'a> {
    socket: &'a Path,
    /// Of this run's images, and the label on its containers.
    name: String,
}

struct Container<'a>(&'a Engine<'a>, String);

impl Engine<'_> {
    fn command(&self) -> Command {
        let mut docker = Command::new("docker");
        docker.arg(format!("--host=unix://{}", self.socket.display()));
        docker
    }

    async fn call(&self, arguments: &[&str]) -> Result<String> {
        host::run(self.command().args(arguments)).await
    }

    async fn start(&self, image: &str) -> Result<Container<'_>> {
        let run = ["run", "--detach", "--pull=never", "--network=none", "--label", &self.name];
        let id = self.call(&[&run[..], &[image, "sleep", "3600"]].concat()).await?;
        Ok(Container(self, id.trim().into()))
    }

    async fn roll_out(&self, bench: &Bench, base: &str) -> Result<()> {
        let (parent, image) = (self.start(base).await?, &format!("{}:task", self.name));
        bench.settings.workload.install(&parent).await?;
        bench.settings.workload.step(&parent).await?;
        self.call(&["commit", &parent.1, image]).await?;
        let children = (0..GROUP).map(async |_| self.start(image).await?.first_command().await);
        join_all(children).await.into_iter().collect()
    }

    async fn clear(&self) -> Result<()> {
        let filter = format!("--filter=label={}", self.name);
        let ids = self.call(&["ps", "--all", "--quiet", &filter]).await?;
        if !ids.is_empty() {
            host::run(self.command().args(["rm", "--force"]).args(ids.lines())).await?;
        }
        self.call(&["rmi", "--force", &format!("{}:task", self.name)]).await.map(drop)
    }
}

impl Shell for Container<'_> {
    async fn run(&self, argv: &[&str], input: Vec<u8>) -> Result<()> {
        let mut exec = self.0.command();
        exec.args(["exec", "--interactive", &self.1]).args(argv).kill_on_drop(true);
        let mut exec = exec.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
        exec.stdin.take().context("no pipe")?.write_all(&input).await?;
        ensure!(exec.wait().await?.success(), "a container's command failed");
        Ok(())
    }
}
