//! What the gateway that runs a build is asked: to make it, to start it, and how it is going.

use std::{sync::Arc, time::Duration};

use coppice_proto::{
    OrInternal, Reason,
    internal::BuildRunner,
    templates::{DEFAULT_TAG, new_build_id},
    time,
    v1::{
        Build, BuildLogEntry, BuildRef, BuildState, CreateBuildRequest, ReadBuildRequest,
        ReadBuildResponse, Recipe, StartBuildRequest, step::Action,
    },
};
use coppice_records::keys;
use tokio::sync::oneshot;
use tonic::{Result, Status};

use super::{job::Job, recipe};
use crate::{Caller, Gateway, limits, templates::Draft};

const MAX_UNFINISHED_PER_TENANT: usize = 256;
/// A build that still waits after this long gives way to a new one, as its caller may be gone.
const GIVES_WAY_AFTER: Duration = Duration::from_secs(10);
const ENTRIES_PER_READ: usize = 1000;

impl Gateway {
    pub(crate) async fn open_build(
        &self,
        caller: Caller,
        mut request: CreateBuildRequest,
    ) -> Result<Build> {
        if request.tags.is_empty() {
            request.tags.push(DEFAULT_TAG.into());
        }
        limits::name("template name", &request.name)?;
        limits::template_name(&request.name)?;
        limits::tags(&request.tags)?;
        let Draft { template, runners, .. } = self.draft(&caller.tenant, &request.name).await?;
        caller.may_change(&template)?;
        for rival in template.builds.iter().filter(|it| competes(it, &request)) {
            let gateway_id = runners.get(&rival.id).map_or("", |it| &it.gateway_id);
            if gives_way(rival) {
                self.stop_work(gateway_id, &rival.id, "a newer build took its place").await?;
            }
            if !self.holds_of(gateway_id).await?.contains(&rival.id) {
                self.fail_orphan(&caller.tenant, &request.name, &rival.id).await?;
            }
        }

        let (job, ordered) = Job::new(caller.clone(), new_build_id(), request);
        self.admit(&job)?;
        let (gateway, (reply, recorded)) = (self.clone(), oneshot::channel());
        tokio::spawn(async move {
            let build = gateway.record_build(&caller, &job).await;
            let exists = build.is_ok();
            if reply.send(build).is_err() {
                job.cancel("its caller hung up");
            }
            if exists {
                gateway.work(&job, ordered).await;
            }
            gateway.builds.jobs.lock().remove(&job.build_id);
            job.finished.cancel();
            gateway.builds.cache_grew.notify_one();
        });
        recorded.await.or_internal("creating a build")?
    }

    fn admit(&self, job: &Arc<Job>) -> Result<()> {
        let mut jobs = self.builds.jobs.lock();
        if jobs.values().filter(|it| it.tenant == job.tenant).count() >= MAX_UNFINISHED_PER_TENANT {
            let message = format!("the tenant has {MAX_UNFINISHED_PER_TENANT} unfinished builds");
            return Err(Reason::NoCapacity.error(message));
        }
        jobs.insert(job.build_id.clone(), job.clone());
        Ok(())
    }

    async fn record_build(&self, caller: &Caller, job: &Job) -> Result<Build> {
        let request = &job.request;
        self.edit_template(&caller.tenant, &request.name, |draft| {
            caller.may_change(&draft.template)?;
            if let Some(rival) = draft.template.builds.iter().find(|it| competes(it, request)) {
                return Err(Reason::BuildInProgress.error(format!(
                    "build {} of {} is unfinished and has the same tag; wait for it or cancel it",
                    rival.id, request.name
                )));
            }
            let build = Build {
                id: job.build_id.clone(),
                state: BuildState::Waiting.into(),
                wanted_tags: request.tags.clone(),
                resources: request.resources,
                created_at: Some(time::now()),
                ..Build::default()
            };
            draft.template.builds.insert(0, build.clone());
            let runner = BuildRunner { gateway_id: self.id().into(), admin: caller.admin };
            draft.runners.insert(build.id.clone(), runner);
            Ok(build)
        })
        .await
    }

    pub(crate) async fn begin_build(
        &self,
        caller: Caller,
        StartBuildRequest { build, recipe }: StartBuildRequest,
    ) -> Result<Build> {
        let (wanted, recipe) = (build.unwrap_or_default(), recipe.unwrap_or_default());
        let checked = match recipe::check(&recipe) {
            Ok(()) => self.hold_uploads(&caller.tenant, &recipe).await,
            Err(error) => Err(error),
        };
        let order = self.builds.job(&wanted.build_id).and_then(|job| job.order.lock().take());
        let order = order.ok_or_else(|| not_waiting(&wanted))?;
        let uploads = match checked {
            Ok(uploads) => uploads,
            Err(error) => {
                // Left waiting, it would stand in the way of the corrected one.
                self.builds.cancel(&wanted.build_id, "its recipe was refused").await;
                return Err(error);
            }
        };
        let started = self.edit_template(&caller.tenant, &wanted.name, |draft| {
            let build = draft.build_mut(&wanted.build_id).ok_or_else(|| not_found(&wanted))?;
            if !build.is_finished() {
                build.set_state(BuildState::Building);
            }
            Ok(build.clone())
        });
        let started = started.await?;
        let _ = order.send((recipe, uploads));
        Ok(started)
    }

    async fn hold_uploads(&self, tenant: &str, recipe: &Recipe) -> Result<Vec<super::holds::Hold>> {
        let mut holds = Vec::new();
        for step in &recipe.steps {
            // A cached step needs no upload, so a missing one is no error yet.
            if let Some(Action::Copy(copy)) = &step.action {
                holds.extend(self.upload_of(tenant, &copy.upload_key).await?);
            }
        }
        Ok(holds)
    }

    pub(super) async fn build(&self, tenant: &str, wanted: &BuildRef) -> Result<Build> {
        let builds = self.draft(tenant, &wanted.name).await?.template.builds;
        builds.into_iter().find(|it| it.id == wanted.build_id).ok_or_else(|| not_found(wanted))
    }

    pub(crate) async fn follow_build(
        &self,
        tenant: &str,
        request: ReadBuildRequest,
    ) -> Result<ReadBuildResponse> {
        let (wanted, offset) = (request.build.unwrap_or_default(), request.log_offset as usize);
        let page = |all: &[BuildLogEntry]| {
            all.iter().skip(offset).take(ENTRIES_PER_READ).cloned().collect()
        };
        // The job goes only after its build has finished, so look for it first.
        let job = self.builds.job(&wanted.build_id);
        let mut build = self.build(tenant, &wanted).await?;
        if let Some(job) = job.as_ref().filter(|_| request.wait && !build.is_finished()) {
            let mut log = job.log.subscribe();
            let news = async { drop(log.wait_for(|log| log.entries.len() > offset).await) };
            job.finished.run_until_cancelled(news).await;
            build = self.build(tenant, &wanted).await?;
        }
        let entries = match job.filter(|_| !build.is_finished()) {
            Some(job) => page(&job.log.borrow().entries),
            None if !build.is_finished() => {
                self.fail_orphan(tenant, &wanted.name, &build.id).await?;
                build = self.build(tenant, &wanted).await?;
                Vec::new()
            }
            None => {
                let log = self.records().get(&keys::build_log(&build.id)).await?;
                log.map_or(Vec::new(), |log| page(&log.value.entries))
            }
        };
        Ok(ReadBuildResponse { build: Some(build), entries })
    }
}

fn competes(build: &Build, request: &CreateBuildRequest) -> bool {
    !build.is_finished() && build.wanted_tags.iter().any(|tag| request.tags.contains(tag))
}

fn gives_way(build: &Build) -> bool {
    let age = time::system(build.created_at).elapsed().unwrap_or_default();
    build.state() == BuildState::Waiting && age > GIVES_WAY_AFTER
}

pub fn not_waiting(wanted: &BuildRef) -> Status {
    Reason::InvalidArgument.error(format!("build {} is not waiting", wanted.build_id))
}

pub fn not_found(BuildRef { name, build_id }: &BuildRef) -> Status {
    Reason::SnapshotNotFound.error(format!("build {build_id:.64} of {name:.128} was not found"))
}
