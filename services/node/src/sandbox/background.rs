//! A capture made while a sandbox idles, so that its next checkpoint or fork pays only for the rest.
//! Its layers stay with the volume until a real capture names them.

use std::time::Duration;

use tokio::time::Instant;

use super::owner::Running;

const IDLE_FOR: Duration = Duration::from_secs(2);
/// Pages that change again are stored again, so the guessing stops if no real capture follows.
pub const GUESSES: u8 = 4;

impl Running {
    /// Only a sandbox that has been captured, and has had calls since, is expected to be again.
    pub fn background_capture_at(&self) -> Option<Instant> {
        (self.guesses_left > 0 && self.idleness.had_calls_since(self.captured_at))
            .then(|| self.idleness.earliest(IDLE_FOR))
    }

    pub async fn capture_if_idle(&mut self) {
        if self.background_capture_at().is_none()
            || !self.idleness.has_idled(IDLE_FOR, &mut self.guest).await
        {
            return;
        }
        (self.captured_at, self.guesses_left) = (Instant::now(), self.guesses_left - 1);
        if let Err(error) = self.guest.capture_in_background().await {
            tracing::debug!("capturing in the background: {}", error.message());
        }
    }
}
