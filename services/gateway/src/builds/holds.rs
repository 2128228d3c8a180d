//! What running builds and uploads use, and the sweep must leave alone.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;

/// Counts by the id of a snapshot, a sandbox or a layer.
#[derive(Clone, Default)]
pub struct Holds(Arc<Mutex<HashMap<String, usize>>>);

#[must_use]
pub struct Hold {
    pub id: String,
    holds: Holds,
}

impl Holds {
    pub fn hold(&self, id: &str) -> Hold {
        *self.0.lock().entry(id.into()).or_default() += 1;
        Hold { id: id.into(), holds: self.clone() }
    }

    pub fn ids(&self) -> HashSet<String> {
        self.0.lock().keys().cloned().collect()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut counts = self.holds.0.lock();
        if let Some(count @ 2..) = counts.remove(&self.id) {
            counts.insert(self.id.clone(), count - 1);
        }
    }
}
