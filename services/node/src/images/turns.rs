//! Conversions that would do the same work take turns, and the later ones find it done.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{Mutex as Turn, OwnedMutexGuard};
use tonic::Status;

#[derive(Default)]
pub struct Turns(Mutex<HashMap<String, Weak<Turn<Option<Status>>>>>);

impl Turns {
    /// A holder can leave its failure for those who wait behind it.
    pub async fn take(&self, work: String) -> OwnedMutexGuard<Option<Status>> {
        let turn = {
            let mut turns = self.0.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let entry = turns.entry(work).or_default();
            let turn = entry.upgrade().unwrap_or_default();
            *entry = Arc::downgrade(&turn);
            turn
        };
        turn.lock_owned().await
    }
}
