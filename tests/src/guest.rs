use coppice_client::{Command, Sandbox};
use futures::TryStreamExt;

/// Shorthands that fail the test when the call fails.
#[allow(async_fn_in_trait)]
pub trait SandboxExt {
    /// Runs a script or command that must succeed, and returns its output without the last newline.
    async fn sh(&self, command: impl Into<Command>) -> String;
    /// Forks, and waits for all the children.
    async fn children(&self, count: u32) -> Vec<Sandbox>;
    /// Forks one child.
    async fn child(&self) -> Sandbox;
}

impl SandboxExt for Sandbox {
    async fn sh(&self, command: impl Into<Command>) -> String {
        let command = command.into();
        let output = match self.exec(command.clone()).await {
            Ok(output) => output,
            Err(error) => panic!("{error}\nin {}: {command:?}", self.id()),
        };
        let (stdout, stderr) = (output.stdout_text(), output.stderr_text());
        assert!(
            output.success(),
            "{:?}\n{stdout}{stderr}in {}: {command:?}",
            output.exit,
            self.id()
        );
        stdout.trim_end_matches('\n').into()
    }

    async fn children(&self, count: u32) -> Vec<Sandbox> {
        let children = self.fork(count).await.expect("fork");
        let children: Vec<_> = children.try_collect().await.expect("a fork's child");
        assert_eq!(children.len(), count as usize);
        children
    }

    async fn child(&self) -> Sandbox {
        self.children(1).await.remove(0)
    }
}

/// A guest process that keeps words in its memory and nowhere else.
pub struct Memory;

impl Memory {
    pub async fn start(sandbox: &Sandbox) -> Self {
        let keep = "while read -r word <&3; do words+=($word); echo ${words[*]} >&4; done";
        let pipes = "3<>/tmp/memory.in 4<>/tmp/memory.out";
        sandbox.sh(format!("mkfifo /tmp/memory.{{in,out}}; ({keep}) {pipes} &")).await;
        Self
    }

    /// Gives it one more word, and returns all that it has.
    pub async fn add(&self, sandbox: &Sandbox, word: &str) -> String {
        let pipes = "3<>/tmp/memory.in 4<>/tmp/memory.out";
        sandbox
            .sh(format!("exec {pipes}; echo {word} >&3; read -r -t 60 all <&4 && echo $all"))
            .await
    }
}
