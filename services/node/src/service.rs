//! The Node service. The gateway has checked the caller and the arguments.

use coppice_proto::{
    Replies,
    internal::{
        HoldRequest, LaunchRequest, NodeImportRequest, NodePullRequest, NodeResumeRequest,
        NodeRollbackRequest, NodeSnapshotRequest, SnapshotRecord, node_server,
    },
    v1::*,
};
use futures::FutureExt;
use tonic::{Request, Response, Result, Streaming};

use crate::Node;

#[tonic::async_trait]
impl node_server::Node for Node {
    type LaunchStream = Replies<ForkResult>;
    type PullStream = Replies<PullEvent>;

    async fn launch(&self, call: Request<LaunchRequest>) -> Result<Response<Self::LaunchStream>> {
        self.launch_all(call.into_inner()).await.map(Response::new)
    }

    async fn hold(&self, call: Request<HoldRequest>) -> Result<Response<SnapshotRecord>> {
        let request = call.into_inner();
        let id = request.sandbox_id.clone();
        self.ask(&id, |owner| owner.hold(request).boxed()).await.map(Response::new)
    }

    async fn store(&self, call: Request<SnapshotRef>) -> Result<Response<SnapshotRecord>> {
        let storing = self.clone().store_snapshot(call.into_inner().snapshot);
        self.detached(storing).await.map(Response::new)
    }

    async fn settle(&self, call: Request<SandboxRef>) -> Result<Response<Sandbox>> {
        self.ask(&call.get_ref().sandbox_id, |owner| owner.settle().boxed())
            .await
            .map(Response::new)
    }

    async fn delete(&self, call: Request<SandboxRef>) -> Result<Response<DeleteResponse>> {
        self.ask(&call.get_ref().sandbox_id, |owner| owner.delete().boxed()).await?;
        Ok(Response::new(DeleteResponse {}))
    }

    async fn set_timeout(&self, call: Request<SetTimeoutRequest>) -> Result<Response<Sandbox>> {
        let SetTimeoutRequest { sandbox_id, timeout } = call.into_inner();
        self.ask(&sandbox_id, move |owner| owner.set_timeout(timeout).boxed())
            .await
            .map(Response::new)
    }

    async fn set_network(&self, call: Request<SetNetworkRequest>) -> Result<Response<Sandbox>> {
        let SetNetworkRequest { sandbox_id, network } = call.into_inner();
        self.ask(&sandbox_id, |owner| owner.set_network(network).boxed()).await.map(Response::new)
    }

    async fn set_paused_retention(
        &self,
        call: Request<SetPausedRetentionRequest>,
    ) -> Result<Response<Sandbox>> {
        let SetPausedRetentionRequest { sandbox_id, paused_retention } = call.into_inner();
        let set = self
            .ask(&sandbox_id, move |owner| owner.set_paused_retention(paused_retention).boxed());
        set.await.map(Response::new)
    }

    async fn pause(&self, call: Request<PauseRequest>) -> Result<Response<Transition>> {
        let PauseRequest { sandbox_id, disk_only } = call.into_inner();
        self.ask(&sandbox_id, move |owner| owner.pause(disk_only).boxed()).await.map(Response::new)
    }

    async fn evict(&self, call: Request<SandboxRef>) -> Result<Response<Transition>> {
        self.ask(&call.get_ref().sandbox_id, |owner| owner.evict().boxed()).await.map(Response::new)
    }

    async fn resume(&self, call: Request<NodeResumeRequest>) -> Result<Response<Transition>> {
        let NodeResumeRequest { resume, grant } = call.into_inner();
        let ResumeRequest { sandbox_id, timeout, disk_only, .. } = resume.unwrap_or_default();
        let claim = self.admission.claim(grant);
        self.ask(&sandbox_id, move |owner| owner.resume(disk_only, timeout, claim).boxed())
            .await
            .map(Response::new)
    }

    async fn rollback(&self, call: Request<NodeRollbackRequest>) -> Result<Response<Sandbox>> {
        let NodeRollbackRequest { sandbox_id, target, grant } = call.into_inner();
        let (target, claim) = (target.unwrap_or_default(), self.admission.claim(grant));
        self.ask(&sandbox_id, |owner| owner.roll_back(target, claim).boxed())
            .await
            .map(Response::new)
    }

    async fn snapshot(&self, call: Request<NodeSnapshotRequest>) -> Result<Response<Snapshot>> {
        self.detached(self.clone().take_snapshot(call.into_inner())).await.map(Response::new)
    }

    async fn pull(&self, call: Request<NodePullRequest>) -> Result<Response<Self::PullStream>> {
        self.pull_image(call.into_inner()).map(Response::new)
    }

    async fn import(
        &self,
        call: Request<Streaming<NodeImportRequest>>,
    ) -> Result<Response<Snapshot>> {
        self.import_tar(call.into_inner()).await.map(Response::new)
    }
}
