//! `coppice.v1.Sandboxes`.

use coppice_proto::{
    Reason, Replies,
    v1::{sandboxes_server::Sandboxes, *},
};
use tonic::{Request, Response, Result};

use crate::{Caller, Gateway, call::WaitLimit, limits};

#[tonic::async_trait]
impl Sandboxes for Gateway {
    type CreateBatchStream = Replies<ForkResult>;
    type ForkStream = Replies<ForkResult>;

    async fn create(&self, call: Request<CreateRequest>) -> Result<Response<Sandbox>> {
        let (_, call, request) = call.into_parts();
        self.launch_one(self.batch_order(&call, request, 1).await?).await.map(Response::new)
    }

    async fn create_batch(
        &self,
        call: Request<CreateBatchRequest>,
    ) -> Result<Response<Self::CreateBatchStream>> {
        let (_, call, CreateBatchRequest { create, count }) = call.into_parts();
        let order = self.batch_order(&call, create.unwrap_or_default(), count).await?;
        self.launch(order).await.map(Response::new)
    }

    async fn fork(&self, call: Request<ForkRequest>) -> Result<Response<Self::ForkStream>> {
        let (_, call, request) = call.into_parts();
        self.launch(self.fork_order(&call, request).await?).await.map(Response::new)
    }

    async fn get(&self, call: Request<SandboxRef>) -> Result<Response<Sandbox>> {
        let (caller, request) = Caller::with(call)?;
        let found = caller.own(self.latest(&request.sandbox_id).await?)?;
        Ok(Response::new(found.value.sandbox.clone().unwrap_or_default()))
    }

    async fn list(
        &self,
        call: Request<ListSandboxesRequest>,
    ) -> Result<Response<ListSandboxesResponse>> {
        let (caller, filter) = Caller::with(call)?;
        self.list_sandboxes(&caller.tenant, &filter).await.map(Response::new)
    }

    async fn delete(&self, call: Request<SandboxRef>) -> Result<Response<DeleteResponse>> {
        let (caller, SandboxRef { sandbox_id }) = Caller::with(call)?;
        let found = self.own_record(&caller, &sandbox_id).await?;
        self.delete_sandbox(&sandbox_id, &found.value.node_id).await?;
        Ok(Response::new(DeleteResponse {}))
    }

    async fn delete_by_label(
        &self,
        call: Request<DeleteByLabelRequest>,
    ) -> Result<Response<DeleteByLabelResponse>> {
        let (caller, request) = Caller::with(call)?;
        let deleted = self.delete_labelled(&caller.tenant, request.labels).await?;
        Ok(Response::new(DeleteByLabelResponse { deleted }))
    }

    async fn rollback(&self, call: Request<RollbackRequest>) -> Result<Response<Sandbox>> {
        let (limit, (caller, request)) = (WaitLimit::of(call.extensions()), Caller::with(call)?);
        limits::queueing(request.queueing)?;
        self.roll_back(&caller, request, limit).await.map(Response::new)
    }

    async fn set_timeout(&self, call: Request<SetTimeoutRequest>) -> Result<Response<Sandbox>> {
        let (_, call, request) = call.into_parts();
        let timeout =
            request.timeout.ok_or_else(|| Reason::InvalidArgument.error("give a timeout"))?;
        limits::span("timeout", Some(timeout))?;
        self.owner(&call, &request.sandbox_id).await?.set_timeout(request).await
    }

    async fn set_network(&self, call: Request<SetNetworkRequest>) -> Result<Response<Sandbox>> {
        let (_, call, request) = call.into_parts();
        limits::network(request.network.as_ref())?;
        let changed = self.owner(&call, &request.sandbox_id).await?.set_network(request).await?;
        // The proxy reads `private_ports` from the mirror.
        drop(self.directory().catch_up().await);
        Ok(changed)
    }

    async fn set_paused_retention(
        &self,
        call: Request<SetPausedRetentionRequest>,
    ) -> Result<Response<Sandbox>> {
        let (_, call, request) = call.into_parts();
        limits::span("paused retention", request.paused_retention)?;
        self.owner(&call, &request.sandbox_id).await?.set_paused_retention(request).await
    }

    async fn pause(&self, call: Request<PauseRequest>) -> Result<Response<Transition>> {
        let (_, call, request) = call.into_parts();
        self.owner(&call, &request.sandbox_id).await?.pause(request).await
    }

    async fn resume(&self, call: Request<ResumeRequest>) -> Result<Response<Transition>> {
        let (_, call, request) = call.into_parts();
        limits::span("timeout", request.timeout)?;
        limits::queueing(request.queueing)?;
        let found = self.own_record(&Caller::of(&call)?, &request.sandbox_id).await?;
        self.resume_sandbox(found, request, WaitLimit::of(&call)).await.map(Response::new)
    }
}
