//! The keeper's process. It starts the disk server, and ends with it: no VM can go on without.

use std::{
    fs::File,
    io::{Write, stdout},
    os::unix::fs::MetadataExt,
    process,
    time::Duration,
};

use anyhow::{Result, anyhow};
use coppice_keeper::{Config, Keeper};
use coppice_proto::Link;
use coppice_telemetry::{ServerLayer, traced};
use nix::sys::prctl;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};

use crate::{
    child::{Child, Settings},
    hypervisor, isolation,
};

/// A service that has not come by then died while the keeper started.
const FIRST_ATTENDANCE: Duration = Duration::from_secs(30);
const LOOK_AGAIN: Duration = Duration::from_millis(500);

pub async fn serve(settings: Settings) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let _ignored = signal(SignalKind::hangup())?;
    let mut lock = isolation::keeper_lock(&settings.data_dir)?;
    // Waits for a keeper that is on its way out.
    lock.lock()?;
    lock.set_len(0)?;
    write!(lock, "{}", process::id())?;

    // The disk server and hypervisors inherit this. Guests touch scattered pages, and each would
    // take 2 MiB on a host that uses huge pages by default.
    prctl::set_thp_disable(true)?;
    isolation::empty_jails()?;
    let mut disk_server = Child::DiskServer.start(&settings).await?;
    let lifeline = disk_server.stdin.take();
    let (launcher, hypervisor_reason) = hypervisor::choose(&settings).await?;
    let keeper = Keeper::new(Config {
        launcher,
        hypervisor_reason,
        disk_server: traced(Link::unix(isolation::DISK_SOCKET.into())),
        files: isolation::FILES.into(),
        disk_front_end: settings.disk.front_end().to_string(),
    });
    let connections = isolation::listen(isolation::KEEPER_SOCKET)?;
    // Each machine has a call open that waits for its end.
    let mut server = tonic::transport::Server::builder()
        .max_concurrent_streams(u32::MAX >> 1)
        .layer(ServerLayer);
    tokio::spawn(server.add_routes(keeper.routes()).serve_with_incoming(connections));
    writeln!(stdout(), "ready")?;

    let terminated = async {
        terminate.recv().await;
        keeper.until_attended(false).await;
    };
    let outcome = tokio::select! {
        () = unwanted(&keeper, &lock) => Ok(()),
        () = terminated => Ok(()),
        status = disk_server.wait() => Err(anyhow!("the disk server died ({})", status?)),
    };
    if outcome.is_ok() {
        keeper.destroy_all().await;
        drop(lifeline);
        disk_server.wait().await?;
    }
    outcome
}

/// Sandboxes wait for their service for as long as its data directory exists.
async fn unwanted(keeper: &Keeper, lock: &File) {
    let _ = timeout(FIRST_ATTENDANCE, keeper.until_attended(true)).await;
    loop {
        keeper.until_attended(false).await;
        if !keeper.has_sandboxes() || lock.metadata().is_ok_and(|it| it.nlink() == 0) {
            return;
        }
        sleep(LOOK_AGAIN).await;
    }
}
