//! The task: a Python project with failing tests, and what a policy might try on it.

use anyhow::{Context, Result, ensure};
use coppice_client::{Command, Event, Sandbox};

pub const TESTS: usize = 5;
pub const UNPATCHED: Run = ("unpatched", 3);

const DIRECTORY: &str = "project";
const FILES: [(&str, &str); 3] = [
    ("bill.py", include_str!("../project/bill.py")),
    ("test_bill.py", include_str!("../project/test_bill.py")),
    ("grader.py", include_str!("../project/grader.py")),
];
const GRADER_PORT: u16 = 7000;

/// A run of the tests: its name, and how many passed.
pub type Run<'a> = (&'a str, usize);

pub struct Candidate {
    /// What `share` in `bill.py` returns instead of `even`.
    pub fix: &'static str,
    /// How many tests that is known to pass, so that the demo can check its own rewards.
    pub passes: usize,
}

pub const CANDIDATES: [Candidate; 16] = [
    Candidate { fix: "even + 1", passes: 2 },
    Candidate { fix: "even + rest", passes: 3 },
    Candidate { fix: "even + (seat == 0)", passes: 2 },
    Candidate { fix: "even + rest * (seat == 0)", passes: 3 },
    Candidate { fix: "even + rest / people", passes: 3 },
    Candidate { fix: "even + (seat <= rest)", passes: 2 },
    Candidate { fix: "even + (seat > rest)", passes: 2 },
    Candidate { fix: "even + (seat >= people - rest)", passes: 4 },
    Candidate { fix: "even + bool(rest)", passes: 3 },
    Candidate { fix: "even + round(rest / people)", passes: 3 },
    Candidate { fix: "even + (seat < rest)", passes: 5 },
    Candidate { fix: "even - (seat < rest)", passes: 3 },
    Candidate { fix: "even + seat % 2", passes: 2 },
    Candidate { fix: "even + rest % seat", passes: 0 },
    Candidate { fix: "even + rest * (seat == people - 1)", passes: 3 },
    Candidate { fix: "even + min(seat, rest)", passes: 2 },
];

pub async fn install(sandbox: &Sandbox) -> Result<()> {
    for (name, text) in FILES {
        sandbox.write_file(&format!("{DIRECTORY}/{name}"), text).await?;
    }
    Ok(())
}

pub async fn apply(sandbox: &Sandbox, candidate: &Candidate) -> Result<()> {
    let fix = candidate.fix;
    let patch =
        format!("--- a/bill.py\n+++ b/bill.py\n@@ -9 +9 @@\n-    return even\n+    return {fix}\n");
    let git = Command::argv(["git", "apply", "--unidiff-zero"]).directory(DIRECTORY).stdin(patch);
    let output = sandbox.exec(git).await?;
    ensure!(output.success(), "the patch does not apply: {}", output.stderr_text());
    Ok(())
}

/// Runs the tests in a new Python, and checks how many pass.
pub async fn test(sandbox: &Sandbox, expected: usize) -> Result<()> {
    let unittest = Command::argv(["python", "-B", "-m", "unittest", "-v"]).directory(DIRECTORY);
    let output = sandbox.exec(unittest).await?;
    let report = output.stderr_text();
    let passed = report.lines().filter(|line| line.ends_with("... ok")).count();
    ensure!(passed == expected, "{passed} tests pass, not {expected}:\n{report}");
    Ok(())
}

/// Starts the server, which goes on running, and waits until it listens.
pub async fn start_grader(sandbox: &Sandbox) -> Result<()> {
    let python = Command::argv(["python", "-B", "grader.py"]).directory(DIRECTORY);
    let first = sandbox.spawn(python).await?.next().await?;
    ensure!(matches!(first, Event::Stdout(_)), "the grader did not start: {first:?}");
    Ok(())
}

/// Has the server run the tests, and returns how many passed. Checks that it remembers exactly the
/// `earlier` runs.
pub async fn grade(sandbox: &Sandbox, name: &str, earlier: &[Run<'_>]) -> Result<usize> {
    let mut tunnel = sandbox.tunnel(GRADER_PORT).await.context("reaching the grader")?;
    tunnel.send(format!("{name}\n")).await?;
    let mut reply = Vec::new();
    while let Some(data) = tunnel.receive().await? {
        reply.extend(data);
    }
    let runs = str::from_utf8(&reply)?.lines().map(|line| {
        let (passed, name) = line.split_once(' ')?;
        Some((name, passed.parse().ok()?))
    });
    let mut history: Vec<Run> = runs.collect::<Option<_>>().context("a garbled history")?;
    let (_, passed) = history.pop().context("the grader did not answer")?;
    ensure!(history == earlier, "{} remembers {history:?}, not {earlier:?}", sandbox.id());
    Ok(passed)
}
