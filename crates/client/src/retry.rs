//! Repeats calls that an id or an offset makes safe to repeat.

use std::time::Duration;

use crate::{Error, Reason, Result};

const FIRST_DELAY: Duration = Duration::from_millis(10);
const LONGEST_DELAY: Duration = Duration::from_secs(1);
/// Long enough for a gateway to restart.
const PATIENCE: Duration = Duration::from_secs(30);

/// The waits between attempts, since the last sign of progress.
#[derive(Debug, Default)]
pub(crate) struct Backoff {
    waited: Duration,
}

impl Backoff {
    /// Waits for the next attempt, or gives `error` back if there should be none.
    pub(crate) async fn after(&mut self, error: Error) -> Result<()> {
        let passing = matches!(error, Error::Interrupted(_) | Error::Unreachable(_))
            || error.reason() == Some(Reason::Unavailable);
        if !passing || self.waited >= PATIENCE {
            self.waited = Duration::ZERO;
            return Err(error);
        }
        let delay = self.waited.clamp(FIRST_DELAY, LONGEST_DELAY);
        self.waited += delay;
        tokio::time::sleep(delay).await;
        Ok(())
    }
}

pub(crate) async fn repeat<T, Attempt>(mut attempt: impl FnMut() -> Attempt) -> Result<T>
where
    Attempt: Future<Output = Result<T>>,
{
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Ok(reply) => return Ok(reply),
            Err(error) => backoff.after(error).await?,
        }
    }
}
