//! Drives `e2b_rows.py`, which does its own timing.

use std::{path::Path, process::Stdio};

use anyhow::{Context, Result};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
};

use super::data_path::Operation;

pub struct Sdk {
    requests: ChildStdin,
    times: Lines<BufReader<ChildStdout>>,
    _python: Child,
}

impl Sdk {
    pub fn start(python: &Path, sandbox_id: &str) -> Result<Self> {
        let mut python = Command::new(python)
            .args(["-c", include_str!("../../e2b_rows.py"), sandbox_id])
            // The native client goes direct, so the SDK must too.
            .env("no_proxy", "*")
            .env("NO_PROXY", "*")
            .env_remove("E2B_DEBUG")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot run {}", python.display()))?;
        let (requests, times) =
            python.stdin.take().zip(python.stdout.take()).context("no pipes")?;
        Ok(Self { requests, times: BufReader::new(times).lines(), _python: python })
    }

    /// In milliseconds.
    pub async fn time(&mut self, operation: Operation, bytes: usize) -> Result<f64> {
        const FAILED: &str = "the E2B SDK failed; its message is above";
        let name = match operation {
            Operation::Exec => "exec",
            Operation::Write => "write",
            Operation::Read => "read",
            Operation::Fetch => "fetch",
        };
        self.requests.write_all(format!("{name} {bytes}\n").as_bytes()).await.context(FAILED)?;
        let seconds = self.times.next_line().await?.context(FAILED)?;
        Ok(seconds.parse::<f64>()? * 1e3)
    }
}
