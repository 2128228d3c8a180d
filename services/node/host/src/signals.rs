use std::io::{self, IsTerminal, stderr};

use tokio::signal::unix::{SignalKind, signal};

/// Catches the signals from now on. The future ends when one has come.
pub fn asked_to_stop() -> io::Result<impl Future<Output = ()> + Send + 'static> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    // Under nohup there is no terminal to lose.
    let has_terminal = stderr().is_terminal();
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hang_up.recv(), if has_terminal => {}
        }
    })
}
