use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use bytes::Bytes;
use coppice_proto::{
    CHUNK_BYTES, Reason, Replies,
    internal::{
        LayerChunk, LayerIds, PutLayerRequest, PutLayerResponse, ReadLayerRequest,
        layer_store_server::LayerStore,
    },
};
use futures::StreamExt;
use parking_lot::Mutex;
use tonic::{Request, Response, Result, Status, Streaming};

pub enum Fault {
    Error(Status),
    /// The reply ends cleanly after so many messages.
    EndAfter(usize),
    FlipABit,
}

#[derive(Default)]
pub struct Store {
    pub layers: Mutex<HashMap<String, Vec<u8>>>,
    pub down: AtomicBool,
    /// Each spoils one read, the last first.
    pub faults: Mutex<Vec<Fault>>,
    calls: Mutex<Vec<&'static str>>,
}

impl Store {
    pub fn count(&self, method: &str) -> usize {
        self.calls.lock().iter().filter(|&&call| call == method).count()
    }

    fn enter(&self, method: &'static str) -> Result<()> {
        self.calls.lock().push(method);
        if self.down.load(SeqCst) { Err(Reason::Unavailable.error("down")) } else { Ok(()) }
    }
}

#[tonic::async_trait]
impl LayerStore for Store {
    async fn missing(&self, request: Request<LayerIds>) -> Result<Response<LayerIds>> {
        self.enter("missing")?;
        let mut missing = request.into_inner();
        missing.ids.retain(|id| !self.layers.lock().contains_key(id));
        Ok(Response::new(missing))
    }

    async fn put(
        &self,
        request: Request<Streaming<PutLayerRequest>>,
    ) -> Result<Response<PutLayerResponse>> {
        self.enter("put")?;
        let mut messages = request.into_inner();
        let PutLayerRequest { layer_id, size, data } = messages.message().await?.unwrap();
        let mut data = data.to_vec();
        while let Some(message) = messages.message().await? {
            data.extend_from_slice(&message.data);
        }
        assert_eq!(data.len() as u64, size);
        self.layers.lock().insert(layer_id, data);
        Ok(Response::new(PutLayerResponse {}))
    }

    type ReadStream = Replies<LayerChunk>;

    async fn read(&self, request: Request<ReadLayerRequest>) -> Result<Response<Self::ReadStream>> {
        self.enter("read")?;
        let layers = self.layers.lock();
        let ReadLayerRequest { layer_id, offset, length } = request.into_inner();
        let layer = layers.get(&layer_id).ok_or(Reason::DataLost.error("not stored"))?;
        let rest = layer.get(offset as usize..).unwrap_or_default();
        let range = &rest[..rest.len().min(length.unwrap_or(u64::MAX) as usize)];
        let first = LayerChunk { layer_size: layer.len() as u64, data: Bytes::new() };
        let chunks = range.chunks(CHUNK_BYTES / 3).map(Bytes::copy_from_slice);
        let chunks =
            [first].into_iter().chain(chunks.map(|data| LayerChunk { data, layer_size: 0 }));
        let mut chunks = Vec::from_iter(chunks);
        match self.faults.lock().pop() {
            Some(Fault::Error(status)) => return Err(status),
            Some(Fault::EndAfter(messages)) => chunks.truncate(messages),
            Some(Fault::FlipABit) => {
                chunks.iter_mut().for_each(|it| it.data = it.data.iter().map(|it| it ^ 1).collect())
            }
            None => {}
        }
        Ok(Response::new(futures::stream::iter(chunks).map(Ok).boxed()))
    }

    async fn unreachable(&self, _: Request<LayerIds>) -> Result<Response<LayerIds>> {
        Err(Reason::Forbidden.error("this is the node service's question, not the disk server's"))
    }
}
