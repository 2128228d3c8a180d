//! The LayerStore service. An overlaybd image's layers are foreign: they stay in its registry.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_oci::Registries;
use coppice_proto::{
    Reason, Replies, ids,
    internal::{
        ForeignLayerRecord, LayerChunk, LayerIds, PutLayerRequest, PutLayerResponse,
        ReadLayerRequest, layer_store_server::LayerStore,
    },
};
use coppice_records::{Mirror, Records, keys};
use futures::{StreamExt, TryStreamExt, stream};
use tonic::{Request, Response, Result, Streaming};

use crate::{Bucket, exact::exactly, references::References};

const SENDER_PATIENCE: Duration = Duration::from_secs(120);
const BUCKET_PATIENCE: Duration = Duration::from_secs(20);
const LOOKUPS: usize = 16;

pub struct Layers {
    pub records: Records,
    pub bucket: Arc<dyn Bucket>,
    /// The id that the bucket and the records share.
    pub owner: String,
    pub references: References,
    pub foreign: Mirror<ForeignLayerRecord>,
    pub registries: Registries,
}

/// A layer can lose its last name while it is being written, and be collected before it is there.
/// So the collector looks at it again afterwards, however the write ends.
struct Writing<'a>(&'a References, &'a str);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.0.suspect(self.1);
    }
}

#[tonic::async_trait]
impl LayerStore for Layers {
    type ReadStream = Replies<LayerChunk>;

    async fn missing(&self, call: Request<LayerIds>) -> Result<Response<LayerIds>> {
        let look = |id: String| async move {
            let is_there = self.bucket.contains(checked(&id)?).await?
                || self.records.get(&keys::foreign_layer(&id)).await?.is_some();
            Result::<_>::Ok((!is_there).then_some(id))
        };
        let looked = stream::iter(call.into_inner().ids).map(look).buffered(LOOKUPS);
        let ids = looked.try_collect::<Vec<_>>().await?.into_iter().flatten().collect();
        Ok(Response::new(LayerIds { ids }))
    }

    async fn put(
        &self,
        call: Request<Streaming<PutLayerRequest>>,
    ) -> Result<Response<PutLayerResponse>> {
        let mut parts = call.into_inner();
        let PutLayerRequest { layer_id, size, data } = parts.message().await?.unwrap_or_default();
        let _writing = Writing(&self.references, checked(&layer_id)?);
        let data = stream::iter([Ok(data)]).chain(parts.map_ok(|part| part.data)).boxed();
        let data = exactly(size, data, SENDER_PATIENCE, Reason::InvalidArgument);
        self.bucket.write(&layer_id, size, data).await?;
        metrics::counter!("coppice_bucket_bytes_total", "direction" => "written").increment(size);
        Ok(Response::new(PutLayerResponse {}))
    }

    async fn read(&self, call: Request<ReadLayerRequest>) -> Result<Response<Self::ReadStream>> {
        let ReadLayerRequest { layer_id, offset, length } = call.into_inner();
        let (layer_size, data) =
            self.read_range(checked(&layer_id)?, offset, length.unwrap_or(u64::MAX)).await?;
        let first = LayerChunk { layer_size, ..LayerChunk::default() };
        let rest = data.map_ok(|data| LayerChunk { data, layer_size: 0 });
        Ok(Response::new(stream::iter([Ok(first)]).chain(rest).boxed()))
    }

    async fn unreachable(&self, call: Request<LayerIds>) -> Result<Response<LayerIds>> {
        Ok(Response::new(LayerIds { ids: self.garbage_among(call.into_inner().ids).await? }))
    }
}

/// Each gives the layer's whole size, and the range.
impl Layers {
    /// Asks the record store only as a last resort, so that guests read on while it is down.
    async fn read_range(
        &self,
        id: &str,
        offset: u64,
        length: u64,
    ) -> Result<(u64, Replies<Bytes>)> {
        let key = keys::foreign_layer(id);
        if let Some(foreign) = self.foreign.get(&key) {
            return self.read_foreign(foreign.value.clone(), offset, length).await;
        }
        if let Some((size, data)) = self.bucket.read(id, offset, length).await? {
            let due = length.min(size.saturating_sub(offset));
            metrics::counter!("coppice_bucket_bytes_total", "direction" => "read").increment(due);
            return Ok((size, exactly(due, data, BUCKET_PATIENCE, Reason::Unavailable)));
        }
        let lost = || Reason::DataLost.error(format!("layer {id} is not in storage"));
        let foreign = self.records.get(&key).await?.ok_or_else(lost)?;
        self.read_foreign(foreign.value, offset, length).await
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

fn checked(id: &str) -> Result<&str> {
    let invalid = || Reason::InvalidArgument.error(format!("{id:.64} is not a layer id"));
    ids::is_layer(id).then_some(id).ok_or_else(invalid)
}
