//! A quota makes the queue here, so that these tests can share a server.

use std::time::Duration;

use coppice_client::{Client, Options, Reason, time, v1};
use coppice_tests::{SandboxExt, Server, assert_fails, eventually, tenant};
use futures::{StreamExt, TryStreamExt, future::join_all, stream::FuturesUnordered};

use super::{create, outcome, request, set_quota, until_queued};

#[tokio::test]
async fn requests_over_a_quota_wait_by_priority_until_their_own_limit() {
    let (tenant, admin) = (tenant().await, Server::shared().client().await);
    let quota = v1::Quota { tenant: tenant.name.clone(), sandboxes: 1, memory_mib: 512, cpus: 0 };
    assert_fails(tenant.raw().admin().set_quota(quota.clone()).await, Reason::Forbidden);
    admin.raw().admin().set_quota(quota.clone()).await.unwrap();
    let quotas = admin.raw().admin().list_quotas(v1::ListQuotasRequest {}).await.unwrap();
    assert!(quotas.get_ref().quotas.contains(&quota));
    let holder = tenant.sandbox().await;

    let resources = Some(v1::Resources { memory_mib: 640, ..<_>::default() });
    let large = v1::CreateRequest { resources, ..<_>::default() };
    assert_fails(tenant.raw().sandboxes().create(large).await, Reason::OverQuota);
    assert_fails(
        create(&tenant, Options::new().max_wait(Duration::ZERO)).await,
        Reason::NoCapacity,
    );
    let mut hurried = tonic::Request::new(request(Options::new()));
    hurried.set_timeout(Duration::from_secs(4));
    assert_fails(tenant.raw().sandboxes().create(hurried).await, Reason::NoCapacity);

    let mut waiting = FuturesUnordered::new();
    let [low, normal, high] = [v1::Priority::Low, v1::Priority::Normal, v1::Priority::High];
    for (queued, priority) in (1..).zip([low, high, normal, high]) {
        let client = Client::clone(&tenant);
        let options = Options::new().priority(priority);
        waiting.push(tokio::spawn(async move { (priority, create(&client, options).await) }));
        until_queued(&tenant, queued).await;
    }
    let mut last = holder.id().to_owned();
    for expected in [high, high, normal] {
        Client::sandbox(&tenant, last).delete().await.unwrap();
        let (priority, started) = waiting.next().await.unwrap().unwrap();
        let started = started.unwrap();
        assert_eq!(priority, expected);
        assert!(time::duration(started.queued.unwrap()) > Duration::ZERO);
        last = started.id;
    }
    waiting.iter().for_each(|low| low.abort());
    until_queued(&tenant, 0).await;
    assert_eq!(tenant.list().await.unwrap().len(), 1);
    set_quota(&tenant, 0).await;
}

#[tokio::test]
async fn a_batch_passes_through_less_room_than_it_needs_and_one_that_is_dropped_leaves_nothing() {
    let tenant = tenant().await;
    set_quota(&tenant, 1).await;
    let batch = async |count| {
        let batch = v1::CreateBatchRequest { create: None, count };
        tenant.raw().sandboxes().create_batch(batch).await.map(tonic::Response::into_inner)
    };
    for count in [0, 1001] {
        assert!(assert_fails(batch(count).await, Reason::InvalidArgument).contains("1000"));
    }

    let (mut children, mut indices) = (batch(3).await.unwrap(), Vec::new());
    while let Some(child) = children.try_next().await.unwrap() {
        indices.push(child.index);
        let child = Client::sandbox(&tenant, outcome(child));
        assert_eq!(child.sh("cat /etc/hostname").await, child.id());
        assert_eq!(tenant.list().await.unwrap().len(), 1);
        child.delete().await.unwrap();
    }
    indices.sort();
    assert_eq!(indices, [0, 1, 2]);

    // It is dropped while its first child starts, and the others wait.
    let children = batch(1000).await.unwrap();
    until_queued(&tenant, 999).await;
    drop(children);
    until_queued(&tenant, 0).await;
    // A child whose result was sent just before the drop is the caller's.
    eventually("at most one child remains", async || tenant.list().await.unwrap().len() <= 1).await;
    set_quota(&tenant, 0).await;
}

#[tokio::test]
async fn calls_for_a_paused_sandbox_share_one_place_in_the_queue() {
    let tenant = tenant().await;
    set_quota(&tenant, 1).await;
    let lifecycle = Some(v1::Lifecycle { auto_resume: true, ..<_>::default() });
    let sleeper = tenant.sandbox_with(v1::SandboxOptions { lifecycle, ..<_>::default() }).await;
    sleeper.pause().await.unwrap();
    let holder = tenant.sandbox().await;

    let queueing = Some(v1::Queueing { max_wait: Some(<_>::default()), ..<_>::default() });
    let resume = v1::ResumeRequest { sandbox_id: sleeper.id().into(), queueing, ..<_>::default() };
    assert_fails(tenant.raw().sandboxes().resume(resume).await, Reason::NoCapacity);

    let commands = join_all([(); 5].map(|()| sleeper.exec("true")));
    let make_room = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let cluster = tenant.raw().admin().describe(v1::DescribeRequest {}).await.unwrap();
        holder.delete().await.unwrap();
        cluster.get_ref().queued
    };
    let (outputs, queued) = tokio::join!(commands, make_room);
    assert!(queued <= 1, "{queued} waited");
    for output in outputs {
        let output = output.unwrap();
        assert!(output.success() && time::duration(output.exit.queued.unwrap()) > Duration::ZERO);
    }
    set_quota(&tenant, 0).await;
}
