//! What the workers and the nemesis share.

use std::{
    collections::BTreeMap,
    fmt::Display,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU64},
    },
    time::{Instant, SystemTime},
};

use crate::model::Harm;

pub const NEMESIS: &str = "nemesis";
const SHOWN_LINES: usize = 70;

pub struct World {
    pub began: Instant,
    pub operations: AtomicU64,
    /// Counts the calls that capture, upload or collect, for the nemesis to aim at.
    pub transitions: AtomicU64,
    /// The workers begin nothing more.
    pub enough: AtomicBool,
    harm: Mutex<Harm>,
    /// Who, and a line.
    history: Mutex<Vec<(String, String)>>,
    counts: Mutex<BTreeMap<String, u64>>,
}

impl World {
    pub fn new() -> Self {
        Self {
            began: Instant::now(),
            operations: 0.into(),
            transitions: 0.into(),
            enough: false.into(),
            harm: Mutex::default(),
            history: Mutex::default(),
            counts: Mutex::default(),
        }
    }

    /// The nemesis holds this while it strikes, so no loss is judged before its cause is noted.
    pub fn harm(&self) -> MutexGuard<'_, Harm> {
        self.harm.lock().unwrap()
    }

    /// With the time of day, as in the services' logs.
    pub fn note(&self, who: &str, what: impl Display) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (seconds, millis) = (now.as_secs(), now.subsec_millis());
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let line = format!("{hour:02}:{minute:02}:{second:02}.{millis:03} {who}: {what}\n");
        self.history.lock().unwrap().push((who.into(), line));
    }

    pub fn count(&self, what: impl Into<String>) {
        *self.counts.lock().unwrap().entry(what.into()).or_default() += 1;
    }

    pub fn counts(&self) -> String {
        self.counts.lock().unwrap().iter().map(|(what, n)| format!("{n:>7} {what}\n")).collect()
    }

    pub fn history(&self) -> String {
        self.history.lock().unwrap().iter().map(|(_, line)| line.as_str()).collect()
    }

    /// The last that one worker and the nemesis did.
    pub fn history_of(&self, worker: &str) -> String {
        let history = self.history.lock().unwrap();
        let relevant = history.iter().filter(|(who, _)| who == worker || who == NEMESIS);
        let lines: Vec<_> = relevant.map(|(_, line)| line.as_str()).collect();
        lines[lines.len().saturating_sub(SHOWN_LINES)..].concat()
    }
}
