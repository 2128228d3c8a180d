//! Starting sandboxes as a trainer does. These use the generated clients, which repeat nothing and
//! add no idempotency key.

mod graft;
mod idempotency;
mod ownership;
mod queueing;

use coppice_client::{Client, v1};
use coppice_tests::{Server, Tenant, eventually};
use futures::TryStreamExt;
use tonic::{Response, Result, Streaming};

async fn set_quota(tenant: &Tenant, sandboxes: u32) {
    let quota = v1::Quota { tenant: tenant.name.clone(), sandboxes, ..<_>::default() };
    Server::shared().client().await.raw().admin().set_quota(quota).await.unwrap();
}

async fn until_queued(client: &Client, count: u32) {
    let queued = async || {
        let cluster = client.raw().admin().describe(v1::DescribeRequest {}).await.unwrap();
        cluster.get_ref().queued == count
    };
    eventually(&format!("{count} wait for room"), queued).await;
}

async fn create(client: &Client, options: impl Into<v1::SandboxOptions>) -> Result<v1::Sandbox> {
    Ok(client.raw().sandboxes().create(request(options)).await?.into_inner())
}

fn request(options: impl Into<v1::SandboxOptions>) -> v1::CreateRequest {
    v1::CreateRequest { options: Some(options.into()), ..<_>::default() }
}

/// Each child's id, or the reason why it failed, by index.
async fn outcomes(call: Result<Response<Streaming<v1::ForkResult>>>) -> Result<Vec<String>> {
    let mut results: Vec<_> = call?.into_inner().try_collect().await?;
    results.sort_by_key(|it| it.index);
    assert!(results.iter().zip(0..).all(|(it, index)| it.index == index), "{results:?}");
    Ok(results.into_iter().map(outcome).collect())
}

fn outcome(child: v1::ForkResult) -> String {
    match child.result.unwrap() {
        v1::fork_result::Result::Sandbox(sandbox) => sandbox.id,
        v1::fork_result::Result::Failure(failure) => failure.reason,
    }
}

async fn listed(client: &Client, filter: v1::ListSandboxesRequest) -> Vec<String> {
    let page = client.raw().sandboxes().list(filter).await.unwrap().into_inner();
    sorted(page.sandboxes.iter().map(|it| &it.id))
}

fn sorted<'a>(ids: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let mut ids: Vec<_> = ids.into_iter().cloned().collect();
    ids.sort();
    ids
}
