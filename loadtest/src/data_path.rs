//! Commands, files and ports in one running sandbox, natively and through the E2B SDK by turns.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_client::{Command, Event, Sandbox, Tunnel};

use crate::{
    Bench,
    e2b::Sdk,
    lifecycle::{first_command, run},
    report::Report,
    samples::timed,
};

const SMALL: usize = 4 << 10;
/// `e2b_rows.py` uses the same path and port.
const PATH: &str = "/home/user/payload";
const PORT: u16 = 8000;

#[derive(Clone, Copy)]
pub enum Operation {
    Exec,
    Write,
    Read,
    Fetch,
}

pub async fn measure(
    bench: &Bench,
    large: usize,
    e2b_python: Option<&Path>,
    report: &mut Report,
) -> Result<()> {
    let (sandbox, sampler) = (&bench.create().await?, &bench.sampler);
    let server = Command::argv(["python", "-c", include_str!("../guest_server.py")]);
    let first = sandbox.spawn(server).await?.next().await?;
    ensure!(matches!(first, Event::Stdout(_)), "the guest's server did not start: {first:?}");
    let mut payload = vec![0; large];
    rand::fill(&mut payload[..]);
    let mut native = Native { sandbox, payload, tunnel: sandbox.tunnel(PORT).await? };
    let mut sdk = e2b_python.map(|python| Sdk::start(python, sandbox.id())).transpose()?;

    let [exec] = sampler.take(async || Ok([timed(first_command(sandbox)).await?])).await?;
    report.add("exec `true`", &exec);
    let connect = async || fetch(&mut sandbox.tunnel(PORT).await?, SMALL).await;
    let [connect] = sampler.take(async || Ok([timed(connect()).await?])).await?;
    report.add("port: connect and get 4 KiB", &connect);

    let size = format!("{} MiB", large >> 20);
    for (name, operation, bytes) in [
        ("exec `true` in a login shell".into(), Operation::Exec, 0),
        ("file: write 4 KiB".into(), Operation::Write, SMALL),
        ("file: read 4 KiB".into(), Operation::Read, SMALL),
        (format!("file: write {size}"), Operation::Write, large),
        (format!("file: read {size}"), Operation::Read, large),
        ("port: get 4 KiB".into(), Operation::Fetch, SMALL),
        (format!("port: get {size}"), Operation::Fetch, large),
    ] {
        let mut natively = async || timed(native.perform(operation, bytes)).await;
        if let Some(sdk) = &mut sdk {
            let both = async || Ok([natively().await?, sdk.time(operation, bytes).await?]);
            let [native, e2b] = sampler.take(both).await?;
            report.compare(&name, bytes, &native, Some(&e2b));
        } else {
            let [native] = sampler.take(async || Ok([natively().await?])).await?;
            report.compare(&name, bytes, &native, None);
        }
    }
    Ok(())
}

struct Native<'a> {
    sandbox: &'a Sandbox,
    payload: Vec<u8>,
    tunnel: Tunnel,
}

impl Native<'_> {
    async fn perform(&mut self, operation: Operation, bytes: usize) -> Result<()> {
        let moved = match operation {
            // What the SDK makes of `commands.run("true")`.
            Operation::Exec => {
                return run(self.sandbox, Command::argv(["/bin/bash", "-l", "-c", "true"])).await;
            }
            Operation::Fetch => return fetch(&mut self.tunnel, bytes).await,
            Operation::Write => self.sandbox.write_file(PATH, &self.payload[..bytes]).await?.size,
            Operation::Read => self.sandbox.read_file(PATH).await?.len() as u64,
        };
        ensure!(moved == bytes as u64, "moved {moved} bytes, not {bytes}");
        Ok(())
    }
}

async fn fetch(tunnel: &mut Tunnel, bytes: usize) -> Result<()> {
    tunnel.send(format!("GET /{bytes} HTTP/1.1\r\nHost: guest\r\n\r\n")).await?;
    let expected = format!("HTTP/1.1 200 OK\r\nContent-Length: {bytes}\r\n\r\n").len() + bytes;
    let mut received = 0;
    while received < expected {
        received += tunnel.receive().await?.context("the guest's server hung up")?.len();
    }
    ensure!(received == expected, "the guest's server sent {received} bytes, not {expected}");
    Ok(())
}
