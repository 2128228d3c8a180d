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
use tonic::{Code, Status};

use super::blocks::{Blocks, Key, PIECE_BYTES};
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
    fetches: Semaphore,
    runtime: Handle,
}

impl Remote {
    pub fn new(store: Link, blocks: Blocks, limit: u64) -> Self {
        Self {
            store: LayerStoreClient::new(store),
            blocks,
            limit,
            kept_bytes: AtomicU64::new(0),
            grown: Notify::new(),
            fetches: Semaphore::new(FETCHES),
            runtime: Handle::current(),
        }
    }

    /// Pieces get what whole layers leave, but never so little that reads could only thrash.
    pub fn room_for_pieces(&self) -> u64 {
        self.limit.saturating_sub(self.kept_bytes.load(Relaxed)).max(self.limit / 8)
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
            return slot.read(inside, part);
        }
        patience::may_wait()?;
        let claim = match self.blocks.get_or_claim(key) {
            Ok(slot) => return slot.read(inside, part),
            Err(claim) => claim,
        };
        let data = self.runtime.block_on(self.fetch(key, size)).map_err(io::Error::other)?;
        coppice_layers::Source::read(&data, inside, part)?;
        if self.blocks.bytes() > self.room_for_pieces() {
            self.grown.notify_one();
            self.blocks.shrink_to(self.room_for_pieces());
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
            let whole = chunks.message().await?.unwrap_or_default().layer_size;
            let length = whole.saturating_sub(offset).min(PIECE_BYTES) as usize;
            let mut data = Vec::with_capacity(length);
            while let Some(chunk) = chunks.message().await?.filter(|_| data.len() <= length) {
                data.extend_from_slice(&chunk.data);
            }
            if data.len() != length || *size.get_or_init(|| whole) != whole {
                return Err(Reason::DataLost.error("storage gave the wrong number of bytes"));
            }
            Ok(data)
        };
        let outcome = tokio::time::timeout(FETCH_DEADLINE, fetch).await;
        let outcome = outcome.unwrap_or_else(|_| Err(Reason::Unavailable.error("no answer")));
        outcome.map_err(|status| store_error(&format!("fetching layer {id}"), &status))
    }
}

pub fn store_error(doing: &str, status: &Status) -> Status {
    let reason = match Reason::of(status) {
        Some(reason) => reason,
        None if status.code() == Code::NotFound => Reason::DataLost,
        None => Reason::Unavailable,
    };
    reason.error(format!("{doing}: {}", status.message()))
}
