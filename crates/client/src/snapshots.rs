//! Snapshots and templates. A `snapshot` argument is a snapshot id or a template name.

use tokio::io::AsyncRead;

use crate::{Client, Result, Sandbox, upload, v1};

impl Sandbox {
    /// Captures memory and disk durably. The sandbox stays as it is.
    pub async fn snapshot(&self) -> Result<v1::Snapshot> {
        self.snapshot_with(<_>::default()).await
    }

    pub async fn snapshot_with(&self, request: v1::CreateSnapshotRequest) -> Result<v1::Snapshot> {
        let request = v1::CreateSnapshotRequest { sandbox_id: self.id.clone(), ..request };
        Ok(self.client.raw().snapshots().create(request).await?.into_inner())
    }
}

impl Client {
    /// Turns a root filesystem tar, plain or gzipped, into a template.
    pub async fn import(
        &self,
        options: v1::ImportOptions,
        tar: impl AsyncRead + Unpin,
    ) -> Result<v1::Snapshot> {
        let mut snapshots = self.raw().snapshots();
        let mut options = Some(options);
        let message = |data, _last| v1::ImportRequest { options: options.take(), data };
        upload::send(tar, message, |messages| snapshots.import(messages)).await
    }

    pub async fn get_snapshot(&self, snapshot: &str) -> Result<v1::Snapshot> {
        let request = v1::SnapshotRef { snapshot: snapshot.into() };
        Ok(self.raw().snapshots().get(request).await?.into_inner())
    }

    /// Every snapshot and template that this tenant can use, newest first.
    pub async fn list_snapshots(&self) -> Result<Vec<v1::Snapshot>> {
        self.list_snapshots_with(<_>::default()).await
    }

    /// Every match, over all pages.
    pub async fn list_snapshots_with(
        &self,
        mut filter: v1::ListSnapshotsRequest,
    ) -> Result<Vec<v1::Snapshot>> {
        let mut snapshots = Vec::new();
        loop {
            let page = self.raw().snapshots().list(filter.clone()).await?.into_inner();
            snapshots.extend(page.snapshots);
            if page.next_page_token.is_empty() {
                return Ok(snapshots);
            }
            filter.page_token = page.next_page_token;
        }
    }

    pub async fn delete_snapshot(&self, snapshot: &str) -> Result<()> {
        self.raw().snapshots().delete(v1::SnapshotRef { snapshot: snapshot.into() }).await?;
        Ok(())
    }
}
