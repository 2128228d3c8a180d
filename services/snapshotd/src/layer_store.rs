//! The LayerStore service.

use std::io::{ErrorKind, SeekFrom};

use coppice_proto::{
    CHUNK_BYTES, OrInternal, Reason, Replies,
    internal::{
        LayerChunk, LayerIds, PutLayerRequest, PutLayerResponse, ReadLayerRequest,
        layer_store_server::LayerStore,
    },
};
use coppice_records::Records;
use futures::StreamExt;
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
}

#[tonic::async_trait]
impl LayerStore for Layers {
    type ReadStream = Replies<LayerChunk>;

    async fn missing(&self, call: Request<LayerIds>) -> Result<Response<LayerIds>> {
        let mut ids = call.into_inner().ids;
        ids.retain(|id| !self.directory.path(id).is_ok_and(|path| path.exists()));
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
        let mut file = match File::open(self.directory.path(&layer_id).or_internal(READING)?).await
        {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(Reason::DataLost.error(format!("layer {layer_id} is not in storage")));
            }
            opened => opened.or_internal(READING)?,
        };
        file.seek(SeekFrom::Start(offset)).await.or_internal(READING)?;
        let chunks =
            ReaderStream::with_capacity(file.take(length.unwrap_or(u64::MAX)), CHUNK_BYTES);
        let chunks = chunks.map(|data| data.map(|data| LayerChunk { data }).or_internal(READING));
        Ok(Response::new(chunks.boxed()))
    }

    async fn unreachable(&self, call: Request<LayerIds>) -> Result<Response<LayerIds>> {
        let ids = collector::unreachable(&self.records, call.into_inner().ids).await?;
        Ok(Response::new(LayerIds { ids }))
    }
}
