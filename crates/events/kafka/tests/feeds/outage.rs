use std::time::SystemTime;

use coppice_events::Feed;
use coppice_events_kafka::{KafkaFeed, flush};
use coppice_proto::{Reason, Replies, v1::Event};
use tokio::{task::block_in_place, time::timeout};

use crate::{
    PATIENCE,
    broker::{KAFKA, Node, new_topic},
    event, next, sequences, watch,
};

/// Repeats are allowed, and holes are not.
async fn expect_all(events: &mut Replies<Event>, mut seen: u64, last: u64) {
    while seen < last {
        let sequence = next(events).await.sequence;
        assert!((1..=seen + 1).contains(&sequence), "{sequence} came after {seen}");
        seen = seen.max(sequence);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_missed_across_an_outage_and_both_sides_start_during_one() {
    let mut kafka = KAFKA.write().await;
    let (old, new) = (new_topic(&kafka), new_topic(&kafka));
    let (node, feed) = (Node::start(&old), KafkaFeed::new(&old).unwrap());
    let mut before = watch(&feed).await;
    (1..=10).for_each(|sequence| node.log.append(event("a", sequence)));
    expect_all(&mut before, 0, 10).await;

    kafka.kill();
    let mut during = watch(&feed).await;
    (11..=2000).for_each(|sequence| node.log.append(event("a", sequence)));
    let (late_node, late_feed) = (Node::start(&new), KafkaFeed::new(&new).unwrap());
    (1..=10).for_each(|sequence| late_node.log.append(event("b", sequence)));
    let (refused, ()) = tokio::join!(late_feed.watch(None), flush(&late_node.log));
    assert_eq!(Reason::of(&refused.err().unwrap()), Some(Reason::Unavailable));
    let late_node = late_node.restart(&new).await;
    assert_eq!(late_node.log.backlog(), 10);

    block_in_place(|| kafka.start_again());
    expect_all(&mut before, 10, 2000).await;
    expect_all(&mut during, 10, 2000).await;
    timeout(PATIENCE, late_node.log.forwarded()).await.unwrap();
    drop(watch(&late_feed).await);
    expect_all(&mut late_feed.watch(Some(SystemTime::UNIX_EPOCH)).await.unwrap(), 0, 10).await;
}

#[tokio::test]
async fn a_restarted_node_repeats_nothing_that_it_flushed() {
    let kafka = KAFKA.read().await;
    let config = new_topic(&kafka);
    let (node, feed) = (Node::start(&config), KafkaFeed::new(&config).unwrap());
    let mut events = watch(&feed).await;
    node.log.append(event("a", 1));
    timeout(PATIENCE, node.log.forwarded()).await.unwrap();
    node.log.append(event("a", 2));
    let node = node.restart(&config).await;
    node.log.append(event("a", 3));
    assert_eq!(sequences(&mut events, 3).await, [1, 2, 3]);
}

#[tokio::test]
async fn replays_take_turns_and_a_watcher_that_leaves_frees_one() {
    let kafka = KAFKA.read().await;
    let config = new_topic(&kafka);
    let (node, feed) = (Node::start(&config), KafkaFeed::new(&config).unwrap());
    let mut events = watch(&feed).await;
    (1..=500).for_each(|sequence| node.log.append(event("a", sequence)));
    sequences(&mut events, 500).await;

    let replay = || feed.watch(Some(SystemTime::UNIX_EPOCH));
    let mut stalled = Vec::new();
    for _ in 0..4 {
        stalled.push(replay().await.unwrap());
    }
    assert_eq!(Reason::of(&replay().await.err().unwrap()), Some(Reason::Unavailable));
    drop(stalled);
    assert_eq!(sequences(&mut replay().await.unwrap(), 500).await, Vec::from_iter(1..=500));
}
