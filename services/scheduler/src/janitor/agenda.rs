//! The chores in the order that they fall due. A record is looked at only when it, or something
//! that it depends on, changes.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use tokio::time::Instant;

use super::chore::{Anchor, Chore, Review, Subject};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(8);
/// Keeps the clock's arithmetic in range, whatever a record says.
const FURTHEST: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Default)]
pub struct Agenda {
    entries: HashMap<Subject, Entry>,
    due: BTreeSet<(Instant, Subject)>,
    dependents: HashMap<Anchor, HashSet<Subject>>,
    running: HashSet<Subject>,
}

struct Entry {
    anchors: Vec<Anchor>,
    chore: Option<(Instant, Chore)>,
    /// The least wait before the next attempt, unless something changes.
    pause: Duration,
}

impl Agenda {
    /// Replaces what is known of the subject.
    pub fn note(&mut self, subject: Subject, review: Review) {
        self.enter(subject, review, Duration::ZERO);
    }

    /// Notes that its chore has run. If that is still called for, it is tried again later.
    pub fn finish(&mut self, subject: Subject, review: Review) {
        self.running.remove(&subject);
        let pause = self.entries.get(&subject).map_or(Duration::ZERO, |entry| entry.pause);
        self.enter(subject, review, (pause * 2).clamp(FIRST_RETRY, SLOWEST_RETRY));
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.due.first().map(|(at, _)| *at)
    }

    /// Its subject gets no other chore until `finish`.
    pub fn start_next(&mut self) -> Option<(Subject, Chore)> {
        let (_, subject) = self.due.pop_first()?;
        let (_, chore) = self.entries.get_mut(&subject)?.chore.take()?;
        self.running.insert(subject.clone());
        Some((subject, chore))
    }

    pub fn subjects(&self) -> Vec<Subject> {
        self.entries.keys().cloned().collect()
    }

    pub fn dependents(&self, anchor: &Anchor) -> Option<&HashSet<Subject>> {
        self.dependents.get(anchor)
    }

    fn enter(&mut self, subject: Subject, Review { anchors, chore }: Review, pause: Duration) {
        self.forget(&subject);
        if anchors.is_empty() && chore.is_none() {
            return;
        }
        for anchor in &anchors {
            self.dependents.entry(anchor.clone()).or_default().insert(subject.clone());
        }
        let chore = chore.filter(|_| !self.running.contains(&subject));
        let chore = chore.map(|(delay, it)| (Instant::now() + delay.clamp(pause, FURTHEST), it));
        self.due.extend(chore.as_ref().map(|(at, _)| (*at, subject.clone())));
        self.entries.insert(subject, Entry { anchors, chore, pause });
    }

    fn forget(&mut self, subject: &Subject) {
        let Some(Entry { anchors, chore, .. }) = self.entries.remove(subject) else { return };
        if let Some((at, _)) = chore {
            self.due.remove(&(at, subject.clone()));
        }
        for anchor in anchors {
            let Some(dependents) = self.dependents.get_mut(&anchor) else { continue };
            dependents.remove(subject);
            if dependents.is_empty() {
                self.dependents.remove(&anchor);
            }
        }
    }
}
