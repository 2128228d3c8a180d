//! Commands, files and ports in one running sandbox, natively and through the E2B SDK by turns.

use anyhow::{Context, Result, ensure};
use coppice_bench::{
    row::Row,
    samples::{MIB, timed},
};
use coppice_client::{Command, Event, Sandbox, Tunnel};
use coppice_proto::guest::HOST_ADDRESS;

use super::e2b::Sdk;
use crate::{
    host::OUTSIDE,
    options::Settings,
    worker::{Bench, Cost},
    workload::Shell,
};

const SMALL: usize = 4 << 10;
/// `e2b_rows.py` and `guest_server.py` use the same path and port.
pub const PATH: &str = "/home/user/payload";
pub const PORT: u16 = 8000;

#[derive(Clone, Copy)]
pub enum Operation {
    Exec,
    Write,
    Read,
    Fetch,
}

/// Each with its series, its name and its bytes.
fn operations(settings: &Settings) -> [(&'static str, String, Operation, usize); 7] {
    let mib = usize::from(settings.large_mib);
    [
        ("login", "exec `true` in a login shell".into(), Operation::Exec, 0),
        ("small-write", "file: write 4 KiB".into(), Operation::Write, SMALL),
        ("small-read", "file: read 4 KiB".into(), Operation::Read, SMALL),
        ("large-write", format!("file: write {mib} MiB"), Operation::Write, mib * MIB),
        ("large-read", format!("file: read {mib} MiB"), Operation::Read, mib * MIB),
        ("small-get", "port: get 4 KiB".into(), Operation::Fetch, SMALL),
        ("large-get", format!("port: get {mib} MiB"), Operation::Fetch, mib * MIB),
    ]
}

pub fn rows(settings: &Settings) -> Vec<Row> {
    let mut rows =
        vec![Row::new("exec", "exec `true`"), Row::new("connect", "port: connect and get 4 KiB")];
    for (key, name, ..) in operations(settings) {
        let sdk = Row::new(format!("{key}.e2b"), format!("{name}, E2B SDK")).beside("native", key);
        rows.push(Row::new(key, name));
        rows.extend(settings.e2b_python.is_some().then_some(sdk));
    }
    rows
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let mut native = Native::start(bench).await?;
    let (sandbox, python) = (native.sandbox.clone(), bench.settings.e2b_python.as_deref());
    let mut sdk = python.map(|python| Sdk::start(python, sandbox.id())).transpose()?;
    bench.settle().await;

    let exec = async || Ok([timed(sandbox.first_command()).await?]);
    bench.sample(["exec"], Cost::Slight, exec).await?;
    let connect = async || fetch(&mut sandbox.tunnel(PORT).await?, SMALL).await;
    bench.sample(["connect"], Cost::Slight, async || Ok([timed(connect()).await?])).await?;

    for (key, _, operation, bytes) in operations(&bench.settings) {
        let mut natively = async || timed(native.perform(operation, bytes)).await;
        let cost = if bytes > SMALL { Cost::High } else { Cost::Slight };
        if let Some(sdk) = &mut sdk {
            let both = async || Ok([natively().await?, sdk.time(operation, bytes).await?]);
            bench.sample([key, &format!("{key}.e2b")], cost, both).await?;
        } else {
            bench.sample([key], cost, async || Ok([natively().await?])).await?;
        }
    }
    Ok(())
}

/// A sandbox in which `guest_server.py` runs.
pub struct Native {
    pub sandbox: Sandbox,
    pub payload: Vec<u8>,
    tunnel: Tunnel,
}

impl Native {
    pub async fn start(bench: &Bench) -> Result<Self> {
        let (sandbox, source) = (bench.create().await?, include_str!("../../guest_server.py"));
        let (host, port) = (HOST_ADDRESS.to_string(), OUTSIDE.port().to_string());
        let server = Command::argv(["python", "-c", source, &host, &port]);
        let first = sandbox.spawn(server).await?.next().await?;
        ensure!(matches!(first, Event::Stdout(_)), "the guest's server did not start: {first:?}");
        let mut payload = vec![0; usize::from(bench.settings.large_mib) * MIB];
        rand::fill(&mut payload[..]);
        Ok(Self { tunnel: sandbox.tunnel(PORT).await?, sandbox, payload })
    }

    pub async fn perform(&mut self, operation: Operation, bytes: usize) -> Result<()> {
        let moved = match operation {
            // What the SDK makes of `commands.run("true")`.
            Operation::Exec => {
                return self.sandbox.run(&["/bin/bash", "-l", "-c", "true"], Vec::new()).await;
            }
            Operation::Fetch => return fetch(&mut self.tunnel, bytes).await,
            Operation::Write => self.sandbox.write_file(PATH, &self.payload[..bytes]).await?.size,
            Operation::Read => self.sandbox.read_file(PATH).await?.len() as u64,
        };
        ensure!(moved == bytes as u64, "moved {moved} bytes, not {bytes}");
        Ok(())
    }
}

pub fn request(verb: &str, bytes: usize) -> String {
    format!("GET /{verb}/{bytes} HTTP/1.1\r\nHost: guest\r\n\r\n")
}

pub fn reply_head(bytes: usize) -> String {
    format!("HTTP/1.1 200 OK\r\nContent-Length: {bytes}\r\n\r\n")
}

async fn fetch(tunnel: &mut Tunnel, bytes: usize) -> Result<()> {
    tunnel.send(request("zeros", bytes)).await?;
    let (expected, mut received) = (reply_head(bytes).len() + bytes, 0);
    while received < expected {
        received += tunnel.receive().await?.context("the guest's server hung up")?.len();
    }
    ensure!(received == expected, "the guest's server sent {received} bytes, not {expected}");
    Ok(())
}
