//! The `coppice` command, run as a user runs it.

mod exec;
mod management;
mod settings;
mod terminal;
mod training;
mod transfer;

use std::process::{Output, Stdio};

use coppice_tests::{Tenant, paths};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

/// The program, with nothing in its environment but `variables`.
struct Cli {
    variables: Vec<(String, String)>,
}

impl Cli {
    fn of(tenant: &Tenant) -> Self {
        Self { variables: tenant.variables() }
    }

    fn with(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(paths::program("coppice"));
        command.args(arguments).env_clear().envs(self.variables.clone()).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    async fn run(&self, arguments: &[&str], input: &[u8]) -> Output {
        let mut process = self.command(arguments).spawn().unwrap();
        let mut stdin = process.stdin.take().unwrap();
        // It need not read all of it.
        let feed = async move { stdin.write_all(input).await.ok() };
        tokio::join!(process.wait_with_output(), feed).0.unwrap()
    }

    /// Its output, without the last newline.
    async fn ok(&self, arguments: &[&str]) -> String {
        let output = self.run(arguments, b"").await;
        assert!(output.status.success(), "{arguments:?}: {output:?}");
        text(&output.stdout).trim_end_matches('\n').into()
    }

    /// The one value that it prints with `--json`.
    async fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[&["--json"], arguments].concat()).await).unwrap()
    }

    /// Leaves it running until the child is dropped.
    fn follow(&self, arguments: &[&str]) -> (Child, Lines<BufReader<ChildStdout>>) {
        let mut process = self.command(arguments).spawn().unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        (process, lines)
    }

    /// All that it printed.
    async fn fails(&self, code: i32, arguments: &[&str]) -> String {
        let output = self.run(arguments, b"").await;
        assert_eq!(output.status.code(), Some(code), "{arguments:?}: {output:?}");
        text(&[output.stdout, output.stderr].concat())
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

#[track_caller]
fn assert_says(output: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(output.contains(phrase), "{phrase:?} is not in:\n{output}");
    }
}
