//! When a running sandbox has had nothing to do for long enough to sleep.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::guest::Guest;

pub struct Idleness {
    calls: Arc<Mutex<Calls>>,
    /// The guest was seen to be busy as late as this.
    busy_at: Instant,
}

struct Calls {
    open: usize,
    last_closed: Instant,
}

/// Keeps its sandbox awake.
pub struct OpenCall(Arc<Mutex<Calls>>);

impl Idleness {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { calls: Arc::new(Mutex::new(Calls { open: 0, last_closed: now })), busy_at: now }
    }

    pub fn open_call(&self) -> OpenCall {
        self.calls.lock().open += 1;
        OpenCall(self.calls.clone())
    }

    pub fn had_calls_since(&self, then: Instant) -> bool {
        let calls = self.calls.lock();
        calls.open > 0 || calls.last_closed > then
    }

    /// It cannot have idled for `period` before this.
    pub fn earliest(&self, period: Duration) -> Instant {
        self.busy_at.max(self.calls.lock().last_closed) + period
    }

    /// If not, `earliest` moves into the future.
    pub async fn has_idled(&mut self, period: Duration, guest: &mut Guest) -> bool {
        if Instant::now() < self.earliest(period) {
            return false;
        }
        let in_use = self.calls.lock().open > 0 || guest.machine.namespace.has_flows();
        let idle_for = if in_use { Duration::ZERO } else { guest.idle_for().await };
        let idled = idle_for >= period;
        // After a failed attempt to sleep, too, a whole period passes before the next.
        self.busy_at =
            Instant::now() - if idled { Duration::ZERO } else { idle_for.min(period / 2) };
        idled
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        let mut calls = self.0.lock();
        calls.open -= 1;
        calls.last_closed = Instant::now();
    }
}
