//! The disk server's process. One that served FUSE to itself could not be killed while it waited
//! for its own answer.

use std::fs::File;

use anyhow::{Context, Result};
use coppice_disk::{Config, Rate, Server};
use coppice_proto::Link;
use coppice_telemetry::traced;
use tokio::{
    io::{AsyncReadExt, stdin},
    signal::unix::{SignalKind, signal},
};

use crate::{CACHE, child::Settings, isolation};

/// Serves until stdin closes, as it does when the keeper dies.
pub async fn serve(settings: Settings) -> Result<()> {
    // A service manager may signal every process at once, and this one must stop last.
    let _ignored = signal(SignalKind::terminate())?;
    let cache = settings.data_dir.join(CACHE);
    isolation::create_private_directory(&cache)?;
    // Waits for the server of a killed keeper, which may still be on its way out.
    File::open(&cache)?.lock()?;

    let config = Config {
        socket: isolation::DISK_SOCKET.into(),
        mount: isolation::FILES.into(),
        cache,
        cache_bytes: settings.cache_bytes,
        layer_store: traced(Link::unix(isolation::SNAPSHOTD_SOCKET.into())),
        front_end: settings.disk.front_end(),
        rate: Rate { bytes: settings.disk_bandwidth, operations: settings.disk_operations },
    };
    let server = Server::start(config).await.context("starting the disk server")?;
    coppice_telemetry::serve_to_parent(isolation::METRICS_SOCKET.as_ref())?;
    println!("ready");
    Ok(server.run(async { drop(stdin().read_u8().await) }).await?)
}
