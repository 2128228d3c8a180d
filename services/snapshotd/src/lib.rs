//! The catalogue of snapshots, layer storage, and the collection of layers that nothing needs.

mod catalog;
mod collector;
mod directory;
mod layer_store;

use std::{io, path::Path};

use coppice_oci::Registries;
use coppice_proto::internal::{
    catalog_server::CatalogServer, layer_store_server::LayerStoreServer,
};
use coppice_records::Records;
use tonic::service::Routes;

use crate::{catalog::Snapshots, directory::Directory, layer_store::Layers};

/// Starts collecting, and returns the Catalog and LayerStore services.
pub fn start(records: Records, store: &Path, registries: Registries) -> io::Result<Routes> {
    let directory = Directory::open(store)?;
    tokio::spawn(collector::run(records.clone(), directory.clone()));
    let catalog = CatalogServer::new(Snapshots { records: records.clone() });
    Ok(Routes::new(catalog)
        .add_service(LayerStoreServer::new(Layers { records, directory, registries }))
        .prepare())
}
