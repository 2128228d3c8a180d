use std::{collections::HashSet, sync::Arc};

use bytes::Bytes;
use coppice_layers::Stack;
use coppice_proto::{Reason, internal::Stacks};
use tokio::sync::RwLock;
use tonic::Result;

use crate::{
    blocking,
    cache::{Cache, Pin, layer_error},
    fuse::Files,
    merge::Merges,
    stacks::SharedStacks,
    throttle::{Drive, Rate},
    ublk, working_set,
};

/// It has to fit in one gRPC message.
const MAX_DEVICE_STATE: u64 = 3 << 20;
const EVICTION_BATCH: usize = 32;

/// What all volumes share.
pub struct Storage {
    pub cache: Arc<Cache>,
    pub stacks: SharedStacks,
    pub files: Arc<Files>,
    pub devices: Option<Arc<ublk::Pool>>,
    pub merges: Arc<Merges>,
    /// Keeps an attach from finding a shared stack whose layers have just left the cache.
    pub evicting: RwLock<()>,
    pub rate: Rate,
}

impl Storage {
    pub fn evict(&self, ids: &[String]) {
        for batch in ids.chunks(EVICTION_BATCH) {
            let evicting = self.evicting.blocking_write();
            let (evicted, remains): (HashSet<_>, Vec<_>) =
                batch.iter().filter_map(|id| Some((id.clone(), self.cache.evict(id)?))).unzip();
            self.stacks.forget(&evicted);
            drop(evicting);
            self.files.forget(&evicted);
            drop(remains);
        }
    }

    pub async fn pin(&self, stacks: &Stacks) -> Vec<Pin> {
        let _not_evicting = self.evicting.read().await;
        stacks.layers().map(|id| self.cache.pin(id)).collect()
    }

    pub async fn stack(&self, ids: &[String], size: u64, of: &str) -> Result<Arc<Stack>> {
        let stack = self.stacks.get(ids, &self.cache).await?;
        if stack.size() > size {
            let message = format!("{of} of {size} bytes has layers of {}", stack.size());
            return Err(Reason::ImpossibleSize.error(message));
        }
        Ok(stack)
    }

    /// With the working set that came with it.
    pub async fn device_state(&self, id: &str) -> Result<(Bytes, Vec<u32>)> {
        if id.is_empty() {
            return Ok(Default::default());
        }
        let layer = self.cache.layer(id).await?;
        check_device_state(layer.size().saturating_sub(working_set::MAX_ADDED_BYTES))?;
        let mut state = vec![0; layer.size() as usize];
        let read = blocking(move || layer.read(0, &mut state).map(|()| state.into()));
        read.await.map(working_set::split).map_err(|error| layer_error(id, error.into()))
    }

    pub async fn device(&self, disk: &Arc<Drive>) -> Option<ublk::Device> {
        let device = self.devices.as_ref()?.serve(disk.clone()).await;
        device.inspect_err(|error| tracing::warn!(%error, "no ublk device; using a FUSE file")).ok()
    }
}

pub fn check_device_state(size: u64) -> Result<()> {
    if size > MAX_DEVICE_STATE {
        let message = format!("device state of {size} bytes: the limit is {MAX_DEVICE_STATE}");
        return Err(Reason::ImpossibleSize.error(message));
    }
    Ok(())
}
