//! What guests do, the same in a sandbox, a reference guest and a container.

use std::fs;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use coppice_client::{Command, Sandbox};
use serde::{Deserialize, Serialize};

use crate::host;

/// Somewhere to run commands as the template's user. One that fails is an error.
pub trait Shell {
    async fn run(&self, argv: &[&str], input: Vec<u8>) -> Result<()>;

    async fn first_command(&self) -> Result<()> {
        self.run(&["true"], Vec::new()).await
    }

    async fn sh(&self, script: &str) -> Result<()> {
        self.run(&["sh", "-ec", script], Vec::new()).await
    }
}

impl Shell for Sandbox {
    async fn run(&self, argv: &[&str], input: Vec<u8>) -> Result<()> {
        let output = self.exec(Command::argv(argv.iter().copied()).stdin(input)).await?;
        ensure!(output.success(), "a command failed, {:?}: {}", output.exit, output.stderr_text());
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Workload {
    /// Write 4 MiB of random bytes to a file
    File,
    /// Run five modules of CPython's test suite
    Cpython,
}

impl Workload {
    pub async fn install(self, shell: &impl Shell) -> Result<()> {
        if self == Self::Cpython {
            shell.run(&["tar", "-xz"], fs::read(host::prepared("cpython.tar.gz"))?).await?;
        }
        Ok(())
    }

    /// Stands for an agent's step, so that each capture has something new to store.
    pub async fn step(self, shell: &impl Shell) -> Result<()> {
        let script = match self {
            Self::File => "head -c 4M /dev/urandom > step",
            Self::Cpython => "python -m unittest --quiet test_*.py",
        };
        shell.sh(script).await
    }
}

/// Writes new bytes to `path`. They are random within each MiB, which takes little CPU.
pub async fn fill(shell: &impl Shell, path: &str, mib: usize) -> Result<()> {
    let script = format!(
        "import os
block = os.urandom(1 << 20)
file = os.open({path:?}, os.O_WRONLY | os.O_CREAT)
for _ in range({mib}):
    assert os.write(file, block) == len(block)"
    );
    shell.run(&["python", "-I", "-S", "-c", &script], Vec::new()).await
}
