//! What the server says of itself.

use std::net::SocketAddrV4;

use anyhow::{Result, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const PHASES: &str = "coppice_phase_seconds";

pub struct Metrics(String);

impl Metrics {
    pub async fn fetch(address: SocketAddrV4) -> Result<Self> {
        let (mut stream, mut text) = (TcpStream::connect(address).await?, String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
        stream.read_to_string(&mut text).await?;
        ensure!(text.contains("coppice_"), "the server gave no metrics");
        Ok(Self(text))
    }

    /// Of the series with this name whose labels hold all of `labels`.
    pub fn sum(&self, name: &str, labels: &[&str]) -> f64 {
        let is_chosen = |(theirs, _): &(&str, f64)| labels.iter().all(|it| theirs.contains(it));
        self.series(name).filter(is_chosen).map(|(_, value)| value).sum()
    }

    pub fn pool_hits(&self, pool: &str) -> f64 {
        self.sum("coppice_pool_uses_total", &[pool, "\"hit\""])
    }

    /// Each phase of each operation since `earlier`, with its count and mean time.
    pub fn profile_since(&self, earlier: &Self) -> Vec<String> {
        let (counts, sums) = (&format!("{PHASES}_count"), &format!("{PHASES}_sum"));
        let describe = |(labels, _): (&str, f64)| {
            let growth = |name| self.sum(name, &[labels]) - earlier.sum(name, &[labels]);
            let (count, seconds) = (growth(counts), growth(sums));
            (count > 0.0)
                .then(|| format!("{labels}: {count} times {:.1} ms", seconds * 1e3 / count))
        };
        let mut lines = Vec::from_iter(self.series(counts).filter_map(describe));
        lines.sort();
        lines
    }

    fn series<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (&'a str, f64)> {
        self.0.lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(name)?.strip_prefix('{')?.split_once("} ")?;
            Some((labels, value.parse().ok()?))
        })
    }
}
