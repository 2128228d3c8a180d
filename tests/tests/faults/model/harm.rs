//! The faults that may lose something. No other fault excuses anything.

use std::{collections::BTreeSet, time::Instant};

/// The ids of a sandbox or snapshot, and of all that it came from or was rolled back to.
pub type Lineage = BTreeSet<String>;

#[derive(Default)]
pub struct Harm {
    /// Oldest first.
    blows: Vec<Blow>,
    /// Whatever named a layer when its only good copy was spoilt.
    damaged: BTreeSet<String>,
}

struct Blow {
    /// Its name, with which its id starts.
    node: String,
    at: Instant,
    /// Else it hit one hypervisor, and excuses one loss.
    whole_node: bool,
}

impl Harm {
    pub fn killed_hypervisor(&mut self, node: &str, at: Instant) {
        self.blows.push(Blow { node: node.into(), at, whole_node: false });
    }

    /// Its keeper, its disk server or its machine died.
    pub fn killed_all_vms(&mut self, node: &str, at: Instant) {
        self.blows.push(Blow { node: node.into(), at, whole_node: true });
    }

    pub fn damage(&mut self, ids: impl IntoIterator<Item = String>) {
        self.damaged.extend(ids);
    }

    pub fn is_damaged(&self, lineage: &Lineage) -> bool {
        !self.damaged.is_disjoint(lineage)
    }

    /// Whether layers that only a node had may be gone.
    pub fn node_died_since(&self, since: Instant) -> bool {
        self.blows.iter().any(|blow| blow.whole_node && blow.at >= since)
    }

    /// Finds a blow to blame for the loss of a VM that was alive at `since`.
    pub fn excuse(&mut self, node_id: &str, since: Instant) -> bool {
        let fits = |blow: &Blow| blow.at >= since && node_id.starts_with(&blow.node);
        if self.blows.iter().any(|blow| blow.whole_node && fits(blow)) {
            return true;
        }
        self.blows.iter().position(fits).map(|index| self.blows.remove(index)).is_some()
    }
}
