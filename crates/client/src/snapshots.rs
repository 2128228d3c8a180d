//! Snapshots and checkpoints. A `snapshot` argument is a snapshot id or a template name.

use tokio::io::AsyncRead;

use crate::{
    Client, Reason, Result, Sandbox, paging,
    retry::{Repeat, rpc},
    upload, v1,
};

impl Sandbox {
    /// Captures memory and disk durably. The sandbox stays as it is.
    pub async fn snapshot(&self) -> Result<v1::Snapshot> {
        self.snapshot_with(<_>::default()).await
    }

    /// A quick snapshot that stays on its node, and belongs to the sandbox's lease until
    /// [`Client::promote`].
    pub async fn checkpoint(&self) -> Result<v1::Snapshot> {
        self.snapshot_with(v1::CreateSnapshotRequest { node_local: true, ..<_>::default() }).await
    }

    pub async fn snapshot_with(&self, request: v1::CreateSnapshotRequest) -> Result<v1::Snapshot> {
        let mut request = v1::CreateSnapshotRequest { sandbox_id: self.id.clone(), ..request };
        let repeat = Repeat::keyed(&mut request.idempotency_key);
        self.client.call_as(repeat, rpc!(snapshots.create), request).await
    }
}

impl Client {
    /// Makes a checkpoint durable and frees it from its lease. A `name` makes it a template.
    pub async fn promote(&self, snapshot: &str, name: Option<&str>) -> Result<v1::Snapshot> {
        let name = name.unwrap_or_default().into();
        self.call(rpc!(snapshots.promote), v1::PromoteRequest { snapshot: snapshot.into(), name })
            .await
    }

    /// Turns a root filesystem tar, plain or gzipped, into a template.
    pub async fn import(
        &self,
        options: v1::ImportOptions,
        tar: impl AsyncRead + Unpin,
    ) -> Result<v1::Snapshot> {
        let mut options = Some(options);
        let message = |data, _last| v1::ImportRequest { options: options.take(), data };
        upload::send(self, tar, message, rpc!(snapshots.import)).await
    }

    pub async fn get_snapshot(&self, snapshot: &str) -> Result<v1::Snapshot> {
        self.call(rpc!(snapshots.get), v1::SnapshotRef { snapshot: snapshot.into() }).await
    }

    /// Every snapshot and template that this tenant can use, newest first.
    pub async fn list_snapshots(&self) -> Result<Vec<v1::Snapshot>> {
        self.list_snapshots_with(v1::ListSnapshotsRequest { page_size: 1000, ..<_>::default() })
            .await
    }

    /// Every match, over all pages.
    pub async fn list_snapshots_with(
        &self,
        filter: v1::ListSnapshotsRequest,
    ) -> Result<Vec<v1::Snapshot>> {
        paging::all(filter.page_token.clone(), |page_token| async {
            let request = v1::ListSnapshotsRequest { page_token, ..filter.clone() };
            let page = self.call(rpc!(snapshots.list), request).await?;
            Ok((page.snapshots, page.next_page_token))
        })
        .await
    }

    pub async fn delete_snapshot(&self, snapshot: &str) -> Result<()> {
        let request = v1::SnapshotRef { snapshot: snapshot.into() };
        self.remove(rpc!(snapshots.delete), request, Reason::SnapshotNotFound).await
    }
}
