//! A build's log. Readers go by offset, so a full log stops growing and drops nothing.

use std::collections::VecDeque;

use coppice_proto::{
    time,
    v1::{BuildLogEntry, LogKind},
};

pub const BASE: &str = "base";
pub const FINALIZE: &str = "finalize";

/// Commands' output stops at the first, and everything at the second.
const OUTPUT_BYTES: usize = 1 << 20;
const ALL_BYTES: usize = OUTPUT_BYTES + (256 << 10);
/// What an entry costs besides its text.
const ENTRY_BYTES: usize = 32;
const LINE_BYTES: usize = 4096;
const TAIL_LINES: usize = 8;
const TAIL_LINE_CHARS: usize = 200;

#[derive(Clone)]
pub struct Log {
    pub entries: Vec<BuildLogEntry>,
    pub stage: String,
    bytes: usize,
    truncated: bool,
}

impl Default for Log {
    fn default() -> Self {
        Self { entries: Vec::new(), stage: BASE.into(), bytes: 0, truncated: false }
    }
}

impl Log {
    pub fn note(&mut self, text: &str) {
        if self.bytes < ALL_BYTES {
            self.push(LogKind::Progress, text);
        }
    }

    pub fn fail(&mut self, message: &str) {
        self.push(LogKind::Failure, message.lines().next().unwrap_or_default());
    }

    fn output(&mut self, line: &str) {
        if self.bytes < OUTPUT_BYTES {
            self.push(LogKind::Output, line);
        } else if !std::mem::replace(&mut self.truncated, true) {
            self.note("The log is full, so further output is left out");
        }
    }

    fn push(&mut self, kind: LogKind, text: &str) {
        self.bytes += ENTRY_BYTES + text.len();
        let (time, stage) = (Some(time::now()), self.stage.clone());
        self.entries.push(BuildLogEntry { time, stage, kind: kind.into(), text: text.into() });
    }
}

/// Cuts one stream of output into lines.
#[derive(Default)]
pub struct Lines {
    line: Vec<u8>,
    /// Kept even when the log is full, and apart from the other stream's, which could bury it.
    tail: VecDeque<String>,
}

impl Lines {
    pub fn feed(&mut self, data: &[u8], log: &mut Log) {
        for &byte in data {
            // A progress bar ends its lines with a carriage return.
            let ends_line = matches!(byte, b'\n' | b'\r');
            let begins_character = byte & 0xc0 != 0x80;
            let room = if begins_character { LINE_BYTES } else { LINE_BYTES + 3 };
            if ends_line || self.line.len() >= room {
                self.flush(log);
            }
            if !ends_line {
                self.line.push(byte);
            }
        }
    }

    /// Each line after a line break.
    pub fn tail(&self) -> String {
        self.tail.iter().flat_map(|line| ["\n", line]).collect()
    }

    pub fn flush(&mut self, log: &mut Log) {
        if self.line.is_empty() {
            return;
        }
        let line = String::from_utf8_lossy(&self.line);
        log.output(&line);
        self.tail.push_back(line.chars().take(TAIL_LINE_CHARS).collect());
        if self.tail.len() > TAIL_LINES {
            self.tail.pop_front();
        }
        self.line.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_whole_across_chunks_and_long_ones_break_between_characters() {
        let (mut log, mut lines) = (Log::default(), Lines::default());
        let text = format!("ab\r\n{}", "木".repeat(2000));
        text.as_bytes().chunks(2).for_each(|chunk| lines.feed(chunk, &mut log));
        lines.flush(&mut log);
        let texts: Vec<_> = log.entries.iter().map(|entry| entry.text.as_str()).collect();
        assert_eq!(texts, ["ab", &"木".repeat(1366), &"木".repeat(634)]);
    }

    #[test]
    fn a_full_log_stops_growing_and_still_knows_the_last_output() {
        let (mut log, mut lines) = (Log::default(), Lines::default());
        (0..100_000).for_each(|number| lines.feed(format!("{number}\n").as_bytes(), &mut log));
        assert!(log.bytes < ALL_BYTES && log.entries.last().unwrap().text.contains("is full"));
        assert!(lines.tail().ends_with("\n99998\n99999"));
    }
}
