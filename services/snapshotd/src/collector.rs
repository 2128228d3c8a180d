//! Removes the layers that no record names.
//!
//! Nothing is locked. A layer is stored only after a record names it, and a record can name only
//! layers that are new or that another record still names. So a layer that was listed first, and
//! is unnamed in a later view of the records, is unnamed for good.

use std::{collections::HashSet, time::Duration};

use coppice_proto::{OrInternal, internal::Manifest};
use coppice_records::{Guard, Records, Transaction, keys};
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
    let foreign = records.list(&keys::foreign_layer(""))?;
    let unnamed =
        unreachable(records, foreign.iter().map(|it| it.value.layer_id.clone()).collect()).await?;
    let unnamed: HashSet<String> = unnamed.into_iter().collect();
    for layer in foreign.iter().filter(|it| unnamed.contains(&it.value.layer_id)) {
        // A pull may name a foreign layer again, and then writes its record too.
        let key = keys::foreign_layer(&layer.value.layer_id);
        records
            .commit(Transaction::new().when(Guard::unchanged(&key, Some(layer))).remove(&key))
            .await?;
    }
    Ok(())
}

pub async fn unreachable(records: &Records, mut layers: Vec<String>) -> Result<Vec<String>> {
    if layers.is_empty() {
        return Ok(layers);
    }
    let view = records.view()?;
    let scan = spawn_blocking(move || {
        let sandboxes = view.list(&keys::sandboxes())?.into_iter().map(|it| it.value.head);
        let snapshots = view.list(&keys::snapshots())?.into_iter().map(|it| it.value.manifest);
        let roots: Vec<Manifest> = sandboxes.chain(snapshots).flatten().collect();
        let cache = view.list(&keys::build_caches())?;
        let uploads = cache.iter().map(|it| &it.value.layer_id);
        let named: HashSet<&String> =
            roots.iter().flat_map(Manifest::layers).chain(uploads).collect();
        layers.retain(|id| !named.contains(id));
        Ok(layers)
    });
    scan.await.or_internal(COLLECTING)?
}
