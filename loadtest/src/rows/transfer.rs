//! Large transfers, each by turns with the same bytes over raw TCP to the same guest.

use anyhow::{Result, ensure};
use coppice_bench::{
    row::{Row, Unit},
    samples::timed,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::data_path::{Native, Operation, PATH, PORT, reply_head, request};
use crate::{
    host::OUTSIDE,
    options::Settings,
    worker::{Bench, Cost},
    workload::Shell,
};

pub fn rows(settings: &Settings) -> Vec<Row> {
    let row = |(key, name)| {
        let row = Row::new(key, format!("{name}, {} MiB", settings.large_mib));
        row.unit(Unit::MebibytesPerSecond).beside("raw TCP", format!("{key}.raw")).at_least(0.7)
    };
    let files =
        [("new", "file write, new"), ("write", "file write, over one"), ("read", "file read")];
    files.into_iter().chain([("proxy", "proxy"), ("egress", "egress")]).map(row).collect()
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let server = bench.server()?;
    let mut native = Native::start(bench).await?;
    let payload = native.payload.clone();
    let stream = server.hypervisor_of(&native.sandbox).await?.connect(PORT).await?;
    let mut raw = Raw { stream, buffer: vec![0; payload.len()] };
    let rate = |milliseconds: f64| f64::from(bench.settings.large_mib) * 1e3 / milliseconds;
    bench.settle().await;

    let sandbox = native.sandbox.clone();
    for (key, operation) in [
        ("new", Operation::Write),
        ("write", Operation::Write),
        ("read", Operation::Read),
        ("proxy", Operation::Fetch),
    ] {
        let make_way = async || {
            if key == "new" { sandbox.run(&["rm", "-f", PATH], Vec::new()).await } else { Ok(()) }
        };
        let round = async || {
            make_way().await?;
            let own = timed(native.perform(operation, payload.len())).await?;
            make_way().await?;
            let reference = match operation {
                Operation::Write => timed(raw.send("write", &payload)).await,
                Operation::Read => timed(raw.receive("read")).await,
                _ => timed(raw.receive("zeros")).await,
            };
            Ok([own, reference?].map(rate))
        };
        bench.sample([key, &format!("{key}.raw")], Cost::Moderate, round).await?;
    }

    let outside = TcpListener::bind(OUTSIDE).await?;
    let round = async || {
        let download = async {
            raw.ask("download").await?;
            let serve = async { outside.accept().await?.0.write_all(&payload).await };
            tokio::try_join!(serve, raw.stream.read_u8()).map_err(anyhow::Error::from)
        };
        Ok([timed(download).await?, timed(raw.send("discard", &payload)).await?].map(rate))
    };
    bench.sample(["egress", "egress.raw"], Cost::Moderate, round).await
}

/// A connection to `guest_server.py`. Every transfer is as long as the buffer.
struct Raw {
    stream: TcpStream,
    buffer: Vec<u8>,
}

impl Raw {
    async fn ask(&mut self, verb: &str) -> Result<()> {
        let expected = reply_head(self.buffer.len());
        let mut head = vec![0; expected.len()];
        self.stream.write_all(request(verb, self.buffer.len()).as_bytes()).await?;
        self.stream.read_exact(&mut head).await?;
        ensure!(head == expected.as_bytes(), "the guest's server is out of step");
        Ok(())
    }

    async fn send(&mut self, verb: &str, payload: &[u8]) -> Result<()> {
        self.ask(verb).await?;
        self.stream.write_all(payload).await?;
        Ok(self.stream.read_u8().await.map(drop)?)
    }

    async fn receive(&mut self, verb: &str) -> Result<()> {
        self.ask(verb).await?;
        Ok(self.stream.read_exact(&mut self.buffer).await.map(drop)?)
    }
}
