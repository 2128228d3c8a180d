//! Removes the layers that no record names.
//!
//! Nothing is locked. A layer is stored only after a record names it, and a record can name only
//! layers that are new or that another record still names. So a layer that was listed first, and
//! is unnamed in a later view of the records, is unnamed for good.

use std::{collections::HashSet, time::Duration};

use coppice_proto::{OrInternal, internal::Manifest};
use coppice_records::{Records, keys};
use tokio::task::spawn_blocking;
use tonic::Result;

use crate::directory::Directory;

const INTERVAL: Duration = Duration::from_secs(2);
const COLLECTING: &str = "collecting layers";

pub async fn run(records: Records, directory: Directory) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        if let Err(error) = collect(&records, &directory).await {
            tracing::warn!("{}", error.message());
        }
    }
}

async fn collect(records: &Records, directory: &Directory) -> Result<()> {
    let listed = directory.clone();
    let stored = spawn_blocking(move || listed.layers()).await.or_internal(COLLECTING)?;
    for id in unreachable(records, stored.or_internal(COLLECTING)?).await? {
        let path = directory.path(&id).or_internal(COLLECTING)?;
        tokio::fs::remove_file(path).await.or_internal(COLLECTING)?;
    }
    Ok(())
}

pub async fn unreachable(records: &Records, mut layers: Vec<String>) -> Result<Vec<String>> {
    let view = records.view()?;
    let scan = spawn_blocking(move || {
        let sandboxes = view.list(&keys::sandboxes())?.into_iter().map(|it| it.value.head);
        let snapshots = view.list(&keys::snapshots())?.into_iter().map(|it| it.value.manifest);
        let roots: Vec<Manifest> = sandboxes.chain(snapshots).flatten().collect();
        let named: HashSet<&String> = roots.iter().flat_map(Manifest::layers).collect();
        layers.retain(|id| !named.contains(id));
        Ok(layers)
    });
    scan.await.or_internal(COLLECTING)?
}
