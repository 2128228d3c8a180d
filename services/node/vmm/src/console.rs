//! Drains what the guest and its hypervisor print, and keeps only the end of it.

use std::collections::VecDeque;
use std::io::PipeWriter;

use coppice_proto::guest::READY_LINE;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::watch;

const TAIL_BYTES: usize = 4096;

/// How far a guest has come, by its own account.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Silent,
    Kernel,
    Init,
    Ready,
}

/// The first two appear only when the kernel is told to be verbose.
const MILESTONES: [(&str, Stage); 3] =
    [("Linux version", Stage::Kernel), ("Run /init", Stage::Init), (READY_LINE, Stage::Ready)];

/// Firecracker cannot power off, and neither hypervisor ends when its guest halts. The kernel's
/// last words are the only sign. A guest that fakes them ends nothing but itself.
const LAST_WORDS: [&str; 3] =
    ["reboot: Power down", "reboot: Power off not available", "reboot: System halted"];

#[derive(Default)]
pub struct Console {
    tail: VecDeque<u8>,
    pub stage: Stage,
    pub halted: bool,
}

impl Console {
    /// Reads `output` to its end. Closes `lifeline`, which kills the process, if the guest halts.
    pub fn drain(
        mut output: impl AsyncRead + Send + Unpin + 'static,
        lifeline: PipeWriter,
    ) -> watch::Receiver<Self> {
        let (console, reader) = watch::channel(Self::default());
        tokio::spawn(async move {
            let mut buffer = [0; 1024];
            while let Ok(count @ 1..) = output.read(&mut buffer).await {
                console.send_modify(|console| console.push(&buffer[..count]));
                if console.borrow().halted {
                    break;
                }
            }
            drop(lifeline);
        });
        reader
    }

    fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes.iter().filter(|&&byte| byte != b'\r') {
            if self.tail.len() == TAIL_BYTES {
                self.tail.pop_front();
            }
            self.tail.push_back(byte);
            if let Some((_, stage)) = MILESTONES.iter().find(|(text, _)| self.ends_with(text)) {
                self.stage = self.stage.max(*stage);
            }
            self.halted |= LAST_WORDS.iter().any(|words| self.ends_with(words));
        }
    }

    fn ends_with(&self, text: &str) -> bool {
        self.tail.iter().rev().take(text.len()).copied().eq(text.bytes().rev())
    }

    /// The latest output, without the control characters that could drive an operator's terminal.
    pub fn tail(&self) -> String {
        let bytes = Vec::from(self.tail.clone());
        String::from_utf8_lossy(&bytes).trim().replace(|c: char| c.is_control() && c != '\n', "?")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_recognised_wherever_reads_split_it() {
        let output = format!("noise\r\n{READY_LINE}");
        for split in 0..output.len() {
            let mut console = Console::default();
            console.push(&output.as_bytes()[..split]);
            assert_eq!(console.stage, Stage::Silent);
            console.push(&output.as_bytes()[split..]);
            assert_eq!(console.stage, Stage::Ready);
        }
    }

    #[test]
    fn a_flood_leaves_a_bounded_and_harmless_tail() {
        let mut console = Console::default();
        console.push(&b"\x1b[2J".repeat(100_000));
        console.push(b"the end");
        let tail = console.tail();
        assert_eq!(tail.len(), TAIL_BYTES);
        assert!(tail.ends_with("?[2Jthe end"));
    }
}
