use std::sync::Arc;

use coppice_proto::Reason;
use prost::Message;
use tonic::Result;

use crate::{
    Key, Stored,
    store::{Entry, Reader},
};

/// All records at one moment, between the view's making and its first answer. It is for one piece
/// of work: after some minutes etcd forgets that moment, and reads are `UNAVAILABLE`.
#[derive(Clone)]
pub struct View(Arc<dyn Reader>);

impl View {
    pub(crate) fn new(reader: Arc<dyn Reader>) -> Self {
        Self(reader)
    }

    pub async fn get<T: Message + Default>(&self, key: &Key<T>) -> Result<Option<Stored<T>>> {
        self.0.get(key.as_str()).await?.map(|entry| decode(key.as_str(), &entry)).transpose()
    }

    /// In key order.
    pub async fn list<T: Message + Default>(&self, prefix: &Key<T>) -> Result<Vec<Stored<T>>> {
        let entries = self.0.list(prefix.as_str()).await?;
        entries.into_iter().map(|(key, entry)| decode(&key, &entry)).collect()
    }
}

pub(crate) fn decode<T: Message + Default>(key: &str, entry: &Entry) -> Result<Stored<T>> {
    let damaged = |error| Reason::DataLost.error(format!("record {key} is damaged: {error}"));
    let value = T::decode(entry.value.as_slice()).map_err(damaged)?;
    Ok(Stored { value, revision: entry.revision })
}
