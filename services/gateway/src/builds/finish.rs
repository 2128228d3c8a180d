//! The end of a build: its result is booted once, and only then handed to the tenant.

use coppice_proto::{
    Reason,
    internal::{BuildLogRecord, GuestDefaults, Manifest, SnapshotRecord, Startup},
    refusals::snapshot_not_found,
    time,
    v1::{
        Build, BuildState, GetMetricsRequest, Resources, Snapshot, monitor_client::MonitorClient,
    },
};
use coppice_records::{Stored, Transaction, keys};
use prost::Message;
use tonic::{Result, Status};

use super::{cache, job::Job, workshop::Workshop};
use crate::{Caller, Gateway, templates::Draft};

pub struct Product {
    snapshot_id: String,
    digest: String,
    resources: Resources,
}

impl Workshop {
    pub async fn finish(
        &mut self,
        defaults: GuestDefaults,
        startup: Option<Startup>,
    ) -> Result<Product> {
        self.close().await;
        let resources = Some(self.resources);
        let disk =
            self.gateway.snapshot_record(&self.head).await?.value.manifest.unwrap_or_default();
        let has_startup = startup.is_some();
        let record = SnapshotRecord {
            snapshot: Some(Snapshot { resources, disk_only: true, ..Snapshot::default() }),
            manifest: Some(Manifest { resources, ..disk }),
            defaults: Some(defaults),
            startup,
            ..SnapshotRecord::default()
        };
        let free_mib = self.job.request.min_free_disk_mib;
        let inputs = [&free_mib.to_le_bytes()[..], &record.encode_to_vec()].concat();
        let digest = cache::digest(&self.head, &inputs);

        let earlier =
            self.gateway.draft(&self.job.tenant, &self.job.request.name).await?.template.builds;
        if let Some(same) = earlier.into_iter().find(|it| it.digest == digest && !self.forced) {
            self.job.note(format!("Nothing changed since build {}", same.id));
            return Ok(Product {
                snapshot_id: same.snapshot_id,
                digest,
                resources: self.resources,
            });
        }
        self.job.note(if has_startup {
            "Starting it, and waiting until it is ready"
        } else {
            "Booting it"
        });
        self.head = self.derive(record).await?;
        // The node keeps what it boots here, so the tenant's first sandbox is a restore.
        let sandbox_id = self.sandbox().await?;
        if free_mib > 0 {
            self.check_room(sandbox_id, free_mib).await?;
        }
        Ok(Product { snapshot_id: self.head.clone(), digest, resources: self.resources })
    }

    async fn check_room(&self, sandbox_id: String, wanted_mib: u32) -> Result<()> {
        let request = GetMetricsRequest { sandbox_id };
        let metrics = MonitorClient::new(self.api.clone()).get_metrics(request).await?.into_inner();
        let now = metrics.metrics.last().copied().unwrap_or_default();
        let free_mib = now.disk_total_bytes.saturating_sub(now.disk_used_bytes) >> 20;
        if free_mib < wanted_mib.into() {
            let message =
                format!("the disk has {free_mib} MiB free, not the {wanted_mib} asked for");
            return Err(Reason::BuildFailed.error(message));
        }
        Ok(())
    }
}

impl Gateway {
    /// If even a failure cannot be recorded, the sweep finds the build without its job.
    pub(super) async fn conclude(&self, job: &Job, made: Result<Product>) {
        let published = match made {
            Ok(product) => match self.snapshot_record(&product.snapshot_id).await {
                Ok(snapshot) => {
                    self.end(job, |draft| publish(job, &product, &snapshot, draft)).await
                }
                Err(error) => Err(error),
            },
            Err(error) => Err(error),
        };
        let Err(error) = published else { return };
        job.log.send_modify(|log| log.fail(error.message()));
        let stage = job.log.borrow().stage.clone();
        let failed = self.end(job, |draft| {
            let build = draft.build_mut(&job.build_id).filter(|it| !it.is_finished());
            build.into_iter().for_each(|build| mark_failed(build, error.clone(), &stage));
            Ok(())
        });
        if let Err(error) = failed.await {
            tracing::warn!(build = job.build_id, "recording its failure: {}", error.message());
        }
    }

    /// The log goes first, so that a build which has finished has one.
    async fn end(&self, job: &Job, change: impl Fn(&mut Draft) -> Result<()>) -> Result<()> {
        let key = keys::build_log(&job.build_id);
        let log = BuildLogRecord { entries: job.log.borrow().entries.clone() };
        self.records().commit(Transaction::new().put(&key, &log)).await?;
        let is_listed = self.edit_template(&job.tenant, &job.request.name, |draft| {
            change(draft).map(|()| draft.build_mut(&job.build_id).is_some())
        });
        if !is_listed.await? {
            self.records().commit(Transaction::new().remove(&key)).await?;
        }
        Ok(())
    }

    async fn snapshot_record(&self, id: &str) -> Result<Stored<SnapshotRecord>> {
        self.records().get(&keys::snapshot(id)).await?.ok_or_else(|| snapshot_not_found(id))
    }
}

fn publish(
    job: &Job,
    product: &Product,
    snapshot: &Stored<SnapshotRecord>,
    draft: &mut Draft,
) -> Result<()> {
    // The template may have been shared since the build began.
    Caller { tenant: job.tenant.clone(), admin: job.admin }.may_change(&draft.template)?;
    // The template was deleted, or another gateway took this one for dead.
    let Some(build) = draft.build_mut(&job.build_id).filter(|it| !it.is_finished()) else {
        return Ok(());
    };
    build.set_state(BuildState::Ready);
    build.snapshot_id.clone_from(&product.snapshot_id);
    build.digest.clone_from(&product.digest);
    (build.resources, build.finished_at) = (Some(product.resources), Some(time::now()));
    if snapshot.value.tenant != job.tenant {
        draft.claim(snapshot.clone());
    }
    draft.tag(&job.request.tags, &job.build_id);
    Ok(())
}

pub fn mark_failed(build: &mut Build, error: Status, stage: &str) {
    build.set_state(BuildState::Failed);
    (build.failure, build.failed_stage) = (Some(error.into()), stage.into());
    build.finished_at = Some(time::now());
}
