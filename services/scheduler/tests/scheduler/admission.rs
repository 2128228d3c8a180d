use std::time::Duration;

use coppice_proto::{
    Reason,
    internal::{AdmitRequest, DescribeClusterRequest, Grant, NodeStatus, PlaceRequest},
    time,
    v1::{Description, NodeInfo, Queueing, Quota, Resources},
};
use coppice_records::{Transaction, keys};
use tonic::Streaming;

use crate::world::{World, eventually, reason, within};

impl World {
    async fn report(&self, room: u32) {
        let largest = Some(Resources { cpus: 2, memory_mib: 1024, disk_mib: 1024 });
        let info = Some(NodeInfo { id: "n".into(), room, largest, ..NodeInfo::default() });
        self.client().report(NodeStatus { info, ..NodeStatus::default() }).await.unwrap();
    }

    async fn admit(&self, count: u32, max_wait: Option<Duration>) -> Streaming<Grant> {
        let queueing = Some(Queueing { max_wait: max_wait.map(time::span), ..Queueing::default() });
        let request = AdmitRequest { tenant: "a".into(), count, queueing, place: None };
        self.client().admit(request).await.unwrap().into_inner()
    }

    async fn describe(&self) -> Description {
        let request = DescribeClusterRequest { tenant: "a".into() };
        self.client().describe(request).await.unwrap().into_inner()
    }
}

async fn next(grants: &mut Streaming<Grant>) -> Option<u32> {
    within(grants.message()).await.unwrap().map(|grant| grant.count)
}

#[tokio::test]
async fn grants_come_bit_by_bit_and_hanging_up_frees_those_not_read() {
    let world = World::new().await;
    let _running = (world.node("n").await, world.scheduler("s").await);
    world.report(2).await;
    let mut grants = world.admit(3, None).await;
    assert_eq!(next(&mut grants).await, Some(2));
    world.report(3).await;
    assert_eq!((next(&mut grants).await, next(&mut grants).await), (Some(1), None));

    world.report(5).await;
    let unread = world.admit(9, None).await;
    eventually(async || world.describe().await.queued == 7).await;
    drop(unread);
    let described = world.describe().await;
    assert!(described.queued == 0 && described.nodes[0].room >= 2);

    world.report(0).await;
    let mut brief = world.admit(1, Some(Duration::from_millis(50))).await;
    assert_eq!(reason(within(brief.message()).await), Some(Reason::NoCapacity));
}

#[tokio::test]
async fn drains_and_quotas_are_read_from_the_records() {
    let world = World::new().await;
    let quota = Quota { tenant: "a".into(), sandboxes: 1, ..Quota::default() };
    let rules = Transaction::new().put(&keys::quota("a"), &quota);
    world.commit(rules.put(&keys::drained("n"), &"n".to_owned())).await;
    let _running = (world.node("n").await, world.scheduler("s").await);
    world.report(9).await;
    assert!(world.describe().await.nodes[0].drained);
    assert_eq!(
        reason(world.client().place(PlaceRequest::default()).await),
        Some(Reason::Unavailable)
    );

    let mut grants = world.admit(3, None).await;
    world.commit(Transaction::new().remove(&keys::drained("n"))).await;
    world.report(9).await;
    assert_eq!(next(&mut grants).await, Some(1));
    world.commit(Transaction::new().remove(&keys::quota("a"))).await;
    world.report(9).await;
    assert_eq!(next(&mut grants).await, Some(2));
}

#[tokio::test]
async fn a_leader_that_stops_sends_those_who_wait_to_the_next() {
    let world = World::new().await;
    let (_node, first) = (world.node("n").await, world.scheduler("first").await);
    world.report(0).await;
    let _second = world.scheduler("second").await;
    let mut grants = world.admit(1, None).await;
    first.stop().await;
    assert_eq!(reason(within(grants.message()).await), Some(Reason::Unavailable));

    let (mut grants, mut client) = (world.admit(1, None).await, world.client());
    let (placed, ()) = tokio::join!(client.place(PlaceRequest::default()), world.report(1));
    assert_eq!((&*placed.unwrap().into_inner().node_id, next(&mut grants).await), ("n", Some(1)));
}
