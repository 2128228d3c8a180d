//! A call about a build comes to any gateway, and is passed to the one that runs it.

use coppice_proto::{
    Link,
    internal::{BuildRunner, TenantReadBuild, TenantStartBuild, gateway_client::GatewayClient},
    v1::{Build, BuildRef, ReadBuildRequest, ReadBuildResponse, StartBuildRequest},
};
use tonic::Result;

use super::{
    calls::{not_found, not_waiting},
    finish::mark_failed,
    job::{RESTART, stopped},
};
use crate::{Caller, Gateway};

impl Gateway {
    pub(crate) async fn pass_start(
        &self,
        caller: Caller,
        request: StartBuildRequest,
    ) -> Result<Build> {
        let wanted = request.build.clone().unwrap_or_default();
        let runner = self.may_steer(&caller, &wanted).await?;
        let mut gateway = self.reach(runner).await?.ok_or_else(|| not_waiting(&wanted))?;
        let Caller { tenant, admin } = caller;
        let request = TenantStartBuild { tenant, admin, request: Some(request) };
        Ok(gateway.start_build(request).await?.into_inner())
    }

    pub(crate) async fn pass_read(
        &self,
        tenant: String,
        request: ReadBuildRequest,
    ) -> Result<ReadBuildResponse> {
        let wanted = request.build.clone().unwrap_or_default();
        let runner = self.draft(&tenant, &wanted.name).await?.runners.remove(&wanted.build_id);
        // The records have all of a build that nobody runs.
        let Some(mut gateway) = self.reach(runner).await? else {
            return self.follow_build(&tenant, request).await;
        };
        let request = TenantReadBuild { tenant, request: Some(request) };
        Ok(gateway.read_build(request).await?.into_inner())
    }

    pub(crate) async fn pass_cancel(&self, caller: &Caller, wanted: &BuildRef) -> Result<Build> {
        if let Some(runner) = self.may_steer(caller, wanted).await? {
            self.stop_work(&runner.gateway_id, &wanted.build_id, "it was cancelled").await?;
            self.fail_orphan(&caller.tenant, &wanted.name, &wanted.build_id).await?;
        }
        self.build(&caller.tenant, wanted).await
    }

    /// Fails a build that no gateway runs, unless it has finished.
    pub(super) async fn fail_orphan(&self, tenant: &str, name: &str, id: &str) -> Result<()> {
        self.edit_template(tenant, name, |draft| {
            let build = draft.build_mut(id).filter(|it| !it.is_finished());
            build.into_iter().for_each(|build| mark_failed(build, stopped(RESTART), ""));
            Ok(())
        })
        .await
    }

    /// Fails unless the caller may start or cancel this build. `None`: it has finished.
    async fn may_steer(&self, caller: &Caller, wanted: &BuildRef) -> Result<Option<BuildRunner>> {
        let mut draft = self.draft(&caller.tenant, &wanted.name).await?;
        draft.build_mut(&wanted.build_id).ok_or_else(|| not_found(wanted))?;
        caller.may_change(&draft.template)?;
        let runner = draft.runners.remove(&wanted.build_id);
        // Its result is published with the rights of whoever created it.
        if runner.as_ref().is_some_and(|it| it.admin) {
            caller.must_be_admin("start or cancel an administrator's build")?;
        }
        Ok(runner)
    }

    async fn reach(&self, runner: Option<BuildRunner>) -> Result<Option<GatewayClient<Link>>> {
        match runner {
            Some(runner) => self.colleague(&runner.gateway_id).await,
            None => Ok(None),
        }
    }
}
