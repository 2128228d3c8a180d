use coppice_proto::{
    Reason,
    internal::{ForkPoint, KeepRequest, LeaseRecord, ListCatalogRequest, SnapshotRecord},
    v1::ListSnapshotsRequest,
};
use coppice_records::{Transaction, keys};

use crate::world::*;

async fn listed(snapshotd: &Snapshotd, filter: ListSnapshotsRequest) -> Vec<String> {
    let request = ListCatalogRequest { tenant: "tenant".into(), filter: Some(filter) };
    let found = snapshotd.catalog().list(request).await.unwrap().into_inner().snapshots;
    found.iter().map(|it| format!("{}:{}", it.id, it.name)).collect()
}

/// As a node does.
async fn claim(world: &World, record: &SnapshotRecord) {
    let pending = SnapshotRecord { pending: true, ..record.clone() };
    world.commit(Transaction::new().put(&keys::snapshot(record.id()), &pending)).await;
}

pub async fn nothing_deleted_or_unleased_is_published(world: World) {
    let (snapshotd, [one, other]) = (world.snapshotd().await, layers());
    let mut catalog = snapshotd.catalog();
    let durable = record("a", &[one], |it| it.name = "app".into());
    claim(&world, &durable).await;
    assert_fails(catalog.resolve(query("a")).await, Reason::SnapshotNotFound);
    assert_fails(catalog.publish(record("a", &[other], |_| {})).await, Reason::Unavailable);
    for _ in 0..2 {
        catalog.publish(durable.clone()).await.unwrap();
        assert_eq!(catalog.resolve(query("app")).await.unwrap().into_inner(), durable);
    }
    catalog.delete(query("app")).await.unwrap();
    assert_fails(catalog.publish(durable).await, Reason::SnapshotNotFound);

    let leased = record("b", &[], |it| it.lease_id = "gone".into());
    claim(&world, &leased).await;
    assert_fails(catalog.publish(leased).await, Reason::LeaseNotFound);
    let point =
        SnapshotRecord { fork_point: Some(ForkPoint::default()), ..record("c", &[], |_| {}) };
    claim(&world, &point).await;
    catalog.publish(point).await.unwrap();
    assert_fails(catalog.resolve(query("c")).await, Reason::SnapshotNotFound);
    assert_fails(catalog.delete(query("c")).await, Reason::SnapshotNotFound);
    assert_eq!(listed(&snapshotd, <_>::default()).await, [""; 0]);
}

pub async fn a_kept_checkpoint_leaves_its_lease_and_takes_its_name(world: World) {
    let (snapshotd, other) = (world.snapshotd().await, world.snapshotd().await);
    world.commit(Transaction::new().put(&keys::lease("l"), &LeaseRecord::default())).await;
    let checkpoint = |id: &str, node_local| {
        record(id, &[], |it| {
            (it.node_local, it.lease_id, it.name) = (node_local, "l".into(), format!("{id}-name"));
            it.labels.insert("step".into(), id.into());
        })
    };
    let keep = async |id: &str, name: &str| {
        other.catalog().keep(KeepRequest { snapshot: Some(query(id)), name: name.into() }).await
    };
    for id in ["a", "b"] {
        claim(&world, &checkpoint(id, true)).await;
        snapshotd.catalog().publish(checkpoint(id, true)).await.unwrap();
        assert_fails(keep(id, "").await, Reason::InvalidArgument);
        world.commit(Transaction::new().put(&keys::snapshot(id), &checkpoint(id, false))).await;
    }
    let kept = keep("a", "b-name").await.unwrap().into_inner();
    assert_eq!((kept.node_local, &*kept.lease_id, &*kept.name), (false, "", "b-name"));
    snapshotd.catalog().publish(checkpoint("a", false)).await.unwrap();
    assert_eq!(keep("b-name", "").await.unwrap().into_inner(), kept);
    assert_fails(snapshotd.catalog().resolve(query("a-name")).await, Reason::SnapshotNotFound);

    let of_lease = ListSnapshotsRequest { lease_id: "l".into(), ..<_>::default() };
    assert_eq!(listed(&snapshotd, of_lease).await, ["b:"]);
    let labels = [("step".into(), "a".into())].into();
    assert_eq!(
        listed(&snapshotd, ListSnapshotsRequest { labels, ..<_>::default() }).await,
        ["a:b-name"]
    );
    world.commit(Transaction::new().remove(&keys::lease("l"))).await;
    assert_fails(keep("b", "").await, Reason::LeaseNotFound);
}
