//! The node's disk server. It owns the layer cache, and shows layer stacks to VMs as files and
//! block devices.

mod cache;
mod fuse;
mod merge;
mod patience;
mod server;
mod service;
mod stacks;
mod storage;
mod throttle;
mod ublk;
mod volume;
mod working_set;

use std::sync::atomic::{AtomicU64, Ordering};

pub use server::{Config, Error, FrontEnd, Server};
pub use throttle::Rate;

/// Runs file I/O or index work off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// A guest can repeat a failing request without end, so ever fewer of them are logged.
fn report_io_error(error: &std::io::Error) {
    static SEEN: AtomicU64 = AtomicU64::new(0);
    let count = SEEN.fetch_add(1, Ordering::Relaxed) + 1;
    if count.is_power_of_two() {
        tracing::error!(%error, count, "a volume's read or write failed");
    }
}
