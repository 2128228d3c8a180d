//! The seam between snapshotd and what keeps the layers.

use std::time::Duration;

use bytes::Bytes;
use coppice_proto::Replies;
use futures::stream::BoxStream;
use tonic::Result;

/// The name of the marker, which ties a bucket to its record store.
pub const MARKER: &str = "coppice-store";

/// Any number of snapshotd instances use one at once. The caller has checked every layer id. Each
/// failure of the storage itself is `UNAVAILABLE`, which makes a guest's read wait.
#[tonic::async_trait]
pub trait Bucket: Send + Sync + 'static {
    /// Returns once the layer is durable. It appears whole or not at all. `data` has `size` bytes
    /// or ends in an error, and nothing is stored before it has ended.
    async fn write(&self, id: &str, size: u64, data: Replies<Bytes>) -> Result<()>;

    /// The layer's whole size, and as much of the range as it has. `None`: it is not stored.
    async fn read(
        &self,
        id: &str,
        offset: u64,
        length: u64,
    ) -> Result<Option<(u64, Replies<Bytes>)>>;

    async fn contains(&self, id: &str) -> Result<bool>;

    /// A layer that is not stored is no error.
    async fn remove(&self, id: &str) -> Result<()>;

    /// The ids of all layers.
    fn list(&self) -> BoxStream<'_, Result<String>>;

    /// Frees what unfinished writes of this age hold. Their writers died.
    async fn drop_abandoned(&self, age: Duration) -> Result<()>;

    async fn marker(&self) -> Result<Option<String>>;

    /// Leaves an existing marker as it is.
    async fn mark(&self, marker: &str) -> Result<()>;
}
