//! Ctrl-C and its kin, for commands that have something to undo before they exit.

use std::io::{self, IsTerminal};

use tokio::signal::unix::{SignalKind, signal};

/// Takes over the signals that ask a program to stop, and resolves to the code that a shell would
/// report for the first one.
pub fn interruption() -> io::Result<impl Future<Output = i32>> {
    let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate()];
    // `nohup` takes the terminal away, and its wish to ignore a hang-up must stand.
    kinds.extend(io::stdin().is_terminal().then(SignalKind::hangup));
    let mut waits = Vec::new();
    for kind in kinds {
        let mut signal = signal(kind)?;
        waits.push(Box::pin(async move {
            signal.recv().await;
            128 + kind.as_raw_value()
        }));
    }
    Ok(async { futures::future::select_all(waits).await.0 })
}
