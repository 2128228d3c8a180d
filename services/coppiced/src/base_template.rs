//! Gets the `base` template ready, through the API like any other client.

use std::{future::ready, path::Path};

use anyhow::{Context, Result};
use coppice_gateway::DEFAULT_TEMPLATE;
use coppice_proto::{
    CHUNK_BYTES, Link, Reason,
    v1::{
        CreateRequest, ImportOptions, ImportRequest, SandboxRef, SnapshotRef,
        sandboxes_client::SandboxesClient, snapshots_client::SnapshotsClient,
    },
};
use futures::{StreamExt, stream};
use tokio::fs::File;
use tokio_util::io::ReaderStream;

pub async fn prepare(api: Link, assets: &Path, pooled: bool) -> Result<()> {
    let mut snapshots = SnapshotsClient::new(api.clone());
    match snapshots.get(SnapshotRef { snapshot: DEFAULT_TEMPLATE.into() }).await {
        Err(error) if Reason::of(&error) == Some(Reason::SnapshotNotFound) => {
            import(snapshots, &assets.join("base.tar")).await?;
            warm(api, pooled).await
        }
        found => {
            found?;
            // A user may have replaced it with one that cannot start, and only the API can undo that.
            if let Err(error) = warm(api, pooled).await {
                tracing::error!("{error}");
            }
            Ok(())
        }
    }
}

/// The first sandbox boots the template if no copy is booted yet, and the second starts its pool.
async fn warm(api: Link, pooled: bool) -> Result<()> {
    tracing::info!("warming the {DEFAULT_TEMPLATE} template");
    let mut sandboxes = SandboxesClient::new(api);
    for _ in 0..=usize::from(pooled) {
        let sandbox = sandboxes.create(CreateRequest::default()).await.map_err(explain)?;
        sandboxes
            .delete(SandboxRef { sandbox_id: sandbox.into_inner().id })
            .await
            .map_err(explain)?;
    }
    Ok(())
}

async fn import(mut snapshots: SnapshotsClient<Link>, tar: &Path) -> Result<()> {
    tracing::info!("importing {}, which happens once", tar.display());
    let file = File::open(tar).await.with_context(|| format!("cannot open {}", tar.display()))?;
    let options = ImportOptions {
        name: DEFAULT_TEMPLATE.into(),
        user: "user".into(),
        shared: true,
        ..ImportOptions::default()
    };
    // A read error cuts the tar short, which the builder refuses.
    let data = ReaderStream::with_capacity(file, CHUNK_BYTES)
        .scan((), |(), data| ready(data.ok().map(|data| ImportRequest { options: None, data })));
    let first = ImportRequest { options: Some(options), ..ImportRequest::default() };
    snapshots.import(stream::once(ready(first)).chain(data)).await.map(drop).map_err(explain)
}

fn explain(status: tonic::Status) -> anyhow::Error {
    anyhow::anyhow!("preparing the {DEFAULT_TEMPLATE} template: {}", status.message())
}
