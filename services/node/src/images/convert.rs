//! One disk layer for each OCI layer. Images of one tenant and disk size share the layers of their
//! common base. Tenants share none: a manifest can claim layers that its author has never seen.

use std::{sync::atomic::Ordering, time::Duration};

use coppice_oci::{Description, Layer, Source, Tar};
use coppice_proto::{
    Reason,
    internal::{ChainLink, Manifest, SnapshotRecord, Stacks},
    v1::PullProgress,
};
use coppice_records::keys;
use tonic::Result;

use super::Order;
use crate::{
    Node,
    guest::{Captured, Depth, Guest},
    snapshot::Loan,
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// An image as far as it is converted.
#[derive(Default)]
struct Progress {
    chain: Vec<ChainLink>,
    captured: Captured,
    /// The record that names the layers taken over from another image.
    lender: Option<Loan>,
}

impl Node {
    pub(super) async fn convert(
        &self,
        order: &Order,
        source: &Source,
        image: Description,
    ) -> Result<SnapshotRecord> {
        if image.layers.is_empty() {
            return Err(Reason::ImageInvalid.error("the image has no layers"));
        }
        let (mut done, _turn) = loop {
            let known = self.converted_base(order, &image.layers).await?;
            let Some(next) = image.layers.get(known.chain.len()) else { break (known, None) };
            let work = format!("{}/{}/{}", order.tenant, order.resources.disk_mib, next.chain_id);
            let turn = self.images.turns.take(work).await;
            let known_now = self.converted_base(order, &image.layers).await?;
            if known_now.chain.len() == known.chain.len() {
                break (known_now, Some(turn));
            }
        };
        let missing = &image.layers[done.chain.len()..];
        order.progress.send_replace(PullProgress {
            done_bytes: 0,
            total_bytes: missing.iter().fold(0, |sum, layer| layer.size.saturating_add(sum)),
            layers: image.layers.len() as u32,
            reused_layers: done.chain.len() as u32,
        });
        let record = |done: Progress| {
            let record = SnapshotRecord {
                chain: done.chain,
                ..order.record(self, done.captured, image.defaults)
            };
            self.claim(record, done.lender)
        };
        if missing.is_empty() {
            return self.complete(record(done).await?).await;
        }

        let _seat = self.wait_for_seat().await?;
        let mut builder = Guest::start_builder(self, &done.captured.manifest).await?;
        let pending = async {
            for layer in missing {
                apply(&mut builder, order, source.tar(layer, order.most_tar_bytes()).await?)
                    .await?;
                done.add(layer, builder.capture(Depth::DiskOnly).await?);
            }
            record(done).await
        };
        let pending = pending.await;
        builder.destroy().await;
        self.complete(pending?).await
    }

    async fn converted_base(&self, order: &Order, layers: &[Layer]) -> Result<Progress> {
        let common = |record: &SnapshotRecord| {
            let disk_mib =
                record.manifest.as_ref().and_then(|it| it.resources).map(|it| it.disk_mib);
            let usable =
                record.tenant == order.tenant && disk_mib == Some(order.resources.disk_mib);
            record
                .chain
                .iter()
                .zip(layers)
                .take_while(|(link, layer)| usable && link.chain_id == layer.chain_id)
                .count()
        };
        let mut base = Progress::default();
        let mut disk = Vec::new();
        let records = self.records().list(&keys::snapshots()).await?.into_iter();
        // Another node's pending layers cannot be read yet.
        let records = records.filter(|it| !it.value.pending || it.value.node_id == self.config.id);
        let best = records.map(|it| (common(&it.value), it)).max_by_key(|(count, _)| *count);
        if let Some((count @ 1.., mut lender)) = best {
            let lender_id = lender.value.id().into();
            base.chain = lender.value.chain.drain(..count).collect();
            disk = lender.value.manifest.and_then(|it| it.stacks).unwrap_or_default().disk;
            disk.truncate(base.chain[count - 1].disk_layers as usize);
            base.lender = Some(Loan { lender_id, layers: disk.clone() });
        }
        let stacks = Some(Stacks { disk, ..Stacks::default() });
        base.captured.manifest =
            Manifest { resources: Some(order.resources), stacks, platform: None };
        Ok(base)
    }
}

impl Progress {
    fn add(&mut self, layer: &Layer, mut captured: Captured) {
        let disk_layers = captured.manifest.layers().count() as u32;
        self.chain.push(ChainLink { chain_id: layer.chain_id.clone(), disk_layers });
        captured.added_disk_bytes += self.captured.added_disk_bytes;
        self.captured = captured;
    }
}

async fn apply(builder: &mut Guest, order: &Order, tar: Tar) -> Result<()> {
    let Tar { chunks, bytes_read, verdict } = tar;
    let before = order.progress.borrow().done_bytes;
    let report = || {
        order.progress.send_modify(|it| it.done_bytes = before + bytes_read.load(Ordering::Relaxed))
    };
    let mut unpacking = std::pin::pin!(builder.unpack(chunks, true));
    let unpacked = loop {
        match tokio::time::timeout(PROGRESS_INTERVAL, &mut unpacking).await {
            Ok(unpacked) => break unpacked,
            Err(_) => report(),
        }
    };
    // To the builder, a damaged blob is only a bad tar. The verdict knows the cause.
    if unpacked
        .as_ref()
        .err()
        .is_none_or(|error| Reason::of(error) == Some(Reason::InvalidArgument))
    {
        verdict.wait().await?;
    }
    report();
    unpacked
}
