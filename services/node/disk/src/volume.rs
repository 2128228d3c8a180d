//! One VM's disk and memory stacks.

use std::{
    collections::HashSet,
    fs::{self, OpenOptions},
    os::unix::fs::OpenOptionsExt,
    sync::Arc,
};

use bytes::Bytes;
use coppice_layers::{Disk, Layer, Stack};
use coppice_proto::{
    OrInternal, Reason,
    internal::{self, AttachVolumeRequest, SealRequest, SealResponse, Stacks, volume},
};
use tokio::sync::RwLock;
use tonic::Result;

use crate::{
    blocking,
    cache::{Cache, Pin, Room},
    fuse::{Files, Grant},
    stacks::SharedStacks,
    ublk,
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
    /// Keeps an attach from finding a shared stack whose layers have just left the cache.
    pub evicting: RwLock<()>,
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

    async fn pin(&self, stacks: &Stacks) -> Vec<Pin> {
        let _not_evicting = self.evicting.read().await;
        stacks.layers().map(|id| self.cache.pin(id)).collect()
    }

    async fn stack(&self, ids: &[String], size: u64, of: &str) -> Result<Arc<Stack>> {
        let stack = self.stacks.get(ids, &self.cache).await?;
        if stack.size() > size {
            let message = format!("{of} of {size} bytes has layers of {}", stack.size());
            return Err(Reason::ImpossibleSize.error(message));
        }
        Ok(stack)
    }

    async fn device_state(&self, id: &str) -> Result<Bytes> {
        if id.is_empty() {
            return Ok(Bytes::new());
        }
        let layer = self.cache.layer(id).await?;
        check_device_state(layer.size())?;
        let mut state = vec![0; layer.size() as usize];
        let read = blocking(move || layer.read(0, &mut state).map(|()| state.into()));
        read.await.or_internal("reading the device state")
    }

    async fn device(&self, disk: &Arc<Disk>) -> Option<ublk::Device> {
        let device = self.devices.as_ref()?.serve(disk.clone()).await;
        device.inspect_err(|error| tracing::warn!(%error, "no ublk device; using a FUSE file")).ok()
    }
}

pub struct Volume {
    // The front ends come first, so that they end before the pins do.
    _device: Option<ublk::Device>,
    _files: Vec<Grant>,
    disk: Arc<Disk>,
    memory_bytes: u64,
    stacks: Stacks,
    pins: Vec<Pin>,
}

impl Volume {
    pub async fn attach(
        storage: &Storage,
        request: AttachVolumeRequest,
    ) -> Result<(Self, internal::Volume)> {
        let AttachVolumeRequest { uid, disk_bytes, memory_bytes, stacks, .. } = request;
        let stacks = stacks.unwrap_or_default();
        let pins = storage.pin(&stacks).await;
        let (below, memory, device_state) = tokio::try_join!(
            storage.stack(&stacks.disk, disk_bytes, "a disk"),
            storage.stack(&stacks.memory, memory_bytes, "memory"),
            storage.device_state(&stacks.devices),
        )?;

        let mut files = Vec::new();
        let mut keep = |grant: Grant| {
            let name = grant.name();
            files.push(grant);
            name
        };
        let disk = Arc::new(Disk::new(below, disk_bytes, storage.cache.scratch().into()));
        let device = storage.device(&disk).await;
        let location = match &device {
            Some(device) => volume::Disk::DiskDevice(device.path().into()),
            None => volume::Disk::DiskFile(keep(storage.files.add_disk(disk.clone(), uid))),
        };
        let memory_file = if stacks.memory.is_empty() {
            String::new()
        } else {
            keep(storage.files.add_memory(&stacks.memory, memory, memory_bytes, uid))
        };
        let volume = Self { _device: device, _files: files, disk, memory_bytes, stacks, pins };
        Ok((volume, internal::Volume { disk: Some(location), memory_file, device_state }))
    }

    /// The guest is stopped meanwhile, so this only builds indexes. The cache writes the files later.
    pub fn seal(&mut self, storage: &Storage, request: SealRequest) -> Result<SealResponse> {
        let SealRequest { memory_diffs, device_state, .. } = request;
        check_device_state(device_state.len() as u64)?;
        let mut room = storage.cache.reserve(memory_diffs.len() + 2)?;
        let diffs = memory_diffs.iter().map(|path| self.open_diff(path));
        let diffs = diffs.collect::<Result<Vec<_>>>()?;

        // Nothing fails from here on.
        let mut response = SealResponse::default();
        if let Some((layer, stack)) = self.disk.seal() {
            response.added_disk_bytes = layer.data_bytes();
            let id = self.add(&mut room, layer);
            self.stacks.disk.push(id);
            storage.stacks.insert(&self.stacks.disk, stack);
        }
        for (path, layer) in memory_diffs.iter().zip(diffs) {
            response.added_memory_bytes += layer.data_bytes();
            let id = self.add(&mut room, Arc::new(layer));
            self.stacks.memory.push(id);
            if let Err(error) = fs::remove_file(path) {
                tracing::warn!(path, %error, "cannot unlink a memory diff");
            }
        }
        if !device_state.is_empty() {
            self.stacks.devices = self.add(&mut room, Arc::new(Layer::from_bytes(&device_state)));
        }
        Ok(SealResponse { stacks: Some(self.stacks.clone()), ..response })
    }

    fn add(&mut self, room: &mut Room, layer: Arc<Layer>) -> String {
        let pin = room.add(layer);
        let id = pin.id().to_owned();
        self.pins.push(pin);
        id
    }

    fn open_diff(&self, path: &str) -> Result<Layer> {
        let refuse = |why: String| Reason::InvalidArgument.error(format!("diff {path}: {why}"));
        // A hypervisor made it, and may have put a link or a pipe in its place.
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = OpenOptions::new().read(true).custom_flags(flags).open(path);
        let layer = file.map_err(Into::into).and_then(Layer::from_sparse);
        let layer = layer.map_err(|error| refuse(error.to_string()))?;
        if layer.size() > self.memory_bytes {
            return Err(refuse(format!("larger than the memory, {} bytes", self.memory_bytes)));
        }
        Ok(layer)
    }
}

fn check_device_state(size: u64) -> Result<()> {
    if size > MAX_DEVICE_STATE {
        let message = format!("device state of {size} bytes: the limit is {MAX_DEVICE_STATE}");
        return Err(Reason::ImpossibleSize.error(message));
    }
    Ok(())
}
