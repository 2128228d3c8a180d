//! What a node that is short of memory asks of a sandbox.

use std::time::Duration;

use coppice_records::keys;
use tonic::Result;

use super::{
    owner::Owner,
    phase::{Phase, Verb},
};

/// Keeps failing storage from being tried in a tight loop.
const AFTER_FAILURE: Duration = Duration::from_secs(1);

impl Owner {
    pub async fn stand_still(&mut self) -> Result<()> {
        self.vm()?.guest.machine.stop().await
    }

    pub async fn go_on(&mut self) -> Result<()> {
        self.vm()?.guest.machine.run().await
    }

    /// Whether it went to sleep. After an error it stands still.
    pub async fn make_room(&mut self) -> Result<bool> {
        if !self.is_running() {
            return Ok(false);
        }
        // It must not grow while it waits for its turn.
        self.stand_still().await?;
        let Err(error) = self.evict().await else { return Ok(true) };
        self.stand_still().await?;
        tokio::time::sleep(AFTER_FAILURE).await;
        Err(error)
    }

    pub async fn wake_if_asleep(&mut self) -> Result<()> {
        let drained = self.node.records().get(&keys::drained(&self.node.config.id)).await?;
        if self.phase() == Phase::Asleep && drained.is_none() {
            self.obey(Verb::Reach).await?;
        }
        Ok(())
    }
}
