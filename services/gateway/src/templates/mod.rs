//! `coppice.v1.Templates`.

mod catalogue;
mod draft;

use coppice_proto::v1::{templates_server::Templates, *};
use tonic::{Request, Response, Result, Streaming};

pub(crate) use self::draft::Draft;
use crate::{Caller, Gateway};

fn parts<T>(call: Request<T>) -> Result<(Caller, T)> {
    Ok((Caller::of(call.extensions())?, call.into_inner()))
}

#[tonic::async_trait]
impl Templates for Gateway {
    async fn get(&self, call: Request<TemplateRef>) -> Result<Response<Template>> {
        let (caller, request) = parts(call)?;
        self.template(&caller.tenant, &request.name).map(Response::new)
    }

    async fn list(
        &self,
        call: Request<ListTemplatesRequest>,
    ) -> Result<Response<ListTemplatesResponse>> {
        let (caller, request) = parts(call)?;
        self.list_templates(&caller.tenant, &request).map(Response::new)
    }

    async fn delete(&self, call: Request<TemplateRef>) -> Result<Response<DeleteResponse>> {
        let (caller, request) = parts(call)?;
        self.delete_template(&caller, &request.name).await?;
        Ok(Response::new(DeleteResponse {}))
    }

    async fn tag(&self, call: Request<TagRequest>) -> Result<Response<Build>> {
        let (caller, request) = parts(call)?;
        self.tag_build(&caller, &request.target, &request.tags).await.map(Response::new)
    }

    async fn untag(&self, call: Request<UntagRequest>) -> Result<Response<Template>> {
        let (caller, request) = parts(call)?;
        self.remove_tags(&caller, &request.name, &request.tags).await.map(Response::new)
    }

    async fn share(&self, call: Request<ShareRequest>) -> Result<Response<Template>> {
        let (caller, request) = parts(call)?;
        self.set_shared(&caller, &request.name, request.shared).await.map(Response::new)
    }

    async fn create_build(&self, call: Request<CreateBuildRequest>) -> Result<Response<Build>> {
        let (caller, request) = parts(call)?;
        self.open_build(caller, request).await.map(Response::new)
    }

    async fn start_build(&self, call: Request<StartBuildRequest>) -> Result<Response<Build>> {
        let (caller, StartBuildRequest { build, recipe }) = parts(call)?;
        let started =
            self.begin_build(caller, build.unwrap_or_default(), recipe.unwrap_or_default());
        started.await.map(Response::new)
    }

    async fn read_build(
        &self,
        call: Request<ReadBuildRequest>,
    ) -> Result<Response<ReadBuildResponse>> {
        let (caller, request) = parts(call)?;
        self.follow_build(&caller.tenant, request).await.map(Response::new)
    }

    async fn cancel_build(&self, call: Request<BuildRef>) -> Result<Response<Build>> {
        let (caller, request) = parts(call)?;
        self.may_steer(&caller, &request)?;
        self.builds.cancel(&request.build_id, "it was cancelled").await;
        self.build(&caller.tenant, &request).map(Response::new)
    }

    async fn upload(
        &self,
        call: Request<Streaming<UploadRequest>>,
    ) -> Result<Response<UploadState>> {
        let (caller, parts) = parts(call)?;
        self.store_upload(&caller.tenant, parts).await?;
        Ok(Response::new(UploadState { present: true }))
    }

    async fn find_upload(&self, call: Request<UploadRef>) -> Result<Response<UploadState>> {
        let (caller, request) = parts(call)?;
        let present = self.upload_of(&caller.tenant, &request.key).await?.is_some();
        Ok(Response::new(UploadState { present }))
    }

    async fn clear_cache(
        &self,
        call: Request<ClearCacheRequest>,
    ) -> Result<Response<DeleteResponse>> {
        self.sweep_cache(Some(parts(call)?.0.tenant)).await?;
        Ok(Response::new(DeleteResponse {}))
    }
}
