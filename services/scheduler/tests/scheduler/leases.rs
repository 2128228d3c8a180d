use std::{sync::atomic::Ordering, time::Duration};

use coppice_proto::{
    Reason,
    internal::{
        LeaseRecord, NameRecord, PulseRequest, TenantAcquireLease, TenantLeaseRef, TenantListLeases,
    },
    time,
    v1::{AcquireLeaseRequest, Lease, LeaseRef, SandboxState},
};
use coppice_records::{Transaction, keys};
use tokio::time::{sleep, timeout};
use tonic::Result;

use crate::world::{World, eventually, reason, within};

impl World {
    async fn acquire(&self, tenant: &str, name: &str, ttl: u64) -> Result<Lease> {
        let ttl = Some(time::span(Duration::from_secs(ttl)));
        let request = Some(AcquireLeaseRequest { name: name.into(), ttl, grace: None });
        let request = TenantAcquireLease { tenant: tenant.into(), request };
        Ok(self.client().acquire_lease(request).await?.into_inner())
    }

    async fn leases(&self) -> Vec<Lease> {
        let request = TenantListLeases { tenant: "a".into() };
        self.client().list_leases(request).await.unwrap().into_inner().leases
    }

    /// A running and a paused sandbox, and a checkpoint.
    async fn own(&self, prefix: &str, lease: &Lease) {
        for (name, state) in [("paused", SandboxState::Paused), ("running", SandboxState::Running)]
        {
            self.sandbox(&format!("{prefix}-{name}"), state, |it| it.lease_id = lease.id.clone())
                .await;
        }
        self.snapshot(&format!("{prefix}-checkpoint"), &lease.id, |_| {}).await;
    }
}

fn held(tenant: &str, lease: &Lease) -> TenantLeaseRef {
    let lease = Some(LeaseRef { lease_id: lease.id.clone(), generation: lease.generation });
    TenantLeaseRef { tenant: tenant.into(), lease }
}

#[tokio::test]
async fn a_lease_lapses_only_while_gateways_pulse_and_all_that_it_owned_goes() {
    let world = World::new().await;
    let _running = (world.node("n").await, world.scheduler("s").await);
    let (dead, live) =
        (world.acquire("a", "", 1).await.unwrap(), world.acquire("a", "", 5).await.unwrap());
    world.own("dead", &dead).await;
    world.own("live", &live).await;
    world.snapshot("promoted", &dead.id, |_| {}).await;
    world.snapshot("promoted", "", |_| {}).await;
    world.client().pulse(PulseRequest {}).await.unwrap();
    sleep(Duration::from_secs(2)).await;
    world.client().pulse(PulseRequest {}).await.unwrap();
    assert_eq!(world.leases().await, [dead.clone(), live.clone()]);

    eventually(async || {
        world.client().pulse(PulseRequest {}).await.unwrap();
        world.client().renew_lease(held("a", &live)).await.unwrap();
        world.left().await == "live-paused live-running live-checkpoint promoted"
    })
    .await;
    assert_eq!(world.calls(), ["n Delete dead-paused", "n Delete dead-running"]);
    assert_eq!(
        reason(world.client().renew_lease(held("a", &dead)).await),
        Some(Reason::LeaseNotFound)
    );
}

#[tokio::test]
async fn a_named_lease_is_taken_over_and_released_with_all_that_it_owns() {
    let world = World::new().await;
    let _running = (world.node("n").await, world.scheduler("s").await);
    let first = world.acquire("a", "run", 60).await.unwrap();
    world.own("x", &first).await;
    world
        .snapshot("named", &first.id, |it| it.snapshot.as_mut().unwrap().name = "best".into())
        .await;
    let name = keys::name(Some("a"), "best");
    world.commit(Transaction::new().put(&name, &NameRecord { snapshot_id: "named".into() })).await;
    let second = world.acquire("a", "run", 60).await.unwrap();
    assert_eq!((&second.id, second.generation), (&first.id, 2));
    assert_ne!(world.acquire("b", "run", 60).await.unwrap().id, first.id);
    for (held, refusal) in
        [(held("a", &first), Reason::LeaseTaken), (held("b", &second), Reason::LeaseNotFound)]
    {
        assert_eq!(reason(world.client().renew_lease(held.clone()).await), Some(refusal));
        assert_eq!(reason(world.client().release_lease(held).await), Some(refusal));
    }

    world.nodes.are_failing.store(true, Ordering::Relaxed);
    let mut client = world.client();
    let mut release = Box::pin(client.release_lease(held("a", &second)));
    assert!(timeout(Duration::from_millis(300), &mut release).await.is_err());
    world.nodes.are_failing.store(false, Ordering::Relaxed);
    within(release).await.unwrap();
    assert_eq!((&*world.left().await, world.records.get(&name).await.unwrap()), ("", None));
    assert_eq!(world.acquire("a", "run", 60).await.unwrap().generation, 1);
}

#[tokio::test]
async fn a_new_leader_keeps_leases_and_finishes_ending_them() {
    let world = World::new().await;
    let (_node, first) = (world.node("n").await, world.scheduler("first").await);
    let (ended, kept) =
        (world.acquire("a", "", 60).await.unwrap(), world.acquire("a", "", 60).await.unwrap());
    world.own("ended", &ended).await;
    world.own("kept", &kept).await;
    first.stop().await;
    world.commit(Transaction::new().remove(&keys::lease(&ended.id))).await;

    let _second = world.scheduler("second").await;
    assert_eq!(world.client().renew_lease(held("a", &kept)).await.unwrap().into_inner(), kept);
    world.until_left("kept-paused kept-running kept-checkpoint").await;
}

#[tokio::test]
async fn a_tenant_has_a_limited_number_of_leases_on_sane_terms() {
    let world = World::new().await;
    let _scheduler = world.scheduler("s").await;
    for (name, ttl) in
        [("Run", 1), ("a/b", 1), (".a", 1), (&"a".repeat(129), 1), ("", 0), ("", 86_401)]
    {
        assert_eq!(reason(world.acquire("a", name, ttl).await), Some(Reason::InvalidArgument));
    }
    let ids: Vec<_> = (0..998).map(|index| index.to_string()).collect();
    for ids in ids.chunks(100) {
        let put = |all: Transaction, id: &String| {
            let lease = Some(Lease { id: id.clone(), ..Lease::default() });
            all.put(&keys::lease(id), &LeaseRecord { lease, tenant: "a".into() })
        };
        world.commit(ids.iter().fold(Transaction::new(), put)).await;
    }
    world.acquire("a", "run", 60).await.unwrap();
    let racers = futures::future::join_all((0..3).map(|_| world.acquire("a", "", 60))).await;
    let refusals: Vec<_> = racers.into_iter().filter_map(reason).collect();
    assert_eq!(refusals, [Reason::OverQuota; 2]);
    world.acquire("a", "run", 60).await.unwrap();
    world.acquire("b", "", 60).await.unwrap();
}
