//! The catalogue of snapshots, layer storage, and the collection of layers that nothing needs.

mod bucket;
mod catalog;
mod collector;
mod directory;
mod exact;
mod layer_store;
mod marker;
mod references;

use std::sync::Arc;

use coppice_oci::Registries;
use coppice_proto::internal::{
    catalog_server::CatalogServer, layer_store_server::LayerStoreServer,
};
use coppice_records::{Records, keys};
use tonic::service::Routes;

pub use crate::{
    bucket::{Bucket, MARKER},
    directory::Directory,
};
use crate::{catalog::Snapshots, layer_store::Layers, references::References};

/// Starts collecting, and returns the Catalog and LayerStore services. A bucket that belongs to
/// other records is refused with `DATA_LOST`. `UNAVAILABLE` is worth another try.
pub async fn start(
    records: Records,
    bucket: Arc<dyn Bucket>,
    registries: Registries,
) -> tonic::Result<Routes> {
    let snapshots = records.mirror(&keys::snapshots()).await?;
    let foreign = records.mirror(&keys::foreign_layer("")).await?;
    let references = References::new(&records, snapshots.clone()).await?;
    let owner = marker::pair(&records, &*bucket, &references).await?;
    let catalog = CatalogServer::new(Snapshots { records: records.clone(), all: snapshots });
    let layers = Arc::new(Layers { records, bucket, owner, references, foreign, registries });
    tokio::spawn(collector::run(layers.clone()));
    Ok(Routes::new(catalog).add_service(LayerStoreServer::from_arc(layers)).prepare())
}
