//! A guest's read waits for layer storage, however long that is down, and its write waits for room.
//! But the few threads that answer FUSE serve every VM, so they must never be the ones that wait.

use std::{cell::Cell, io, thread, time::Duration};

use coppice_proto::Reason;
use tonic::Status;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

thread_local!(static IN_A_HURRY: Cell<bool> = const { Cell::new(false) });

/// Runs `action`, or returns `None` as soon as it would have to wait.
pub fn without_waiting<T>(action: impl FnOnce() -> io::Result<T>) -> Option<io::Result<T>> {
    IN_A_HURRY.set(true);
    let outcome = action();
    IN_A_HURRY.set(false);
    let must_wait = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock || passes(error);
    (!outcome.as_ref().is_err_and(must_wait)).then_some(outcome)
}

pub fn may_wait() -> io::Result<()> {
    if IN_A_HURRY.get() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
}

/// Repeats `action` for as long as it fails because storage is out of reach or the disk is full.
pub fn outlast_outage<T>(mut action: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut pause = FIRST_PAUSE;
    loop {
        let outcome = action();
        if !outcome.as_ref().is_err_and(passes) {
            return outcome;
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

/// A guest would drop the data of a failed write, which it has long acknowledged, and read zeros.
fn passes(error: &io::Error) -> bool {
    let reason = status_in(error).and_then(Reason::of);
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        || matches!(reason, Some(Reason::Unavailable | Reason::RegistryUnavailable))
}

/// Storage's own answer, if that is what failed a read.
pub fn status_in(error: &io::Error) -> Option<&Status> {
    error.get_ref()?.downcast_ref()
}
