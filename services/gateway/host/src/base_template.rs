//! Gets the `base` template ready, through the API like any other client.

use std::{future::ready, path::Path, time::Duration};

use anyhow::{Context, Result};
use coppice_gateway::DEFAULT_TEMPLATE;
use coppice_proto::{
    CHUNK_BYTES, Link, Reason,
    v1::{
        CreateRequest, DescribeRequest, ImportOptions, ImportRequest, SandboxRef, SnapshotRef,
        admin_client::AdminClient, sandboxes_client::SandboxesClient,
        snapshots_client::SnapshotsClient,
    },
};
use futures::{StreamExt, stream};
use tokio::fs::File;
use tokio_util::io::ReaderStream;

const RETRY_AFTER: Duration = Duration::from_millis(50);

/// Waits for a scheduler, a snapshotd and a node, if they are still starting.
pub async fn prepare(api: Link, tar: &Path, pooled: bool) -> Result<()> {
    let exists = loop {
        match exists(api.clone()).await {
            Err(error) if Reason::of(&error).is_none_or(Reason::is_retryable) => {
                tokio::time::sleep(RETRY_AFTER).await;
            }
            known => break known.map_err(explain)?,
        }
    };
    if !exists {
        import(SnapshotsClient::new(api.clone()), tar).await?;
        return warm(api, pooled).await;
    }
    // A user may have replaced it with one that cannot start, and only the API can undo that.
    if let Err(error) = warm(api, pooled).await {
        tracing::error!("{error}");
    }
    Ok(())
}

async fn exists(api: Link) -> tonic::Result<bool> {
    if AdminClient::new(api.clone()).describe(DescribeRequest {}).await?.get_ref().nodes.is_empty()
    {
        return Err(Reason::Unavailable.error("no node has reported yet"));
    }
    match SnapshotsClient::new(api).get(SnapshotRef { snapshot: DEFAULT_TEMPLATE.into() }).await {
        Err(error) if Reason::of(&error) == Some(Reason::SnapshotNotFound) => Ok(false),
        found => found.map(|_| true),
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
