//! What the cluster holds when it is quiet, against what it should.

use std::collections::BTreeSet;

use super::{Broken, Verdict};

#[derive(Default)]
pub struct Census {
    /// The ids of sandboxes and snapshots, by the workers' account and by the records.
    pub expected: BTreeSet<String>,
    pub recorded: BTreeSet<String>,
    /// Their workers may not know yet, and judge each end when they find it.
    pub ended: BTreeSet<String>,
    pub deleted: BTreeSet<String>,
    pub running: usize,
    /// Hypervisors that have a guest.
    pub guests: usize,
    /// Layers that any record names, and those that a durable one does.
    pub named: BTreeSet<String>,
    pub durable: BTreeSet<String>,
    pub stored: BTreeSet<String>,
    pub cached: BTreeSet<String>,
    /// Unsealed writes and memory diffs.
    pub scratch: Vec<String>,
}

impl Census {
    /// Holds at any time at which no call is open.
    pub fn nothing_is_lost(&self) -> Verdict {
        let known = &self.recorded | &self.ended;
        none(Broken::Lost, "records are missing", self.expected.difference(&known))?;
        none(Broken::Lost, "durable layers are not stored", self.durable.difference(&self.stored))
    }

    /// Comes to hold once the pools are empty and collection has caught up.
    pub fn nothing_is_left_over(&self) -> Verdict {
        none(Broken::Returned, "these were deleted", self.recorded.intersection(&self.deleted))?;
        none(Broken::Leak, "nobody was given", self.recorded.difference(&self.expected))?;
        if self.guests != self.running {
            let broken = match self.running {
                0 => Broken::Leak,
                running if running < self.guests => Broken::RanTwice,
                _ => Broken::Lost,
            };
            let Self { guests, running, .. } = self;
            return Err(broken.because(format!("{guests} VMs for {running} running sandboxes")));
        }
        if self.running == 0 {
            none(Broken::Leak, "the bucket holds", self.stored.difference(&self.named))?;
            none(Broken::Leak, "the caches hold", self.cached.difference(&self.named))?;
            none(Broken::Leak, "the nodes hold", self.scratch.iter())?;
        }
        Ok(())
    }
}

fn none<'a>(broken: Broken, what: &str, items: impl Iterator<Item = &'a String>) -> Verdict {
    let items: Vec<_> = items.collect();
    if items.is_empty() { Ok(()) } else { Err(broken.because(format!("{what}: {items:?}"))) }
}
