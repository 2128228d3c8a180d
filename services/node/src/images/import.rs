//! An uploaded tar becomes a template.

use bytes::Bytes;
use coppice_oci::{Archive, Source};
use coppice_proto::{
    Reason, ids,
    internal::{GuestDefaults, Manifest, NodeImportRequest, SnapshotRecord},
    v1::{ImportOptions, Snapshot},
};
use coppice_relay::{peek, resume};
use futures::{Stream, StreamExt};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::{Result, Streaming};

use super::Order;
use crate::{
    Node,
    guest::{Depth, Guest},
};

impl Node {
    pub(crate) async fn import_tar(
        &self,
        mut parts: Streaming<NodeImportRequest>,
    ) -> Result<Snapshot> {
        let first = peek(&mut parts).await?;
        let options = first.part.as_ref().and_then(|part| part.options.clone());
        let ImportOptions { name, resources, user, shared, image_archive } =
            options.unwrap_or_default();
        let order = Order {
            tenant: first.tenant.clone(),
            snapshot: Snapshot { id: ids::snapshot(), name, shared, ..Snapshot::default() },
            resources: resources.unwrap_or_default(),
            progress: watch::Sender::default(),
        };
        let abandoned = self.stopping.child_token();
        let _on_hang_up = abandoned.clone().drop_guard();
        let tar = resume(first, parts).map(|it| it.part.unwrap_or_default().data);
        let tar = tar.take_until(abandoned.clone().cancelled_owned());

        let node = self.clone();
        let record = self.detached(async move {
            if image_archive {
                node.import_image(&order, tar, user).await
            } else {
                node.import_root(&order, tar, user, abandoned).await
            }
        });
        Ok(record.await?.snapshot.unwrap_or_default())
    }

    async fn import_image(
        &self,
        order: &Order,
        tar: impl Stream<Item = Bytes> + Send + 'static,
        user: String,
    ) -> Result<SnapshotRecord> {
        let source = Source::Archive(
            Archive::receive(tar, &self.config.scratch, order.most_tar_bytes()).await?,
        );
        let mut image = source.describe().await?;
        if !user.is_empty() {
            image.defaults.user = user;
        }
        self.convert(order, &source, image).await
    }

    async fn import_root(
        &self,
        order: &Order,
        tar: impl Stream<Item = Bytes> + Send + 'static,
        user: String,
        abandoned: CancellationToken,
    ) -> Result<SnapshotRecord> {
        let _seat = self.wait_for_seat().await?;
        let blank = Manifest { resources: Some(order.resources), ..Manifest::default() };
        let mut builder = Guest::start_builder(self, &blank).await?;
        let pending = async {
            let unpacked = builder.unpack(tar, false).await;
            if abandoned.is_cancelled() {
                return Err(Reason::Unavailable.error("the import was interrupted"));
            }
            unpacked?;
            let captured = builder.stop_and_capture(Depth::DiskOnly).await?;
            let record =
                order.record(self, captured, GuestDefaults { user, ..GuestDefaults::default() });
            self.claim(record, None).await
        };
        let pending = pending.await;
        builder.destroy().await;
        self.complete(pending?).await
    }
}
