//! Labels, leases and events, and that none of them crosses tenants.

use coppice_client::{Client, Options, Reason, v1};
use coppice_tests::{assert_fails, tenant};
use futures::{StreamExt, TryStreamExt};

use super::{create, listed, sorted};
use crate::support::{pairs, seconds};

#[tokio::test]
async fn labels_choose_what_is_listed_watched_and_deleted() {
    let (tenant, stranger) = (tenant().await, tenant().await);
    let labels = pairs(&[("run", "7")]);
    let watch = v1::WatchEventsRequest { labels: labels.clone(), ..<_>::default() };
    let events = tenant.raw().events().watch(watch).await.unwrap().into_inner();
    let labelled = |run| Options::new().label("run", run).label("kind", "rollout");
    let foreign = create(&stranger, labelled("7")).await.unwrap();
    let kept = create(&tenant, labelled("8")).await.unwrap();
    let doomed = create(&tenant, labelled("7")).await.unwrap();
    Client::sandbox(&tenant, &doomed.id).pause().await.unwrap();

    let filter = v1::ListSandboxesRequest { labels: labels.clone(), ..<_>::default() };
    assert_eq!(listed(&tenant, filter).await, [doomed.id.as_str()]);
    let filter = v1::ListSandboxesRequest { node_id: kept.node_id.clone(), ..<_>::default() };
    assert!(listed(&tenant, filter).await.contains(&kept.id));
    let filter = v1::ListSandboxesRequest { node_id: "nowhere".into(), ..<_>::default() };
    assert!(listed(&tenant, filter).await.is_empty());

    let delete = async |labels| {
        let request = v1::DeleteByLabelRequest { labels };
        tenant.raw().sandboxes().delete_by_label(request).await.map(|it| it.get_ref().deleted)
    };
    assert_fails(delete(<_>::default()).await, Reason::InvalidArgument);
    assert_eq!((delete(labels.clone()).await.unwrap(), delete(labels).await.unwrap()), (1, 0));
    assert_eq!(listed(&tenant, <_>::default()).await, [kept.id]);
    assert_eq!(listed(&stranger, <_>::default()).await, [foreign.id]);

    let mut seen: Vec<_> = events.take(3).try_collect().await.unwrap();
    seen.sort_by_key(|event| event.sequence);
    let seen: Vec<_> = seen.iter().map(|event| (&event.sandbox_id, event.kind())).collect();
    let kinds = [v1::EventKind::Created, v1::EventKind::Paused, v1::EventKind::Ended];
    assert_eq!(seen, kinds.map(|kind| (&doomed.id, kind)));
}

#[tokio::test]
async fn a_lease_takes_its_sandboxes_and_checkpoints_with_it_and_serves_only_its_tenant() {
    let (tenant, stranger) = (tenant().await, tenant().await);
    let acquire = async |ttl| {
        let request = v1::AcquireLeaseRequest { ttl: seconds(ttl), ..<_>::default() };
        tenant.raw().leases().acquire(request).await.map(|lease| lease.into_inner().id)
    };
    assert_fails(acquire(0).await, Reason::InvalidArgument);
    let lease_id = acquire(600).await.unwrap();
    let leased = v1::SandboxOptions { lease_id: lease_id.clone(), ..<_>::default() };
    let reference = v1::LeaseRef { lease_id: lease_id.clone(), generation: 0 };
    assert_fails(create(&stranger, leased.clone()).await, Reason::LeaseNotFound);
    assert_fails(stranger.raw().leases().renew(reference.clone()).await, Reason::LeaseNotFound);
    assert_fails(stranger.raw().leases().release(reference.clone()).await, Reason::LeaseNotFound);

    let (free, parent) = (tenant.sandbox().await, tenant.sandbox_with(leased.clone()).await);
    let child = coppice_tests::SandboxExt::child(&parent).await;
    child.pause().await.unwrap();
    let (kept, lost) = (parent.checkpoint().await.unwrap(), parent.checkpoint().await.unwrap());
    assert_fails(stranger.promote(&kept.id, None).await, Reason::SnapshotNotFound);
    let foreign = stranger.sandbox().await;
    assert_fails(foreign.rollback(&kept.id).await, Reason::SnapshotNotFound);
    let promoted = tenant.promote(&kept.id, Some("best")).await.unwrap();
    assert!(!promoted.node_local && promoted.lease_id.is_empty() && lost.lease_id == lease_id);
    let filter = v1::ListSandboxesRequest { lease_id, ..<_>::default() };
    assert_eq!(listed(&tenant, filter).await, sorted(&[parent.id().into(), child.id().into()]));

    tenant.raw().leases().release(reference).await.unwrap();
    assert_eq!(listed(&tenant, <_>::default()).await, [free.id()]);
    let snapshots = tenant.list_snapshots().await.unwrap().into_iter().filter(|it| !it.shared);
    assert_eq!(snapshots.map(|it| it.name).collect::<Vec<_>>(), ["best"]);
    assert_fails(create(&tenant, leased).await, Reason::LeaseNotFound);
}
