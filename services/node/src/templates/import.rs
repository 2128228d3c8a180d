//! A root filesystem tar becomes a template. A builder VM unpacks it, so the host never does.

use coppice_proto::{
    Reason, ids,
    internal::{
        GuestDefaults, NodeImportRequest, SnapshotRecord, UnpackRequest, envd_client::EnvdClient,
    },
    v1::{ImportOptions, Snapshot},
};
use coppice_relay::{peek, resume};
use futures::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use tonic::{Result, Streaming};

use crate::{
    Node,
    guest::{Depth, Guest, distrust},
};

impl Node {
    pub(crate) async fn import_tar(
        &self,
        mut parts: Streaming<NodeImportRequest>,
    ) -> Result<Snapshot> {
        let first = peek(&mut parts).await?;
        let options = first.part.as_ref().and_then(|part| part.options.clone()).unwrap_or_default();
        let tenant = first.tenant.clone();
        let tar =
            resume(first, parts).map(|it| UnpackRequest { data: it.part.unwrap_or_default().data });

        let abandoned = self.stopping.child_token();
        let _on_hang_up = abandoned.clone().drop_guard();
        let node = self.clone();
        self.detached(async move {
            let _seat = node.admission.admit()?;
            let mut builder =
                Guest::start_builder(&node, options.resources.unwrap_or_default()).await?;
            let pending = async {
                unpack(&mut builder, tar, abandoned).await?;
                node.publish_import(&mut builder, tenant, options).await
            };
            let pending = pending.await;
            builder.destroy().await;
            Ok(node.complete(pending?).await?.snapshot.unwrap_or_default())
        })
        .await
    }

    async fn publish_import(
        &self,
        builder: &mut Guest,
        tenant: String,
        options: ImportOptions,
    ) -> Result<SnapshotRecord> {
        let captured = builder.stop_and_capture(Depth::DiskOnly).await?;
        let ImportOptions { name, user, shared, .. } = options;
        let snapshot = Snapshot { id: ids::snapshot(), name, shared, ..Snapshot::default() };
        let defaults = GuestDefaults { user, ..GuestDefaults::default() };
        let record = self.describe(snapshot, captured, tenant, Some(defaults));
        self.catalog().publish(record.clone()).await?;
        Ok(record)
    }
}

async fn unpack(
    builder: &mut Guest,
    tar: impl Stream<Item = UnpackRequest> + Send + 'static,
    abandoned: CancellationToken,
) -> Result<()> {
    let mut envd = EnvdClient::new(builder.link().await?);
    tokio::select! {
        biased;
        () = abandoned.cancelled() => Err(Reason::Unavailable.error("the import was interrupted")),
        unpacked = envd.unpack(tar) => unpacked.map(drop).map_err(distrust),
        _ = builder.exited() => Err(Reason::GuestUnresponsive.error("the builder VM stopped")),
    }
}
