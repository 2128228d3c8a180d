//! The guest's init and agent. It boots from the initramfs, so an image needs nothing of its own.
//!
//! One thread serves every call, and whatever may wait for the disk runs on a pool beside it.

mod accounts;
mod commands;
mod control;
mod descriptor;
mod errors;
mod files;
mod identity;
mod init;
mod log;
mod metrics;
mod monitor;
mod ports;
mod random;
mod server;
mod unpack;

use std::{io, net::TcpListener, time::Duration};

use coppice_proto::OrInternal;

const POOL_THREADS: usize = 32;
/// Pool threads stay, so that a restored guest need not make one and an idle one need not wake.
const POOL_KEEP_ALIVE: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Only for a guest's process 1.
pub fn run_as_init() -> io::Result<()> {
    tune_allocator();
    let machine = init::boot()?;
    runtime()?.block_on(server::serve(machine))
}

/// Serves commands alone and boots nothing, so that the benchmark can time envd outside a guest.
/// Whoever reaches `listener` from its own address can run anything.
pub fn serve_commands(listener: TcpListener) -> io::Result<()> {
    tune_allocator();
    runtime()?.block_on(server::serve_commands(listener))
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(POOL_THREADS)
        .thread_keep_alive(POOL_KEEP_ALIVE)
        .thread_name("envd")
        .build()
}

/// One heap that keeps its transfer buffers touches the fewest fresh pages.
fn tune_allocator() {
    let settings = [
        (libc::M_ARENA_MAX, 1),
        (libc::M_MMAP_THRESHOLD, 1 << 20),
        (libc::M_TRIM_THRESHOLD, 4 << 20),
    ];
    for (parameter, value) in settings {
        // SAFETY: it takes no pointers, and no other thread exists yet.
        unsafe { libc::mallopt(parameter, value) };
    }
}

/// Runs work that may wait for the disk. It finishes even if the call is cancelled.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> tonic::Result<T> + Send + 'static,
) -> tonic::Result<T> {
    tokio::task::spawn_blocking(work).await.or_internal("running envd's blocking work")?
}
