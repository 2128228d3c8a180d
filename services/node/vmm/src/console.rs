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
    /// The kernel is about to start envd.
    Init,
    Ready,
}

/// The first two appear only when the kernel is told to be verbose.
const MILESTONES: [(&str, Stage); 3] = [
    ("Linux version", Stage::Kernel),
    ("Freeing unused kernel image", Stage::Init),
    (READY_LINE, Stage::Ready),
];

/// Firecracker cannot power off, and neither hypervisor ends when its guest halts. The kernel's
/// last words are the only sign. A guest that fakes them ends nothing but itself.
const LAST_WORDS: [&str; 3] =
    ["reboot: Power down", "reboot: Power off not available", "reboot: System halted"];

/// Printed with `apic=verbose`, before a number of megahertz.
const TIMER_SPEED: &str = "host bus clock speed is ";

#[derive(Default)]
pub struct Console {
    tail: VecDeque<u8>,
    pub stage: Stage,
    pub halted: bool,
    /// How fast the booting kernel believes its interrupt timer to be.
    pub timer_mhz: Option<u32>,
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
            if self.stage == Stage::Kernel && self.timer_mhz.is_none() && self.ends_with(" MHz.") {
                let line = self.last(TIMER_SPEED.len() + 16);
                let speed = line.split_once(TIMER_SPEED).and_then(|(_, rest)| rest.split_once('.'));
                self.timer_mhz = speed.and_then(|(whole, _)| whole.parse().ok());
            }
        }
    }

    fn ends_with(&self, text: &str) -> bool {
        self.tail.iter().rev().take(text.len()).copied().eq(text.bytes().rev())
    }

    fn last(&self, count: usize) -> String {
        let bytes: Vec<u8> =
            self.tail.range(self.tail.len().saturating_sub(count)..).copied().collect();
        String::from_utf8_lossy(&bytes).into()
    }

    /// The latest output, without the control characters that could drive an operator's terminal.
    pub fn tail(&self) -> String {
        self.last(TAIL_BYTES).trim().replace(|c: char| c.is_control() && c != '\n', "?")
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
    fn the_timers_speed_is_not_taken_for_the_processors() {
        let mut console = Console::default();
        console.push(b"Linux version 6\n..... CPU clock speed is 2596.0120 MHz.\n");
        assert_eq!(console.timer_mhz, None);
        console.push(b"..... host bus clock speed is 878.3674 MHz.\n");
        assert_eq!(console.timer_mhz, Some(878));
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
