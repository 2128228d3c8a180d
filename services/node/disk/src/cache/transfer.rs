//! Layers to and from layer storage. However many callers want one, it travels once.

use std::{collections::HashSet, io, sync::Arc};

use bytes::Bytes;
use coppice_layers::{Error, Layer, Source};
use coppice_proto::{
    CHUNK_BYTES, OrInternal, Reason,
    internal::{LayerIds, PutLayerRequest, ReadLayerRequest},
};
use futures::future::try_join_all;
use tempfile::{NamedTempFile, TempPath};
use tokio::{io::AsyncWriteExt, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Result, Status};

use super::{Cache, Pin, entry::Entry};
use crate::blocking;

impl Cache {
    /// Opens a layer, fetching it if need be.
    pub async fn layer(self: &Arc<Self>, id: &str) -> Result<Arc<Layer>> {
        let pin = self.pin(id);
        let mut place = None;
        let load = async {
            if let Some(layer) = self.reopen(&pin.entry).await? {
                return Ok(layer);
            }
            let _turn = self.downloads.acquire().await;
            let permit = self.backlog.clone().acquire_owned().await.or_internal("fetching")?;
            let (layer, file) = self.fetch(id).await?;
            pin.entry.fetched(file);
            place = Some(permit);
            Ok::<_, Status>(layer)
        };
        let layer = pin.entry.layer.get_or_try_init(|| load).await?.clone();
        if let Some(place) = place {
            self.settle(&pin.entry, place);
        }
        Ok(layer)
    }

    /// `None` if there is no file, or only a damaged one.
    async fn reopen(&self, entry: &Arc<Entry>) -> Result<Option<Arc<Layer>>> {
        if entry.is_absent() {
            return Ok(None);
        }
        let (opening, descriptors) = (entry.clone(), self.descriptors.clone());
        match blocking(move || opening.open(&descriptors)).await {
            Ok(layer) => Ok(Some(Arc::new(layer))),
            Err(error) if is_lost(&error) => {
                tracing::warn!(layer = entry.id, %error, "dropping a cached layer");
                entry.remove();
                Ok(None)
            }
            Err(error) => Err(layer_error(&entry.id, &error)),
        }
    }

    async fn fetch(&self, id: &str) -> Result<(Arc<Layer>, TempPath)> {
        const DOING: &str = "writing a fetched layer";
        let failed = |status| store_error(&format!("fetching layer {id}"), &status);
        let request = ReadLayerRequest { layer_id: id.into(), offset: 0, length: None };
        let mut chunks = self.store.clone().read(request).await.map_err(failed)?.into_inner();

        let scratch = self.scratch.clone();
        let file = blocking(|| NamedTempFile::new_in(scratch)).await.or_internal(DOING)?;
        let (file, path) = file.into_parts();
        let mut file = tokio::fs::File::from_std(file);
        while let Some(chunk) = chunks.message().await.map_err(failed)? {
            file.write_all(&chunk.data).await.or_internal(DOING)?;
        }
        file.flush().await.or_internal(DOING)?;

        let file = file.into_std().await;
        let layer = blocking(|| Layer::verify(&file).and_then(|()| Layer::open(Arc::new(file))));
        Ok((Arc::new(layer.await.map_err(|error| layer_error(id, &error))?), path))
    }

    pub async fn upload(self: &Arc<Self>, ids: &[String]) -> Result<()> {
        let mut pins = Vec::from_iter(ids.iter().map(|id| self.pin(id)));
        pins.retain(|pin| !pin.entry.stored.initialized());
        if pins.is_empty() {
            return Ok(());
        }
        let unsure = LayerIds { ids: pins.iter().map(|pin| pin.id().into()).collect() };
        let missing = self.store.clone().missing(unsure).await;
        let missing = missing.map_err(|status| store_error("looking for layers", &status))?;
        let missing = HashSet::<_>::from_iter(missing.into_inner().ids);

        let uploads = pins.iter().map(|pin| {
            pin.entry.stored.get_or_try_init(|| async {
                if missing.contains(pin.id()) { self.put(pin).await } else { Ok(()) }
            })
        });
        try_join_all(uploads).await.map(drop)
    }

    async fn put(self: &Arc<Self>, pin: &Pin) -> Result<()> {
        let id = pin.id();
        if pin.entry.is_absent() {
            return Err(Reason::DataLost.error(format!("layer {id} is neither cached nor stored")));
        }
        let layer = self.layer(id).await?;
        let _turn = self.uploads.acquire().await;
        self.pack(&pin.entry).await.or_internal("writing a sealed layer")?;

        let (sender, messages) = mpsc::channel(2);
        let (layer_id, source) = (id.to_owned(), layer.source());
        let reading = blocking(move || send(layer_id, &*source, &sender));
        let mut store = self.store.clone();
        let (read, put) = tokio::join!(reading, store.put(ReceiverStream::new(messages)));
        read.or_internal("reading a cached layer")?;
        put.map(drop).map_err(|status| store_error(&format!("storing layer {id}"), &status))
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

fn is_lost(error: &Error) -> bool {
    match error {
        Error::Io(error) => error.kind() == io::ErrorKind::NotFound,
        error => matches!(error, Error::Damaged(_)),
    }
}

fn layer_error(id: &str, error: &Error) -> Status {
    let reason = if is_lost(error) { Reason::DataLost } else { Reason::Internal };
    reason.error(format!("layer {id}: {error}"))
}

fn store_error(doing: &str, status: &Status) -> Status {
    let reason = match status.code() {
        Code::NotFound => Reason::DataLost,
        _ => Reason::of(status).unwrap_or(Reason::Unavailable),
    };
    reason.error(format!("{doing}: {}", status.message()))
}
