use std::time::Duration;

use coppice_client::{Client, Options, Reason, v1};
use coppice_tests::{SandboxExt, assert_fails, tenant};

use super::{listed, outcomes, set_quota, sorted};

const NO_CAPACITY: &str = "NO_CAPACITY";

/// Queueing is no argument of a key, so the first call and its repeats can differ in it.
fn options(is_first: bool) -> Option<v1::SandboxOptions> {
    Some(Options::new().max_wait(Duration::from_secs(if is_first { 1 } else { 90 })).into())
}

#[tokio::test]
async fn a_fork_that_was_cut_short_is_finished_from_the_same_moment_without_its_parent() {
    let tenant = tenant().await;
    // One of the three is held back for high priority.
    set_quota(&tenant, 3).await;
    let parent = tenant.sandbox().await;
    parent.sh("echo then > note").await;
    let fork = async |count, is_first| {
        let request = v1::ForkRequest {
            source: Some(v1::fork_request::Source::SandboxId(parent.id().into())),
            count,
            options: options(is_first),
            idempotency_key: "group".into(),
            ..<_>::default()
        };
        outcomes(tenant.raw().sandboxes().fork(request).await).await
    };
    let first = fork(3, true).await.unwrap();
    assert_eq!(first[1..], [NO_CAPACITY; 2]);
    parent.delete().await.unwrap();
    set_quota(&tenant, 0).await;

    assert_fails(fork(2, false).await, Reason::IdempotencyConflict);
    let (one, other) = tokio::join!(fork(3, false), fork(3, false));
    let children = one.unwrap();
    assert_eq!((&children, &children[0]), (&other.unwrap(), &first[0]));
    assert_eq!(listed(&tenant, <_>::default()).await, sorted(&children));
    assert_eq!(Client::sandbox(&tenant, &children[2]).sh("cat note").await, "then");
    assert_eq!(tenant.list_snapshots().await.unwrap().iter().filter(|it| !it.shared).count(), 0);

    // Nothing queues, and what was deleted stays so.
    set_quota(&tenant, 1).await;
    Client::sandbox(&tenant, &children[1]).delete().await.unwrap();
    assert_eq!(fork(3, false).await.unwrap(), [&children[0], "SANDBOX_NOT_FOUND", &children[2]]);
    set_quota(&tenant, 0).await;
}

#[tokio::test]
async fn a_batch_keeps_to_what_its_template_meant_and_a_snapshot_outlasts_its_sandbox() {
    let tenant = tenant().await;
    let source = tenant.sandbox().await;
    let snapshot = async |key: &str, name: &str| {
        let request = v1::CreateSnapshotRequest {
            sandbox_id: source.id().into(),
            name: name.into(),
            idempotency_key: key.into(),
            ..<_>::default()
        };
        tenant.raw().snapshots().create(request).await.map(|it| it.into_inner().id)
    };
    let batch = async |is_first| {
        let create = v1::CreateRequest {
            template: "task".into(),
            options: options(is_first),
            idempotency_key: "batch".into(),
            ..<_>::default()
        };
        let batch = v1::CreateBatchRequest { create: Some(create), count: 2 };
        outcomes(tenant.raw().sandboxes().create_batch(batch).await).await.unwrap()
    };
    set_quota(&tenant, 3).await;
    source.sh("echo old > note").await;
    let old = snapshot("old", "task").await.unwrap();
    let first = batch(true).await;
    assert_eq!(first[1], NO_CAPACITY);

    source.sh("echo new > note").await;
    assert_ne!(snapshot("new", "task").await.unwrap(), old);
    source.delete().await.unwrap();
    assert_eq!(snapshot("old", "task").await.unwrap(), old);
    assert_fails(snapshot("old", "other").await, Reason::IdempotencyConflict);

    let children = batch(false).await;
    assert_eq!(children[0], first[0]);
    assert_eq!(Client::sandbox(&tenant, &children[1]).sh("cat note").await, "old");
    set_quota(&tenant, 0).await;
}
