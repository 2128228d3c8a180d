//! What a gateway relies on, whichever feed it has.

use std::time::{Duration, SystemTime};

use coppice_events::{Feed, Log};
use coppice_proto::v1::{Event, EventKind};

use crate::{event, next, sequences, watch};

macro_rules! for_both_feeds {
    ($($test:ident),* $(,)?) => {
        mod embedded {$(
            #[tokio::test]
            async fn $test() {
                let directory = tempfile::tempdir().unwrap();
                let log = coppice_events::Log::with_capacity(&directory, 16 << 20).unwrap();
                super::$test(&log, &log).await;
            }
        )*}

        mod kafka {$(
            #[tokio::test]
            async fn $test() {
                let kafka = crate::broker::KAFKA.read().await;
                let config = crate::broker::new_topic(&kafka);
                let feed = coppice_events_kafka::KafkaFeed::new(&config).unwrap();
                super::$test(&crate::broker::Node::start(&config).log, &feed).await;
            }
        )*}
    };
}

for_both_feeds!(
    every_watcher_gets_each_sandboxs_events_whole_and_in_order,
    past_events_join_new_ones_with_none_missed_or_repeated,
    a_slow_watcher_gets_an_exact_gap_and_holds_up_nobody,
);

async fn every_watcher_gets_each_sandboxs_events_whole_and_in_order(log: &Log, feed: &dyn Feed) {
    let watchers = [watch(feed).await, watch(feed).await];
    let labels = [("täsk".to_owned(), "a\n\"b\"".to_owned())];
    let labelled = |sandbox: usize, sequence| Event {
        labels: labels.clone().into(),
        ..event(&sandbox.to_string(), sequence)
    };
    for sequence in 1..=100 {
        (0..10).for_each(|sandbox| log.append(labelled(sandbox, sequence)));
    }
    for mut events in watchers {
        let mut last = [0; 10];
        for _ in 0..1000 {
            let event = next(&mut events).await;
            let sandbox: usize = event.sandbox_id.parse().unwrap();
            last[sandbox] += 1;
            let at = Some(event.at.expect("a time"));
            assert_eq!(event, Event { version: 1, at, ..labelled(sandbox, last[sandbox]) });
        }
    }
}

async fn past_events_join_new_ones_with_none_missed_or_repeated(log: &Log, feed: &dyn Feed) {
    let mut first = watch(feed).await;
    let since = SystemTime::now() - Duration::from_secs(60);
    log.append(Event { at: Some((since - Duration::from_nanos(1)).into()), ..event("a", 1) });
    log.append(Event { at: Some(since.into()), ..event("a", 2) });
    (3..=500).for_each(|sequence| log.append(event("a", sequence)));
    sequences(&mut first, 500).await;

    let mut from_now = watch(feed).await;
    let mut from_tomorrow = feed.watch(Some(since + Duration::from_secs(86_400))).await.unwrap();
    (501..=600).for_each(|sequence| log.append(event("a", sequence)));
    let mut from_then = feed.watch(Some(since)).await.unwrap();
    let mut from_ever = feed.watch(Some(SystemTime::UNIX_EPOCH)).await.unwrap();
    log.append(event("a", 601));

    assert_eq!(sequences(&mut from_now, 101).await, Vec::from_iter(501..=601));
    assert_eq!(next(&mut from_tomorrow).await.sequence, 501);
    assert_eq!(sequences(&mut from_then, 600).await, Vec::from_iter(2..=601));
    assert_eq!(sequences(&mut from_ever, 601).await, Vec::from_iter(1..=601));
}

async fn a_slow_watcher_gets_an_exact_gap_and_holds_up_nobody(log: &Log, feed: &dyn Feed) {
    let (mut slow, mut quick) = (watch(feed).await, watch(feed).await);
    for start in (1..=300).step_by(50) {
        for sequence in start..start + 50 {
            log.append(Event { tenant: "t".repeat(64 << 10), ..event("a", sequence) });
        }
        assert_eq!(sequences(&mut quick, 50).await, Vec::from_iter(start..start + 50));
    }
    let gap = next(&mut slow).await;
    assert_eq!(gap.kind(), EventKind::Gap);
    let rest = Vec::from_iter(gap.missed + 1..=300);
    assert_eq!(sequences(&mut slow, rest.len()).await, rest);
}
