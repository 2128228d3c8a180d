//! `doctor`: tries each step from the settings to a running command, and stops at the first failure.

use std::{
    env,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_client::{Client, Command, Error, Reason, Settings, time, v1};
use tokio::{process, time::timeout};

use crate::text;

const ANSWER_DEADLINE: Duration = Duration::from_secs(10);
/// An emulated guest that has to boot is slow.
const SANDBOX_DEADLINE: Duration = Duration::from_secs(180);

pub async fn run() -> Result<i32> {
    let settings = match Settings::from_env() {
        Ok(settings) => settings,
        Err(error) => {
            text::line(format_args!("FAILED  settings: {error}"))?;
            return check_this_machine().await;
        }
    };
    let url = &settings.url;
    let ask = async {
        let client = Client::connect(url, &settings.api_key).await?;
        Ok((client.describe().await?, client))
    };
    let silent = || Err(Error::Unreachable(format!("{url}: no answer in {ANSWER_DEADLINE:?}")));
    let (description, client) = match timeout(ANSWER_DEADLINE, ask).await.unwrap_or(silent()) {
        Ok(answer) => answer,
        Err(error @ Error::Unreachable(_)) => {
            failed("server", error, "start coppiced (`make serve`), or correct COPPICE_URL")?;
            return check_this_machine().await;
        }
        Err(error) if error.reason() == Some(Reason::Unauthenticated) => {
            text::line(format_args!("ok      server: {url}"))?;
            let remedy = "set COPPICE_API_KEY to a key from `coppice key create`; on the server's \
                machine, unset it to use client.env, whose key coppiced renews when it starts";
            return failed("key", error, remedy);
        }
        Err(error @ Error::Settings(_)) => {
            return failed("settings", error, "correct it, or run `eval \"$(coppice env)\"`");
        }
        Err(error @ Error::Server { .. }) => return failed("server", error, READ_THE_LOG),
        Err(error) => {
            let remedy = "check that COPPICE_URL is coppiced's --listen address, not an E2B one";
            return failed("server", error, remedy);
        }
    };
    text::line(format_args!("ok      server: {url}, version {}", description.version))?;
    text::line(format_args!("ok      key: tenant {}", description.tenant))?;
    if description.nodes.is_empty() {
        return failed("nodes", "the server has none", READ_THE_LOG);
    }
    description.nodes.iter().try_for_each(show_node)?;

    let late = || Err(anyhow!("no result in {SANDBOX_DEADLINE:?}"));
    match timeout(SANDBOX_DEADLINE, try_sandbox(&client)).await.unwrap_or_else(|_| late()) {
        Ok(took) => text::line(format_args!("ok      sandbox: ran a command in {took:.0?}"))?,
        Err(error) => return failed("sandbox", format_args!("{error:#}"), remedy(&error)),
    }
    Ok(0)
}

const READ_THE_LOG: &str = "read coppiced's log, and run `coppiced check` on its machine";

fn remedy(error: &anyhow::Error) -> &'static str {
    match error.downcast_ref().and_then(Error::reason) {
        Some(Reason::SnapshotNotFound) => "run `coppice import base.tar base --shared --user user`",
        Some(Reason::NoCapacity) => "pause or delete some of the sandboxes in `coppice ls`",
        _ => READ_THE_LOG,
    }
}

fn failed(step: &str, cause: impl std::fmt::Display, remedy: &str) -> Result<i32> {
    text::line(format_args!("FAILED  {step}: {cause}"))?;
    text::line(format_args!("        Remedy: {remedy}."))?;
    Ok(1)
}

fn show_node(node: &v1::NodeInfo) -> std::io::Result<()> {
    let v1::NodeInfo { id, hypervisor, hypervisor_version, disk_front_end, room, .. } = node;
    text::line(format_args!(
        "ok      node {id}: {hypervisor} {hypervisor_version}, {disk_front_end} disks, {} running, \
         room for {room}",
        node.running_sandboxes
    ))?;
    text::line(format_args!("        Why {hypervisor}: {}", node.hypervisor_reason))?;
    if hypervisor == "qemu" {
        text::line("        Emulation is slower than Firecracker, and is no security boundary.")?;
    }
    Ok(())
}

async fn try_sandbox(client: &Client) -> Result<Duration> {
    // The timeout clears it away if this program is stopped first.
    let options =
        v1::SandboxOptions { timeout: Some(time::span(SANDBOX_DEADLINE)), ..<_>::default() };
    let request = v1::CreateRequest { options: Some(options), ..<_>::default() };
    let began = Instant::now();
    let sandbox = client.create_with(request).await.context("starting `base`")?;
    let output = sandbox.exec(Command::argv(["echo", "ready"])).await;
    let took = began.elapsed();
    let deleted = sandbox.delete().await;
    let output = output.context("running a command")?;
    let (code, stderr) = (output.exit.code, output.stderr_text());
    ensure!(output.stdout == "ready\n", "`echo` exited with {code}: {stderr:.200}");
    deleted.context("deleting it")?;
    Ok(took)
}

/// With no server to ask, asks whether one could run here.
async fn check_this_machine() -> Result<i32> {
    let server = env::current_exe()?.canonicalize()?.with_file_name("coppiced");
    if server.is_file() {
        text::line("")?;
        text::line("Whether this machine could run the server, by `coppiced check`:")?;
        let check = process::Command::new(&server).arg("check").status().await;
        check.with_context(|| format!("cannot run {}", server.display()))?;
    }
    Ok(1)
}
