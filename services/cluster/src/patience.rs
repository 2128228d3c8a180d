//! Services start in any order, so each waits for what it needs.

use std::time::Duration;

use anyhow::{Result, bail};
use coppice_proto::Reason;
use tokio::time::{Instant, sleep};

const RETRY_AFTER: Duration = Duration::from_millis(200);
const REMINDER_INTERVAL: Duration = Duration::from_secs(10);

/// Repeats `attempt` for as long as it fails in a way that may pass.
pub async fn wait_for<T, F>(what: &str, mut attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = tonic::Result<T>>,
{
    let mut next_reminder = Instant::now();
    loop {
        let error = match attempt().await {
            Ok(found) => return Ok(found),
            Err(error) => error,
        };
        if Reason::of(&error).is_some_and(|reason| !reason.is_retryable()) {
            bail!("cannot use {what}: {}", error.message());
        }
        if next_reminder <= Instant::now() {
            next_reminder = Instant::now() + REMINDER_INTERVAL;
            tracing::info!("waiting for {what}: {}", error.message());
        }
        sleep(RETRY_AFTER).await;
    }
}

pub fn not_yet(why: impl ToString) -> tonic::Status {
    Reason::Unavailable.error(why.to_string())
}
