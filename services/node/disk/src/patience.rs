//! A guest's read waits for layer storage, however long that is down. But the few threads that
//! answer FUSE serve every VM, so they must never be the ones that wait.

use std::{cell::Cell, io, thread, time::Duration};

use coppice_proto::Reason;
use tonic::Status;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

thread_local!(static IN_A_HURRY: Cell<bool> = const { Cell::new(false) });

/// Runs `action`, or returns `None` as soon as it would have to fetch.
pub fn without_waiting<T>(action: impl FnOnce() -> io::Result<T>) -> Option<io::Result<T>> {
    IN_A_HURRY.set(true);
    let outcome = action();
    IN_A_HURRY.set(false);
    (!outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock))
        .then_some(outcome)
}

pub fn may_wait() -> io::Result<()> {
    if IN_A_HURRY.get() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
}

/// Repeats `action` for as long as it fails because storage is out of reach.
pub fn outlast_outage<T>(mut action: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut pause = FIRST_PAUSE;
    loop {
        let outcome = action();
        let reason = outcome.as_ref().err().and_then(status_in).and_then(Reason::of);
        if !matches!(reason, Some(Reason::Unavailable | Reason::RegistryUnavailable)) {
            return outcome;
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

/// Storage's own answer, if that is what failed a read.
pub fn status_in(error: &io::Error) -> Option<&Status> {
    error.get_ref()?.downcast_ref()
}
