//! The gRPC contract: checks requests, and keeps each volume to one call at a time.

use std::{collections::HashMap, mem, sync::Arc};

use coppice_layers::BLOCK_BYTES;
use coppice_proto::{
    OrInternal, Reason, ids,
    internal::{
        self, AttachVolumeRequest, DetachRequest, DetachResponse, EvictResponse, LayerIds,
        ListIdleRequest, Measurement, SealRequest, SealResponse, Stacks, ThrottleRequest,
        ThrottleResponse, UploadResponse, disk_server_server::DiskServer,
    },
};
use futures::future::try_join_all;
use parking_lot::Mutex;
use tonic::{Request, Response, Result, Status};

use crate::{blocking, storage::Storage, volume::Volume};

const MAX_SIZE: u64 = 16 << 40;

/// Locked while the volume is being attached, so that a Detach cannot overtake that.
type Slot = Arc<tokio::sync::Mutex<Option<Volume>>>;

pub struct Service {
    storage: Arc<Storage>,
    volumes: Arc<Mutex<HashMap<String, Slot>>>,
}

impl Service {
    pub fn new(storage: Arc<Storage>) -> Self {
        Self { storage, volumes: Arc::default() }
    }

    pub async fn detach_all(&self) {
        let volumes = mem::take(&mut *self.volumes.lock());
        blocking(move || drop(volumes)).await;
    }
}

#[tonic::async_trait]
impl DiskServer for Service {
    async fn attach(
        &self,
        request: Request<AttachVolumeRequest>,
    ) -> Result<Response<internal::Volume>> {
        let request = request.into_inner();
        check_attach(&request)?;
        let (id, slot) = (request.volume_id.clone(), Slot::default());
        let mut place = slot.clone().lock_owned().await;
        if !Arc::ptr_eq(self.volumes.lock().entry(id.clone()).or_insert(slot.clone()), &slot) {
            return Err(Reason::InvalidArgument.error(format!("volume {id} is already attached")));
        }

        let (storage, volumes) = (self.storage.clone(), self.volumes.clone());
        // In a task of its own, so that a cancelled call leaves no empty slot.
        let attaching = tokio::spawn(async move {
            let (volume, reply) = Volume::attach(&storage, request).await.inspect_err(|_| {
                volumes.lock().retain(|_, other| !Arc::ptr_eq(other, &slot));
            })?;
            *place = Some(volume);
            Ok(Response::new(reply))
        });
        attaching.await.or_internal("attaching a volume")?
    }

    async fn seal(&self, request: Request<SealRequest>) -> Result<Response<SealResponse>> {
        let request = request.into_inner();
        let id = &request.volume_id;
        let unknown = not_attached(id);
        let Some(slot) = self.volumes.lock().get(id).cloned() else { return Err(unknown) };
        let (mut place, storage) = (slot.lock_owned().await, self.storage.clone());
        blocking(move || place.as_mut().ok_or(unknown)?.seal(&storage, request))
            .await
            .map(Response::new)
    }

    async fn throttle(
        &self,
        request: Request<ThrottleRequest>,
    ) -> Result<Response<ThrottleResponse>> {
        let ThrottleRequest { volume_id, lifted } = request.into_inner();
        let slot = self.volumes.lock().get(&volume_id).cloned();
        let place = slot.ok_or_else(|| not_attached(&volume_id))?.lock_owned().await;
        place.as_ref().ok_or_else(|| not_attached(&volume_id))?.disk.throttle.set_lifted(lifted);
        Ok(Response::new(ThrottleResponse {}))
    }

    async fn detach(&self, request: Request<DetachRequest>) -> Result<Response<DetachResponse>> {
        let slot = self.volumes.lock().remove(&request.get_ref().volume_id);
        if let Some(slot) = slot {
            let volume = slot.lock().await.take();
            blocking(move || drop(volume)).await;
        }
        Ok(Response::new(DetachResponse {}))
    }

    async fn upload(&self, request: Request<LayerIds>) -> Result<Response<UploadResponse>> {
        let ids = request.into_inner().ids;
        check_ids(&ids)?;
        self.storage.cache.upload(&ids).await?;
        Ok(Response::new(UploadResponse {}))
    }

    async fn measure(&self, request: Request<LayerIds>) -> Result<Response<Measurement>> {
        let ids = request.into_inner().ids;
        check_ids(&ids)?;
        let layers = try_join_all(ids.iter().map(|id| self.storage.cache.layer(id))).await;
        // Only images are measured, and a bad one is its author's fault.
        let layers = layers.map_err(|status| match Reason::of(&status) {
            Some(Reason::DataLost) => Reason::ImageInvalid.error(status.message()),
            _ => status,
        })?;
        let bytes = layers.iter().map(|layer| layer.size()).max().unwrap_or(0);
        Ok(Response::new(Measurement { bytes }))
    }

    async fn list_idle(&self, _: Request<ListIdleRequest>) -> Result<Response<LayerIds>> {
        Ok(Response::new(LayerIds { ids: self.storage.cache.idle() }))
    }

    async fn evict(&self, request: Request<LayerIds>) -> Result<Response<EvictResponse>> {
        let (ids, storage) = (request.into_inner().ids, self.storage.clone());
        check_ids(&ids)?;
        blocking(move || storage.evict(&ids)).await;
        Ok(Response::new(EvictResponse {}))
    }
}

fn not_attached(id: &str) -> Status {
    Reason::InvalidArgument.error(format!("volume {id} is not attached"))
}

fn check_attach(request: &AttachVolumeRequest) -> Result<()> {
    if request.volume_id.is_empty() {
        return Err(Reason::InvalidArgument.error("a volume needs an id"));
    }
    for (name, size, least) in
        [("disk", request.disk_bytes, BLOCK_BYTES), ("memory", request.memory_bytes, 0)]
    {
        if !(least..=MAX_SIZE).contains(&size) || !size.is_multiple_of(BLOCK_BYTES) {
            return Err(Reason::ImpossibleSize.error(format!(
                "{name} of {size} bytes: it must be whole blocks of {BLOCK_BYTES}, up to 16 TiB"
            )));
        }
    }
    check_ids(request.stacks.iter().flat_map(Stacks::layers))
}

fn check_ids<'a>(ids: impl IntoIterator<Item = &'a String>) -> Result<()> {
    match ids.into_iter().find(|id| !ids::is_layer(id)) {
        Some(id) => Err(Reason::InvalidArgument.error(format!("{id:.64} is not a layer id"))),
        None => Ok(()),
    }
}
