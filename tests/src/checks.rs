use std::time::{Duration, Instant};

use coppice_client::{Error, Reason};

/// How long to wait for what takes a moment on real hardware. Tests also run under two layers of
/// emulation.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until `condition` holds, and fails the test if it never does.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !condition().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Asserts that a call failed for `reason`, and returns the message.
#[track_caller]
pub fn assert_fails<T, E: Into<Error>>(result: Result<T, E>, reason: Reason) -> String {
    match result.map_err(Into::into) {
        Err(Error::Server { reason: given, message, .. }) if given == reason => message,
        Err(other) => panic!("expected {}, got: {other}", reason.name()),
        Ok(_) => panic!("expected {}, but the call succeeded", reason.name()),
    }
}
