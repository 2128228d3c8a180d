//! Opening and uploading layers. However many callers want one, it is done once.

use std::{collections::HashSet, io, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_layers::{Error, Layer, Source};
use coppice_proto::{
    CHUNK_BYTES, OrInternal, Reason,
    internal::{LayerIds, PutLayerRequest},
};
use futures::future::try_join_all;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Result, Status};

use super::{
    Cache, Pin,
    remote::{store_error, within},
};
use crate::{blocking, patience};

/// Longer than snapshotd tries, so that its own account of a failure comes first.
const PATIENCE: Duration = Duration::from_secs(120);
const SLOWEST_BYTES_A_SECOND: u64 = 256 << 10;

impl Cache {
    /// Opens a layer, fetching its index if need be.
    pub async fn layer(self: &Arc<Self>, id: &str) -> Result<Arc<Layer>> {
        let pin = Arc::new(self.pin(id));
        // The work keeps the pin, in case the caller leaves.
        let opening = pin.clone();
        let open = || blocking(move || opening.entry.open().map(Arc::new));
        pin.entry.layer.get_or_try_init(open).await.cloned().map_err(|error| layer_error(id, error))
    }

    pub async fn upload(self: &Arc<Self>, ids: &[String]) -> Result<()> {
        let missing = self.ask_which_are_stored(ids).await?;
        let uploads = missing.iter().map(|pin| pin.entry.stored.get_or_try_init(|| self.put(pin)));
        let outcome = try_join_all(uploads).await.map(drop);
        self.remote.grown.notify_one();
        outcome
    }

    /// Returns the others.
    pub(super) async fn ask_which_are_stored(self: &Arc<Self>, ids: &[String]) -> Result<Vec<Pin>> {
        let mut pins = Vec::from_iter(ids.iter().map(|id| self.pin(id)));
        pins.retain(|pin| !pin.entry.stored.initialized());
        if pins.is_empty() {
            return Ok(pins);
        }
        let unsure = LayerIds { ids: pins.iter().map(|pin| pin.id().into()).collect() };
        let missing = within(PATIENCE, self.remote.store.clone().missing(unsure)).await;
        let missing = missing.map_err(|status| store_error("looking for layers", &status))?;
        let missing = HashSet::<_>::from_iter(missing.into_inner().ids);
        for stored in pins.extract_if(.., |pin| !missing.contains(pin.id())) {
            let _ = stored.entry.stored.set(());
        }
        Ok(pins)
    }

    async fn put(self: &Arc<Self>, pin: &Pin) -> Result<()> {
        let id = pin.id();
        if pin.entry.is_absent() {
            return Err(Reason::DataLost.error(format!("layer {id} is neither cached nor stored")));
        }
        let layer = self.layer(id).await?;
        let _turn = self.uploads.acquire().await;
        match self.pack(&pin.entry).await {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                return Err(Reason::Unavailable.error(format!("the node's disk is full: {error}")));
            }
            packed => packed.or_internal("writing a sealed layer")?,
        }
        // A file that has rotted here must not be acknowledged as durable.
        let source = layer.source();
        let checked = source.clone();
        let size = blocking(move || Layer::check(checked)).await;
        let size = size.map_err(|error| layer_error(id, error))?;

        let (sender, messages) = mpsc::channel(2);
        let (layer_id, mut store) = (id.to_owned(), self.remote.store.clone());
        let reading = async {
            let read = blocking(move || send(layer_id, &*source, &sender)).await;
            read.map_err(|error| layer_error(id, error.into()))
        };
        let storing = async {
            let limit = PATIENCE + Duration::from_secs(size / SLOWEST_BYTES_A_SECOND);
            let put = within(limit, store.put(ReceiverStream::new(messages))).await;
            put.map_err(|status| store_error(&format!("storing layer {id}"), &status))
        };
        tokio::try_join!(biased; reading, storing)?;
        self.remote.figures.uploaded_bytes.increment(size);
        Ok(())
    }
}

/// Ends early if the receiver does.
fn send(
    layer_id: String,
    source: &dyn Source,
    messages: &mpsc::Sender<PutLayerRequest>,
) -> io::Result<()> {
    let size = source.size()?;
    let mut first = Some(PutLayerRequest { layer_id, size, data: Bytes::new() });
    for offset in (0..size).step_by(CHUNK_BYTES) {
        let mut data = vec![0; CHUNK_BYTES.min((size - offset) as usize)];
        source.read(offset, &mut data)?;
        let message = PutLayerRequest { data: data.into(), ..first.take().unwrap_or_default() };
        if messages.blocking_send(message).is_err() {
            break;
        }
    }
    Ok(())
}

pub fn layer_error(id: &str, error: Error) -> Status {
    let reason = match &error {
        Error::Io(error) => match patience::status_in(error) {
            Some(status) => return status.clone(),
            None if error.kind() == io::ErrorKind::UnexpectedEof => Reason::DataLost,
            None => Reason::Internal,
        },
        Error::Damaged(_) => Reason::DataLost,
        Error::Unsupported(_) | Error::NotADiff(_) => Reason::ImageInvalid,
    };
    reason.error(format!("layer {id}: {error}"))
}
