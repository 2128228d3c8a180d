//! OCI images, from registries and archives. Layers leave here as plain, verified tar streams, and
//! nothing here looks inside one.

mod archive;
mod config;
mod errors;
mod guard;
mod layer;
mod manifest;
mod registry;

use coppice_proto::{Reason, internal::GuestDefaults};
use tonic::Status;

pub use self::{
    archive::Archive,
    layer::{Blob, Layer, Tar, Verdict},
    registry::{Registries, Repository},
};

/// Docker's own limit is just under this.
const MAX_LAYERS: usize = 128;
/// Of a manifest, an index or a configuration.
const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
/// How deep indexes may nest.
const MAX_INDEX_DEPTH: usize = 4;

/// One image for linux/amd64.
pub struct Description {
    /// Lowest first.
    pub layers: Vec<Layer>,
    pub defaults: GuestDefaults,
    /// The layers are block layers, which need no conversion.
    pub overlaybd: bool,
}

/// Where an image's parts come from.
pub enum Source {
    Registry(Repository),
    Archive(Archive),
}

impl Source {
    pub async fn describe(&self) -> tonic::Result<Description> {
        match self {
            Self::Registry(repository) => manifest::describe(self, repository.digest()).await,
            Self::Archive(archive) => archive.describe(self).await,
        }
    }

    /// The layer, decompressed. It is refused once it passes `most_bytes`.
    pub async fn tar(&self, layer: &Layer, most_bytes: u64) -> tonic::Result<Tar> {
        let blob = match self {
            Self::Registry(repository) => repository.blob(layer).await?,
            Self::Archive(archive) => archive.blob(&layer.location)?,
        };
        Ok(Tar::new(blob, layer.clone(), most_bytes))
    }
}

fn invalid(message: impl Into<String>) -> Status {
    Reason::ImageInvalid.error(format!("{:.1024}", message.into()))
}
