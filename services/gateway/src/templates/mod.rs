//! `coppice.v1.Templates`.

mod catalogue;
mod draft;

use coppice_proto::v1::{templates_server::Templates, *};
use tonic::{Request, Response, Result, Streaming};

pub(crate) use self::draft::Draft;
use crate::{Caller, Gateway};

#[tonic::async_trait]
impl Templates for Gateway {
    async fn get(&self, call: Request<TemplateRef>) -> Result<Response<Template>> {
        let (caller, request) = Caller::with(call)?;
        self.template(&caller.tenant, &request.name).await.map(Response::new)
    }

    async fn list(
        &self,
        call: Request<ListTemplatesRequest>,
    ) -> Result<Response<ListTemplatesResponse>> {
        let (caller, request) = Caller::with(call)?;
        self.list_templates(&caller.tenant, &request).await.map(Response::new)
    }

    async fn delete(&self, call: Request<TemplateRef>) -> Result<Response<DeleteResponse>> {
        let (caller, request) = Caller::with(call)?;
        self.delete_template(&caller, &request.name).await?;
        Ok(Response::new(DeleteResponse {}))
    }

    async fn tag(&self, call: Request<TagRequest>) -> Result<Response<Build>> {
        let (caller, request) = Caller::with(call)?;
        self.tag_build(&caller, &request.target, &request.tags).await.map(Response::new)
    }

    async fn untag(&self, call: Request<UntagRequest>) -> Result<Response<Template>> {
        let (caller, request) = Caller::with(call)?;
        self.remove_tags(&caller, &request.name, &request.tags).await.map(Response::new)
    }

    async fn share(&self, call: Request<ShareRequest>) -> Result<Response<Template>> {
        let (caller, request) = Caller::with(call)?;
        self.set_shared(&caller, &request.name, request.shared).await.map(Response::new)
    }

    async fn create_build(&self, call: Request<CreateBuildRequest>) -> Result<Response<Build>> {
        let (caller, request) = Caller::with(call)?;
        self.open_build(caller, request).await.map(Response::new)
    }

    async fn start_build(&self, call: Request<StartBuildRequest>) -> Result<Response<Build>> {
        let (caller, request) = Caller::with(call)?;
        self.pass_start(caller, request).await.map(Response::new)
    }

    async fn read_build(
        &self,
        call: Request<ReadBuildRequest>,
    ) -> Result<Response<ReadBuildResponse>> {
        let (caller, request) = Caller::with(call)?;
        self.pass_read(caller.tenant, request).await.map(Response::new)
    }

    async fn cancel_build(&self, call: Request<BuildRef>) -> Result<Response<Build>> {
        let (caller, request) = Caller::with(call)?;
        self.pass_cancel(&caller, &request).await.map(Response::new)
    }

    async fn upload(
        &self,
        call: Request<Streaming<UploadRequest>>,
    ) -> Result<Response<UploadState>> {
        let (caller, parts) = Caller::with(call)?;
        self.store_upload(&caller.tenant, parts).await?;
        Ok(Response::new(UploadState { present: true }))
    }

    async fn find_upload(&self, call: Request<UploadRef>) -> Result<Response<UploadState>> {
        let (caller, request) = Caller::with(call)?;
        let present = self.upload_of(&caller.tenant, &request.key).await?.is_some();
        Ok(Response::new(UploadState { present }))
    }

    async fn clear_cache(
        &self,
        call: Request<ClearCacheRequest>,
    ) -> Result<Response<DeleteResponse>> {
        self.sweep_cache(Some(Caller::with(call)?.0.tenant)).await?;
        Ok(Response::new(DeleteResponse {}))
    }
}
