//! Reads layer storage through the cache of fetched pieces. Everything here blocks.

use std::{
    io,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use coppice_proto::{
    Link, Reason,
    internal::{ReadLayerRequest, layer_store_client::LayerStoreClient},
};
use tokio::{
    runtime::Handle,
    sync::{Notify, Semaphore},
};
use tonic::Status;

use super::{
    blocks::{Blocks, Key, PIECE_BYTES},
    figures::Figures,
};
use crate::patience;

const FETCHES: usize = 64;
const FETCH_DEADLINE: Duration = Duration::from_secs(30);

pub struct Remote {
    pub store: LayerStoreClient<Link>,
    pub blocks: Blocks,
    /// For `layers/` and the fetched pieces together.
    pub limit: u64,
    /// The size of `layers/`.
    pub kept_bytes: AtomicU64,
    /// Wakes the task that trims the cache.
    pub grown: Notify,
    pub figures: Figures,
    fetches: Semaphore,
    runtime: Handle,
}

impl Remote {
    pub fn new(store: Link, blocks: Blocks, limit: u64, figures: Figures) -> Self {
        Self {
            store: LayerStoreClient::new(store),
            blocks,
            limit,
            kept_bytes: AtomicU64::new(0),
            grown: Notify::new(),
            figures,
            fetches: Semaphore::new(FETCHES),
            runtime: Handle::current(),
        }
    }

    /// Pieces get what whole layers leave, but never so little that reads could only thrash.
    fn room_for_pieces(&self) -> u64 {
        self.limit.saturating_sub(self.kept_bytes.load(Relaxed)).max(self.limit / 8)
    }

    pub fn trim_pieces(&self) {
        self.figures.evicted_pieces.increment(self.blocks.shrink_to(self.room_for_pieces()));
    }

    /// Every answer from storage gives the layer's size, which goes into `size`.
    pub fn read(
        &self,
        layer: u128,
        size: &OnceLock<u64>,
        mut offset: u64,
        mut buffer: &mut [u8],
    ) -> io::Result<()> {
        while !buffer.is_empty() {
            let (key, inside) = ((layer, offset / PIECE_BYTES), offset % PIECE_BYTES);
            let (part, rest) =
                buffer.split_at_mut(buffer.len().min((PIECE_BYTES - inside) as usize));
            offset += part.len() as u64;
            if size.get().is_some_and(|&size| offset > size) {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.read_piece(key, size, inside, part)?;
            buffer = rest;
        }
        Ok(())
    }

    fn read_piece(
        &self,
        key: Key,
        size: &OnceLock<u64>,
        inside: u64,
        part: &mut [u8],
    ) -> io::Result<()> {
        if let Some(slot) = self.blocks.get(key) {
            self.figures.hits.increment(1);
            return slot.read(inside, part);
        }
        patience::may_wait()?;
        let claim = match self.blocks.get_or_claim(key) {
            Ok(slot) => return slot.read(inside, part),
            Err(claim) => claim,
        };
        let data = self.runtime.block_on(self.fetch(key, size));
        let data = data.inspect_err(|_| self.figures.failed_fetches.increment(1));
        let data = data.map_err(io::Error::other)?;
        self.figures.misses.increment(1);
        self.figures.fetched_bytes.increment(data.len() as u64);
        coppice_layers::Source::read(&data, inside, part)?;
        if self.blocks.bytes() > self.room_for_pieces() {
            self.grown.notify_one();
            self.trim_pieces();
        }
        // The reader has its bytes even if the disk is full.
        claim.fulfil(&data).unwrap_or_else(|error| crate::report_io_error(&error));
        Ok(())
    }

    async fn fetch(&self, (layer, piece): Key, size: &OnceLock<u64>) -> tonic::Result<Vec<u8>> {
        let (id, offset) = (format!("{layer:032x}"), piece * PIECE_BYTES);
        let request = ReadLayerRequest { layer_id: id.clone(), offset, length: Some(PIECE_BYTES) };
        let fetch = async {
            let _turn = self.fetches.acquire().await;
            let mut chunks = self.store.clone().read(request).await?.into_inner();
            let cut_short = || Reason::Unavailable.error("storage gave the wrong number of bytes");
            let whole = chunks.message().await?.ok_or_else(cut_short)?.layer_size;
            let length = whole.saturating_sub(offset).min(PIECE_BYTES) as usize;
            let mut data = Vec::with_capacity(length);
            while let Some(chunk) = chunks.message().await?.filter(|_| data.len() <= length) {
                data.extend_from_slice(&chunk.data);
            }
            if data.len() != length {
                return Err(cut_short());
            }
            if *size.get_or_init(|| whole) != whole {
                return Err(Reason::DataLost.error("its size in storage has changed"));
            }
            Ok(data)
        };
        let outcome = within(FETCH_DEADLINE, fetch).await;
        outcome.map_err(|status| store_error(&format!("fetching layer {id}"), &status))
    }
}

pub async fn within<T>(
    limit: Duration,
    call: impl Future<Output = tonic::Result<T>>,
) -> tonic::Result<T> {
    let silent = |_| Reason::Unavailable.error(format!("no answer within {limit:?}"));
    tokio::time::timeout(limit, call).await.map_err(silent)?
}

/// Only a verdict on the layer itself is final. All else, a refused certificate too, is an outage.
pub fn store_error(doing: &str, status: &Status) -> Status {
    use Reason::*;
    let reason = match Reason::of(status) {
        Some(
            reason @ (DataLost | ImpossibleSize | ImageInvalid | ImageNotFound | RegistryDenied
            | RegistryUnavailable),
        ) => reason,
        _ => Unavailable,
    };
    reason.error(format!("{doing}: {}", status.message()))
}
