//! An overlaybd image's layers are disk layers already. They stay in the registry, and layer
//! storage reads them from there by ranges.

use coppice_oci::Description;
use coppice_proto::{
    Reason,
    internal::{ForeignLayerRecord, LayerIds, Manifest, SnapshotRecord, Stacks},
    v1::{Image, Resources},
};
use coppice_records::{MAX_OPERATIONS, Transaction, keys};
use sha2::{Digest, Sha256};
use tonic::Result;

use super::Order;
use crate::{Node, guest::Captured};

impl Node {
    pub(super) async fn adopt(
        &self,
        order: &Order,
        image: &Image,
        description: Description,
    ) -> Result<SnapshotRecord> {
        let (mut layers, mut disk) = (Vec::new(), Vec::new());
        for layer in description.layers {
            let digest = layer.digest.unwrap_or_default();
            // A range cannot be checked against the digest, so one image never serves another's.
            let layer_id = hex::encode(
                &Sha256::digest(format!("{}/{}/{digest}", order.tenant, image.reference))[..16],
            );
            let record = ForeignLayerRecord {
                layer_id,
                image: Some(image.clone()),
                digest,
                size: layer.size,
            };
            disk.push(record.layer_id.clone());
            layers.push(record);
        }
        let record = |disk_mib| {
            let stacks = Some(Stacks { disk: disk.clone(), ..Stacks::default() });
            let resources = Some(Resources { disk_mib, ..order.resources });
            let captured = Captured {
                manifest: Manifest { resources, stacks, platform: None },
                ..Captured::default()
            };
            order.record(self, captured, description.defaults.clone())
        };

        // The layers are named before their records are written, or those would be collected.
        let pending = self.claim(record(0), None).await?;
        for batch in layers.chunks(MAX_OPERATIONS) {
            let put = |all: Transaction, it: &ForeignLayerRecord| {
                all.put(&keys::foreign_layer(&it.layer_id), it)
            };
            self.records().commit(batch.iter().fold(Transaction::new(), put)).await?;
        }
        let measured =
            self.disk_server().measure(LayerIds { ids: disk.clone() }).await.and_then(|it| {
                let disk_mib = u32::try_from(it.into_inner().bytes.div_ceil(1 << 20));
                disk_mib.map_err(|_| Reason::ImageInvalid.error("the image's disk is too large"))
            });
        match measured {
            Ok(disk_mib) => self.complete(self.claim(record(disk_mib), None).await?).await,
            Err(error) => self.withdraw(&pending).await.and(Err(error)),
        }
    }

    /// Registry passwords expire, and foreign layers are read for as long as sandboxes last.
    pub(super) async fn renew_credentials(
        &self,
        record: &SnapshotRecord,
        image: &Image,
    ) -> Result<()> {
        for id in record.manifest.iter().flat_map(Manifest::layers) {
            let key = keys::foreign_layer(id);
            let Some(stored) = self.records().get(&key).await? else { break };
            if stored.value.image.as_ref() != Some(image) {
                let renewed = ForeignLayerRecord { image: Some(image.clone()), ..stored.value };
                self.records().commit(Transaction::new().put(&key, &renewed)).await?;
            }
        }
        Ok(())
    }
}
