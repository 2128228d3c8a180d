//! One VM's disk and memory stacks.

use std::{
    fs::{self, OpenOptions},
    os::unix::fs::OpenOptionsExt,
    sync::Arc,
};

use coppice_layers::{Disk, Layer, Stack};
use coppice_proto::{
    Reason,
    internal::{self, AttachVolumeRequest, SealRequest, SealResponse, Stacks, volume},
};
use tokio_util::task::AbortOnDropHandle;
use tonic::Result;

use crate::{
    cache::Pin,
    fuse::{Content, Grant, Memory},
    merge::Chain,
    storage::{Storage, check_device_state},
    throttle::Drive,
    ublk, working_set,
};

pub struct Volume {
    // The front ends come first, so that they end before the pins do.
    _device: Option<ublk::Device>,
    _disk_file: Option<Grant>,
    memory_file: Option<(Grant, Memory)>,
    _prefetch: Option<AbortOnDropHandle<()>>,
    pub disk: Arc<Drive>,
    memory_bytes: u64,
    disk_layers: Chain,
    memory_layers: Chain,
    devices: String,
    pins: Vec<Pin>,
}

impl Volume {
    pub async fn attach(
        storage: &Storage,
        request: AttachVolumeRequest,
    ) -> Result<(Self, internal::Volume)> {
        let AttachVolumeRequest {
            uid, disk_bytes, memory_bytes, stacks, for_reading_ahead, ..
        } = request;
        let stacks = stacks.unwrap_or_default();
        let pins = storage.pin(&stacks).await;
        let (below, stack, (device_state, predicted)) = tokio::try_join!(
            storage.stack(&stacks.disk, disk_bytes, "a disk"),
            storage.stack(&stacks.memory, memory_bytes, "memory"),
            storage.device_state(&stacks.devices),
        )?;
        let disk_layers = Chain::new(stacks.disk, below.layers(), 0);
        let memory_layers = Chain::new(stacks.memory, stack.layers(), stack.layers().len());

        let memory_file = (!memory_layers.ids.is_empty()).then(|| {
            storage.files.add_memory(&memory_layers.ids, stack, memory_bytes, predicted, uid)
        });
        let cold = memory_file.as_ref().filter(|(grant, _)| grant.is_first).map(|(_, it)| it);
        let units = cold.map(|it| it.read_first.units()).unwrap_or_default();
        let read_first = working_set::first_spans(&units);
        let prefetch = cold.filter(|_| pins.iter().any(Pin::is_remote)).map(|memory| {
            AbortOnDropHandle::new(tokio::spawn(working_set::prefetch(memory.stack.clone(), units)))
        });

        let disk = Disk::new(below, disk_bytes, storage.cache.scratch().into());
        let disk = Arc::new(Drive::new(disk, storage.rate));
        let device = if for_reading_ahead { None } else { storage.device(&disk).await };
        let disk_file = device.is_none().then(|| storage.files.add_disk(disk.clone(), uid));
        let location = device.as_ref().map(|device| volume::Disk::DiskDevice(device.path().into()));
        let reply = internal::Volume {
            disk: location.or(disk_file.as_ref().map(|file| volume::Disk::DiskFile(file.name()))),
            memory_file: memory_file.as_ref().map(|(file, _)| file.name()).unwrap_or_default(),
            device_state,
            read_first,
        };
        let mut volume = Self {
            _device: device,
            _disk_file: disk_file,
            memory_file,
            _prefetch: prefetch,
            disk,
            memory_bytes,
            disk_layers,
            memory_layers,
            devices: stacks.devices,
            pins,
        };
        volume.plan_merges(storage);
        Ok((volume, reply))
    }

    /// The guest is stopped meanwhile, so this only builds indexes. The cache writes the files later.
    pub fn seal(&mut self, storage: &Storage, request: SealRequest) -> Result<SealResponse> {
        let SealRequest { memory_diffs, device_state, keep_layers, .. } = request;
        check_device_state(device_state.len() as u64)?;
        let mut room = storage.cache.reserve(memory_diffs.len() + 2)?;
        let diffs = memory_diffs.iter().map(|path| self.open_diff(path));
        let diffs = diffs.collect::<Result<Vec<_>>>()?;

        // Nothing fails from here on.
        if !keep_layers {
            self.adopt_merges();
        }
        let mut response = SealResponse::default();
        if let Some((layer, stack)) = self.disk.seal() {
            response.added_disk_bytes = layer.data_bytes();
            let pin = room.add(layer.clone());
            self.disk_layers.push(&pin, layer);
            self.pins.push(pin);
            storage.stacks.insert(&self.disk_layers.ids, stack);
        }
        for (path, layer) in memory_diffs.iter().zip(diffs.into_iter().map(Arc::new)) {
            response.added_memory_bytes += layer.data_bytes();
            let pin = room.add(layer.clone());
            self.memory_layers.push(&pin, layer);
            self.pins.push(pin);
            if let Err(error) = fs::remove_file(path) {
                tracing::warn!(path, %error, "cannot unlink a memory diff");
            }
        }
        if !device_state.is_empty() {
            let read_first = self.memory_file.as_ref().map(|(_, memory)| memory.read_first.units());
            let content = working_set::join(&device_state, &read_first.unwrap_or_default());
            let pin = room.add(Arc::new(Layer::from_bytes(&content)));
            self.devices = pin.id().into();
            self.pins.push(pin);
        }
        if !keep_layers {
            self.plan_merges(storage);
        }
        let (disk, memory) = (self.disk_layers.ids.clone(), self.memory_layers.ids.clone());
        Ok(SealResponse {
            stacks: Some(Stacks { disk, memory, devices: self.devices.clone() }),
            ..response
        })
    }

    fn plan_merges(&mut self, storage: &Storage) {
        self.disk_layers.plan(&storage.merges, &storage.cache);
        self.memory_layers.plan(&storage.merges, &storage.cache);
    }

    /// Storage will collect the replaced layers, so the running VM has to stop reading them too.
    fn adopt_merges(&mut self) {
        let stack = |layers| Arc::new(Stack::default().with(layers));
        if let Some(pin) = self.disk_layers.adopt() {
            self.pins.push(pin);
            self.disk.rebase(stack(&self.disk_layers.layers));
        }
        if let Some(pin) = self.memory_layers.adopt() {
            self.pins.push(pin);
            if let Some((file, memory)) = &mut self.memory_file {
                memory.stack = stack(&self.memory_layers.layers[..self.memory_layers.mapped]);
                file.replace(Content::Memory(memory.clone()));
            }
        }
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
