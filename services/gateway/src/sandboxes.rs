//! `coppice.v1.Sandboxes`.

use coppice_proto::{
    Reason, Replies,
    paging::Page,
    templates::name_and_tag,
    time,
    v1::{sandboxes_server::Sandboxes, *},
};
use coppice_records::keys;
use futures::StreamExt;
use tonic::{Request, Response, Result};

use crate::{Caller, Gateway, limits};

#[tonic::async_trait]
impl Sandboxes for Gateway {
    type ForkStream = Replies<ForkResult>;

    async fn create(&self, call: Request<CreateRequest>) -> Result<Response<Sandbox>> {
        let (_, call, request) = call.into_parts();
        self.create_sandbox(&call, request).await.map(Response::new)
    }

    async fn fork(&self, call: Request<ForkRequest>) -> Result<Response<Self::ForkStream>> {
        let (_, call, request) = call.into_parts();
        Ok(Response::new(self.fork_sandboxes(&call, request).await?.boxed()))
    }

    async fn get(&self, call: Request<SandboxRef>) -> Result<Response<Sandbox>> {
        let record = self.own_record(call.extensions(), &call.get_ref().sandbox_id)?;
        Ok(Response::new(record.sandbox.unwrap_or_default()))
    }

    async fn list(
        &self,
        call: Request<ListSandboxesRequest>,
    ) -> Result<Response<ListSandboxesResponse>> {
        let (caller, filter) = (Caller::of(call.extensions())?, call.into_inner());
        let records = self.records().list(&keys::sandboxes())?.into_iter();
        let own = records.filter(|stored| stored.value.tenant == caller.tenant);
        let found = own.filter_map(|stored| stored.value.sandbox).filter(|it| passes(&filter, it));
        let page = Page {
            size: filter.page_size,
            token: &filter.page_token,
            oldest_first: filter.oldest_first,
        };
        let (sandboxes, next_page_token) =
            page.of(found.collect(), |it| (it.started_at, &it.id))?;
        Ok(Response::new(ListSandboxesResponse { sandboxes, next_page_token }))
    }

    async fn delete(&self, call: Request<SandboxRef>) -> Result<Response<DeleteResponse>> {
        let (_, call, request) = call.into_parts();
        self.owner(&call, &request.sandbox_id)?.delete(request).await
    }

    async fn set_timeout(&self, call: Request<SetTimeoutRequest>) -> Result<Response<Sandbox>> {
        let (_, call, request) = call.into_parts();
        let timeout =
            request.timeout.ok_or_else(|| Reason::InvalidArgument.error("give a timeout"))?;
        limits::span("timeout", Some(timeout))?;
        self.owner(&call, &request.sandbox_id)?.set_timeout(request).await
    }

    async fn set_network(&self, call: Request<SetNetworkRequest>) -> Result<Response<Sandbox>> {
        let (_, call, request) = call.into_parts();
        limits::network(request.network.as_ref())?;
        self.owner(&call, &request.sandbox_id)?.set_network(request).await
    }

    async fn set_paused_retention(
        &self,
        call: Request<SetPausedRetentionRequest>,
    ) -> Result<Response<Sandbox>> {
        let (_, call, request) = call.into_parts();
        limits::span("paused retention", request.paused_retention)?;
        self.owner(&call, &request.sandbox_id)?.set_paused_retention(request).await
    }

    async fn pause(&self, call: Request<PauseRequest>) -> Result<Response<Transition>> {
        let (_, call, request) = call.into_parts();
        self.owner(&call, &request.sandbox_id)?.pause(request).await
    }

    async fn resume(&self, call: Request<ResumeRequest>) -> Result<Response<Transition>> {
        let (_, call, request) = call.into_parts();
        limits::span("timeout", request.timeout)?;
        let record = self.own_record(&call, &request.sandbox_id)?;
        self.host(&record, !request.disk_only, 1).await?.resume(request).await
    }
}

fn passes(filter: &ListSandboxesRequest, sandbox: &Sandbox) -> bool {
    let state = match filter.state() {
        SandboxState::Unspecified => sandbox.state() != SandboxState::Ended,
        state => sandbox.state() == state && sandbox.end_cause() != EndCause::Deleted,
    };
    state
        && ["", &sandbox.template, name_and_tag(&sandbox.template).0]
            .contains(&filter.template.as_str())
        && filter.labels.iter().all(|(key, value)| sandbox.labels.get(key) == Some(value))
        && time::system(sandbox.started_at) >= time::system(filter.started_after)
}
