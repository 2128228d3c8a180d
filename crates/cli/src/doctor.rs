//! `doctor`: tries each step from the settings to a running command, and stops at the first failure.

use std::{
    env,
    fmt::Display,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_client::{Client, Command, Error, Options, Reason, v1};
use serde_json::json;
use tokio::{process, time::timeout};

use crate::{output::Format, profiles::Choice, text};

const ANSWER_DEADLINE: Duration = Duration::from_secs(10);
/// An emulated guest that has to boot is slow.
const SANDBOX_DEADLINE: Duration = Duration::from_secs(180);
const READ_THE_LOG: &str = "read the server's log, and run `coppiced check` on its machine";

pub async fn run(server: &Choice, format: Format) -> Result<i32> {
    let report = Report(format);
    let settings = match server.settings() {
        Ok(settings) => settings,
        Err(error) => {
            report.failed(
                "settings",
                error,
                "start a server here, or `coppice profile add` one",
            )?;
            return check_this_machine(report).await;
        }
    };
    let url = &settings.url;
    let ask = async {
        let client = Client::connect_with(&settings).await?.with_patience(Duration::ZERO);
        Ok((client.describe().await?, client))
    };
    let silent = || Err(Error::Unreachable(format!("{url}: no answer in {ANSWER_DEADLINE:?}")));
    let (description, client) = match timeout(ANSWER_DEADLINE, ask).await.unwrap_or(silent()) {
        Ok(answer) => answer,
        Err(error @ Error::Unreachable(_)) if url.starts_with("https") => {
            let remedy =
                "check that the gateway runs, and that COPPICE_CA_FILE is its certificate's CA";
            return report.failed("server", error, remedy);
        }
        Err(error @ Error::Unreachable(_)) => {
            report.failed("server", error, "start coppiced, or correct COPPICE_URL")?;
            return check_this_machine(report).await;
        }
        Err(error) if error.reason() == Some(Reason::Unauthenticated) => {
            report.passed("server", url)?;
            let remedy = "set COPPICE_API_KEY to a key from `coppice key create`; on the server's \
                machine, unset it to use client.env, whose key coppiced renews when it starts";
            return report.failed("key", error, remedy);
        }
        Err(error @ Error::Settings(_)) => {
            return report.failed(
                "settings",
                error,
                "correct it, or run `eval \"$(coppice env)\"`",
            );
        }
        Err(error @ Error::Server { .. }) => return report.failed("server", error, READ_THE_LOG),
        Err(error) => {
            let remedy = "check that COPPICE_URL is coppiced's --listen address, not an E2B one, \
                and begins with https if the server has TLS";
            return report.failed("server", error, remedy);
        }
    };
    report.passed("server", format_args!("{url}, version {}", description.version))?;
    report.passed("key", format_args!("tenant {}", description.tenant))?;
    if description.nodes.iter().all(|node| node.drained) {
        let remedy = "start a node, or run `coppice node drain --undo` on one of `coppice node ls`";
        return report.failed("nodes", "none takes sandboxes", remedy);
    }
    description.nodes.iter().try_for_each(|node| report.node(node))?;

    let late = || Err(anyhow!("no result in {SANDBOX_DEADLINE:?}"));
    match timeout(SANDBOX_DEADLINE, try_sandbox(&client)).await.unwrap_or_else(|_| late()) {
        Ok(took) => {
            report.passed("sandbox", format_args!("ran a command in {took:.0?}")).map(|()| 0)
        }
        Err(error) => report.failed("sandbox", format_args!("{error:#}"), remedy(&error)),
    }
}

fn remedy(error: &anyhow::Error) -> &'static str {
    match error.downcast_ref().and_then(Error::reason) {
        Some(Reason::SnapshotNotFound) => "run `coppice import base.tar base --shared --user user`",
        Some(Reason::NoCapacity) => "pause or delete some of the sandboxes in `coppice ls`",
        Some(Reason::OverQuota) => "have an administrator raise it with `coppice quota set`",
        _ => READ_THE_LOG,
    }
}

#[derive(Clone, Copy)]
struct Report(Format);

impl Report {
    fn passed(self, check: &str, detail: impl Display) -> Result<()> {
        let value = json!({ "check": check, "ok": true, "detail": detail.to_string() });
        self.0.either(value, format_args!("ok      {check}: {detail}"))
    }

    /// Returns the code to exit with.
    fn failed(self, check: &str, cause: impl Display, remedy: &str) -> Result<i32> {
        let value =
            json!({ "check": check, "ok": false, "detail": cause.to_string(), "remedy": remedy });
        self.0.either(value, format_args!("FAILED  {check}: {cause}"))?;
        self.aside(format_args!("        Remedy: {remedy}.")).map(|()| 1)
    }

    fn aside(self, line: impl Display) -> Result<()> {
        if self.0.json { Ok(()) } else { Ok(text::line(line)?) }
    }

    fn node(self, node: &v1::NodeInfo) -> Result<()> {
        let v1::NodeInfo { id, hypervisor, hypervisor_version, disk_front_end, room, .. } = node;
        let running = node.running_sandboxes;
        let detail = format_args!(
            "{hypervisor} {hypervisor_version}, {disk_front_end} disks, {running} running, room for {room}"
        );
        self.passed(&format!("node {id}"), detail)?;
        self.aside(format_args!("        Why {hypervisor}: {}", node.hypervisor_reason))?;
        if hypervisor == "qemu" {
            self.aside(
                "        Emulation is slower than Firecracker, and is no security boundary.",
            )?;
        }
        Ok(())
    }
}

async fn try_sandbox(client: &Client) -> Result<Duration> {
    // The timeout clears it away if this program is stopped first.
    let options = Options::new().timeout(SANDBOX_DEADLINE).max_wait(ANSWER_DEADLINE);
    let began = Instant::now();
    let sandbox = client.start("base", options).await.context("starting `base`")?;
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
async fn check_this_machine(report: Report) -> Result<i32> {
    let beside = env::current_exe()?.canonicalize()?;
    let servers = ["coppiced", "coppice-node"].map(|name| beside.with_file_name(name));
    let Some(server) = servers.iter().find(|server| server.is_file()) else { return Ok(1) };
    let name = server.file_name().unwrap_or_default().display();
    report.aside("")?;
    report.aside(format_args!("Whether this machine could run the server, by `{name} check`:"))?;
    let check = process::Command::new(server).arg("check").output().await;
    let check = check.with_context(|| format!("cannot run {}", server.display()))?;
    let said = String::from_utf8_lossy(&[check.stdout, check.stderr].concat()).into_owned();
    report
        .0
        .value(json!({ "check": "this machine", "ok": check.status.success(), "detail": said }))?;
    said.lines().try_for_each(|line| report.aside(line)).map(|()| 1)
}
