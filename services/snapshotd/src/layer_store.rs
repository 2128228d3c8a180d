//! The LayerStore service. An overlaybd image's layers are foreign: they stay in its registry.

use std::io::{ErrorKind, SeekFrom};

use bytes::Bytes;
use coppice_oci::Registries;
use coppice_proto::{
    CHUNK_BYTES, OrInternal, Reason, Replies,
    internal::{
        ForeignLayerRecord, LayerChunk, LayerIds, PutLayerRequest, PutLayerResponse,
        ReadLayerRequest, layer_store_server::LayerStore,
    },
};
use coppice_records::{Records, keys};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt},
    task::spawn_blocking,
};
use tokio_util::io::ReaderStream;
use tonic::{Request, Response, Result, Streaming};

use crate::{collector, directory::Directory};

const STORING: &str = "storing a layer";
const READING: &str = "reading a stored layer";

pub struct Layers {
    pub records: Records,
    pub directory: Directory,
    pub registries: Registries,
}

#[tonic::async_trait]
impl LayerStore for Layers {
    type ReadStream = Replies<LayerChunk>;

    async fn missing(&self, call: Request<LayerIds>) -> Result<Response<LayerIds>> {
        let mut ids = Vec::new();
        for id in call.into_inner().ids {
            let stored = self.directory.path(&id).is_ok_and(|path| path.exists());
            if !stored && self.records.get(&keys::foreign_layer(&id))?.is_none() {
                ids.push(id);
            }
        }
        Ok(Response::new(LayerIds { ids }))
    }

    async fn put(
        &self,
        call: Request<Streaming<PutLayerRequest>>,
    ) -> Result<Response<PutLayerResponse>> {
        let mut parts = call.into_inner();
        let PutLayerRequest { layer_id, size, data } = parts.message().await?.unwrap_or_default();
        let partial = self.directory.begin().or_internal(STORING)?;
        let mut file = File::from_std(partial.reopen().or_internal(STORING)?);
        let (mut next, mut received) = (Some(data), 0);
        while let Some(data) = next.filter(|_| received <= size) {
            received += data.len() as u64;
            file.write_all(&data).await.or_internal(STORING)?;
            next = parts.message().await?.map(|part| part.data);
        }
        if received != size {
            let message = format!("a layer of {size} bytes arrived as {received}");
            return Err(Reason::InvalidArgument.error(message));
        }
        file.flush().await.or_internal(STORING)?;
        let directory = self.directory.clone();
        let kept = spawn_blocking(move || directory.keep(partial, &layer_id));
        kept.await.or_internal(STORING)?.or_internal(STORING)?;
        Ok(Response::new(PutLayerResponse {}))
    }

    async fn read(&self, call: Request<ReadLayerRequest>) -> Result<Response<Self::ReadStream>> {
        let ReadLayerRequest { layer_id, offset, length } = call.into_inner();
        let length = length.unwrap_or(u64::MAX);
        let (layer_size, data) = match self.records.get(&keys::foreign_layer(&layer_id))? {
            Some(foreign) => self.read_foreign(foreign.value, offset, length).await?,
            None => self.read_stored(&layer_id, offset, length).await?,
        };
        let first = LayerChunk { layer_size, ..LayerChunk::default() };
        let rest = data.map_ok(|data| LayerChunk { data, layer_size: 0 });
        Ok(Response::new(stream::iter([Ok(first)]).chain(rest).boxed()))
    }

    async fn unreachable(&self, call: Request<LayerIds>) -> Result<Response<LayerIds>> {
        let ids = collector::unreachable(&self.records, call.into_inner().ids).await?;
        Ok(Response::new(LayerIds { ids }))
    }
}

/// Each gives the layer's whole size, and the range.
impl Layers {
    async fn read_stored(
        &self,
        id: &str,
        offset: u64,
        length: u64,
    ) -> Result<(u64, Replies<Bytes>)> {
        let mut file = match File::open(self.directory.path(id).or_internal(READING)?).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(Reason::DataLost.error(format!("layer {id} is not in storage")));
            }
            opened => opened.or_internal(READING)?,
        };
        let size = file.metadata().await.or_internal(READING)?.len();
        file.seek(SeekFrom::Start(offset)).await.or_internal(READING)?;
        let chunks = ReaderStream::with_capacity(file.take(length), CHUNK_BYTES);
        Ok((size, chunks.map(|data| data.or_internal(READING)).boxed()))
    }

    async fn read_foreign(
        &self,
        layer: ForeignLayerRecord,
        offset: u64,
        length: u64,
    ) -> Result<(u64, Replies<Bytes>)> {
        let ForeignLayerRecord { image, digest, size, .. } = layer;
        let data = match length.min(size.saturating_sub(offset)) {
            0 => stream::empty().boxed(),
            length => {
                self.registries.read(&image.unwrap_or_default(), &digest, offset, length).await?
            }
        };
        Ok((size, data))
    }
}
