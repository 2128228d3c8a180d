//! The agent's recent log. It stays in memory, because the console is slow.

use std::collections::VecDeque;

use coppice_proto::{time, v1::LogEntry};
use parking_lot::Mutex;

const MAX_ENTRIES: usize = 1000;

#[derive(Default)]
pub struct Log(Mutex<VecDeque<LogEntry>>);

impl Log {
    pub fn info(&self, message: String) {
        self.push("info", message);
    }

    pub fn warn(&self, message: String) {
        self.push("warn", message);
    }

    pub fn entries(&self) -> Vec<LogEntry> {
        self.0.lock().iter().cloned().collect()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    fn push(&self, level: &str, message: String) {
        let mut entries = self.0.lock();
        if entries.len() == MAX_ENTRIES {
            entries.pop_front();
        }
        entries.push_back(LogEntry { time: Some(time::now()), level: level.into(), message });
    }
}
