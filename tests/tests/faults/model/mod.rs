//! The checker. It does no I/O.
//!
//! One worker owns each sandbox and makes one call at a time, so the only concurrency is that of
//! calls whose outcome is unknown. Each of those may take effect at any later time.

mod census;
mod harm;
mod tests;

use std::{collections::BTreeSet, time::Instant};

pub use census::Census;
pub use harm::{Harm, Lineage};

use crate::contents::{Contents, TALLY, Version};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Broken {
    /// Something that was acknowledged is gone, and no fault excuses that.
    Lost,
    RanTwice,
    Returned,
    WrongBytes,
    /// An answer that fits no state in which the sandbox can be.
    WrongAnswer,
    Hang,
    Leak,
}

#[derive(Debug)]
pub struct Violation {
    pub broken: Broken,
    pub detail: String,
}

pub type Verdict<T = ()> = Result<T, Violation>;

impl Broken {
    pub fn because(self, detail: impl Into<String>) -> Violation {
        Violation { broken: self, detail: detail.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Running(Contents),
    Paused(Contents),
    Lost,
    Deleted,
}

#[derive(Clone, Debug)]
pub enum Effect {
    Set(usize, Version),
    Pause,
    Resume,
    RollBack(BTreeSet<Contents>),
    Capture,
    Delete,
}

impl Effect {
    /// Nothing, if the call would be refused.
    fn after(&self, state: State) -> Vec<State> {
        use State::*;
        match (self, state) {
            (_, Deleted) => vec![],
            (Self::Delete, _) => vec![Deleted],
            (_, Lost) | (Self::Set(..), Paused(_)) => vec![],
            (&Self::Set(slot, version), Running(mut contents)) => {
                contents[slot] = version;
                vec![Running(contents)]
            }
            (Self::Pause, Running(contents) | Paused(contents)) => vec![Paused(contents)],
            (Self::Resume, Running(contents) | Paused(contents)) => vec![Running(contents)],
            (Self::RollBack(target), _) => target.iter().copied().map(Running).collect(),
            (Self::Capture, state) => vec![state],
        }
    }
}

/// Every state in which one sandbox may be.
pub struct Model {
    possible: BTreeSet<State>,
    in_doubt: Vec<Effect>,
    /// No earlier fault can have taken its VM.
    pub alive_at: Instant,
}

impl Model {
    pub fn running(contents: &BTreeSet<Contents>, since: Instant) -> Self {
        let possible = contents.iter().copied().map(State::Running).collect();
        Self { possible, in_doubt: Vec::new(), alive_at: since }
    }

    /// What a capture made now may hold.
    pub fn contents(&self) -> BTreeSet<Contents> {
        let contents = |state: &State| match *state {
            State::Running(contents) | State::Paused(contents) => Some(contents),
            _ => None,
        };
        self.possible.iter().filter_map(contents).collect()
    }

    /// Comes before each call.
    pub fn begin(&mut self, now: Instant) {
        if !self.may_run() {
            self.alive_at = now;
        }
    }

    pub fn doubt(&mut self, effect: Effect) {
        self.in_doubt.push(effect);
        self.settle();
    }

    pub fn done(&mut self, effect: &Effect) -> Verdict {
        let next = self.possible.iter().flat_map(|&state| effect.after(state)).collect();
        self.narrow(next, Broken::WrongAnswer, &format!("{effect:?} succeeded"))
    }

    /// A command found this version.
    pub fn saw(&mut self, slot: usize, version: Version) -> Verdict {
        let broken = match slot {
            _ if !self.may_run() => Broken::WrongAnswer,
            TALLY => Broken::RanTwice,
            _ => Broken::Lost,
        };
        let fits = |state: &State| matches!(state, State::Running(it) if it[slot] == version);
        self.keep(fits, broken, &format!("slot {slot} has version {version}"))
    }

    pub fn found_paused(&mut self) -> Verdict {
        self.keep(|state| matches!(state, State::Paused(_)), Broken::WrongAnswer, "it is paused")
    }

    pub fn found_deleted(&mut self) -> Verdict {
        self.keep(|state| *state == State::Deleted, Broken::Lost, "it is not found")
    }

    /// `excuse` looks for a fault since a given time that may have taken its VM.
    pub fn found_lost(&mut self, excuse: impl FnOnce(Instant) -> bool) -> Verdict {
        let excused =
            self.possible.contains(&State::Lost) || self.may_run() && excuse(self.alive_at);
        let next = excused.then_some(State::Lost).into_iter().collect();
        self.narrow(next, Broken::Lost, "it has ended, and no fault excuses that")
    }

    pub fn may_run(&self) -> bool {
        self.possible.iter().any(|state| matches!(state, State::Running(_)))
    }

    fn keep(&mut self, fits: impl Fn(&State) -> bool, broken: Broken, what: &str) -> Verdict {
        self.narrow(self.possible.iter().copied().filter(fits).collect(), broken, what)
    }

    fn narrow(&mut self, next: BTreeSet<State>, broken: Broken, what: &str) -> Verdict {
        if next.is_empty() {
            let was_deleted = self.possible.iter().all(|state| *state == State::Deleted);
            let broken = if was_deleted { Broken::Returned } else { broken };
            let states: Vec<_> = self.possible.iter().take(16).collect();
            return Err(broken.because(format!("{what}, but it must be one of {states:?}")));
        }
        self.possible = next;
        self.settle();
        Ok(())
    }

    /// Adds whatever the calls in doubt can lead to, in any order.
    fn settle(&mut self) {
        let mut fresh: Vec<_> = self.possible.iter().copied().collect();
        while let Some(state) = fresh.pop() {
            let next = self.in_doubt.iter().flat_map(|effect| effect.after(state));
            fresh.extend(next.filter(|&state| self.possible.insert(state)));
        }
    }
}
