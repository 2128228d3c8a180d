//! The node's disk server. It owns the layer cache, and shows layer stacks to VMs as files and
//! block devices.

mod cache;
mod fuse;
mod server;
mod service;
mod stacks;
mod ublk;
mod volume;

pub use server::{Config, Error, FrontEnd, Server};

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
    thread_local!(static SEEN: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });
    let count = SEEN.get() + 1;
    SEEN.set(count);
    if count.is_power_of_two() {
        tracing::error!(%error, count, "a volume's read or write failed");
    }
}
