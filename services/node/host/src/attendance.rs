//! The node service's side of its keeper: it finds the one that runs, or starts one.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coppice_proto::{
    Link,
    internal::{AttendRequest, KeeperInfo, keeper_client::KeeperClient},
};
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use tonic::Streaming;

use crate::{
    child::{Child, Settings},
    isolation,
};

/// Keeps a keeper that dies at once from being started in a tight loop.
const RESTART_AFTER: Duration = Duration::from_millis(500);

pub struct Attendance {
    settings: Settings,
    stream: Streaming<KeeperInfo>,
    info: watch::Sender<KeeperInfo>,
}

impl Attendance {
    pub async fn begin(settings: Settings) -> Result<Self> {
        let (stream, info) = attend_or_start(&settings).await?;
        Ok(Self { settings, stream, info: watch::Sender::new(info) })
    }

    pub fn info(&self) -> watch::Receiver<KeeperInfo> {
        self.info.subscribe()
    }

    /// Replaces a keeper that died. Returns only if that fails.
    pub async fn keep_up(&mut self) -> anyhow::Error {
        loop {
            let _ = self.stream.message().await;
            tracing::error!("the keeper or its disk server died, and running sandboxes with it");
            sleep(RESTART_AFTER).await;
            match attend_or_start(&self.settings).await {
                Ok((stream, info)) => {
                    self.stream = stream;
                    self.info.send_replace(info);
                }
                Err(error) => return error,
            }
        }
    }

    /// Returns once the keeper has gone, as one without sandboxes does.
    pub async fn end(self) -> Result<()> {
        drop(self.stream);
        let lock = isolation::keeper_lock(&self.settings.data_dir)?;
        Ok(spawn_blocking(move || lock.lock()).await??)
    }
}

async fn attend_or_start(settings: &Settings) -> Result<(Streaming<KeeperInfo>, KeeperInfo)> {
    let (stream, info) = match attend().await {
        Ok(attended) => attended,
        Err(_) => {
            let mut keeper = Child::Keeper.start(settings).await?;
            tokio::spawn(async move { keeper.wait().await });
            attend().await?
        }
    };
    ensure!(
        info.version == coppice_keeper::VERSION,
        "sandboxes of another release still run here: start that release, and stop it cleanly"
    );
    Ok((stream, info))
}

async fn attend() -> Result<(Streaming<KeeperInfo>, KeeperInfo)> {
    let mut keeper = KeeperClient::new(Link::unix(isolation::KEEPER_SOCKET.into()));
    let mut stream = keeper.attend(AttendRequest {}).await?.into_inner();
    let info = stream.message().await?.context("the keeper said nothing")?;
    Ok((stream, info))
}
