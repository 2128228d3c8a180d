//! What every store must do. `suite!(open)` makes tests of it, where `open` is an async function
//! that gives an empty store and whatever has to outlive it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use coppice_proto::{Reason, internal::NameRecord};
use coppice_records::{
    Change, Changes, Guard, Key, MAX_BYTES, MAX_OPERATIONS, Records, Stored, Transaction, View,
    keys, store::Write,
};
use futures::future::join_all;

macro_rules! suite {
    ($open:path) => {
        crate::suite::suite!(
            $open;
            one_of_many_racing_writers_wins,
            a_failed_guard_changes_nothing,
            a_view_reads_at_one_moment,
            racing_changes_all_apply,
            a_transaction_may_be_as_large_as_the_limits_and_no_larger,
            a_mirror_follows_its_prefix_and_tells_each_change,
            a_subscriber_that_falls_behind_starts_over,
            a_damaged_record_is_never_taken_for_absent,
            a_session_takes_its_keys_with_it
        );
    };
    ($open:path; $($name:ident),*) => {$(
        #[tokio::test]
        async fn $name() {
            let (_kept, records) = $open().await;
            crate::suite::within(crate::suite::$name(&records)).await;
        }
    )*};
}
pub(crate) use suite;

pub async fn within<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it never finished")
}

pub fn key(name: &str) -> Key<NameRecord> {
    keys::name(Some("a"), name)
}

pub fn value(text: &str) -> NameRecord {
    NameRecord { snapshot_id: text.into() }
}

pub fn put(name: &str, text: &str) -> Transaction {
    Transaction::new().put(&key(name), &value(text))
}

pub async fn read(records: &Records, name: &str) -> Option<String> {
    records.get(&key(name)).await.unwrap().map(|stored| stored.value.snapshot_id)
}

/// The next change of one record, as `name: old -> new`.
pub async fn told(changes: &mut Changes<NameRecord>) -> String {
    let Change::Record { key, old, new } = changes.next().await else { panic!("it started over") };
    let text = |it: Option<Arc<Stored<NameRecord>>>| {
        it.map_or("none".into(), |it| it.value.snapshot_id.clone())
    };
    format!("{}: {} -> {}", key.rsplit('/').next().unwrap(), text(old), text(new))
}

async fn fill(records: &Records, count: usize) {
    let names: Vec<_> = (0..count).map(|index| format!("{index:05}")).collect();
    for names in names.chunks(MAX_OPERATIONS) {
        let puts = names.iter().fold(Transaction::new(), |all, it| all.put(&key(it), &value(it)));
        records.commit(puts).await.unwrap().unwrap();
    }
}

pub async fn one_of_many_racing_writers_wins(records: &Records) {
    let race = |racer: usize| {
        records.commit(put("prize", &racer.to_string()).when(Guard::at(&key("prize"), None)))
    };
    let outcomes = join_all((0..300).map(race)).await.into_iter().enumerate();
    let winners: Vec<_> = outcomes.filter_map(|(racer, it)| Some((racer, it.unwrap()?))).collect();
    let stored = records.get(&key("prize")).await.unwrap().unwrap();
    assert_eq!(winners, [(stored.value.snapshot_id.parse().unwrap(), stored.revision)]);
}

pub async fn a_failed_guard_changes_nothing(records: &Records) {
    let stale = records.commit(put("a", "1")).await.unwrap();
    let fresh = records.commit(put("a", "2")).await.unwrap();
    let (a, b) = (key("a"), key("b"));
    let change = || put("b", "0").put(&b, &value("3")).put(&a, &value("4")).remove(&a);
    for guard in [Guard::at(&a, stale), Guard::at(&a, None), Guard::present(&b)] {
        assert_eq!(records.commit(change().when(guard)).await.unwrap(), None);
    }
    assert_eq!((read(records, "a").await, read(records, "b").await), (Some("2".into()), None));

    let holding = change().when(Guard::at(&a, fresh)).when(Guard::present(&a));
    assert!(records.commit(holding.when(Guard::at(&b, None))).await.unwrap() > fresh);
    assert_eq!((read(records, "a").await, read(records, "b").await), (None, Some("3".into())));
}

pub async fn a_view_reads_at_one_moment(records: &Records) {
    fill(records, 2100).await;
    let neighbour = Transaction::new().put(&keys::name(Some("ab"), "x"), &value("other"));
    records.commit(neighbour).await.unwrap();
    let view = records.view();
    assert!(view.get(&key("00000")).await.unwrap().is_some());
    records.commit(put("late", "").remove(&key("02000"))).await.unwrap();

    let listed = view.list(&key("")).await.unwrap().into_iter().map(|it| it.value.snapshot_id);
    assert!(listed.eq((0..2100).map(|index| format!("{index:05}"))));
    assert_eq!(view.get(&key("late")).await.unwrap(), None);
    assert_eq!(read(records, "late").await.unwrap(), "");
}

pub async fn racing_changes_all_apply(records: &Records) {
    let count = |view: View| async move {
        let read = view.get(&key("n")).await?;
        let next = read.as_ref().map_or(0, |it| it.value.snapshot_id.parse().unwrap()) + 1;
        Ok((put("n", &format!("{next}")).when(Guard::unchanged(&key("n"), read.as_ref())), next))
    };
    let counted = join_all((0..20).map(|_| records.change(count))).await;
    let mut counted: Vec<u32> = counted.into_iter().map(Result::unwrap).collect();
    counted.sort();
    assert_eq!(counted, Vec::from_iter(1..=20));
}

pub async fn a_transaction_may_be_as_large_as_the_limits_and_no_larger(records: &Records) {
    let large = |count: usize, bytes: usize| {
        (0..count).map(|it| key(&format!("{bytes}-{it}"))).fold(Transaction::new(), |all, key| {
            all.when(Guard::at(&key, None)).put(&key, &value(&"x".repeat(bytes / count - 50)))
        })
    };
    let refusal = async |it| Reason::of(&records.commit(it).await.unwrap_err());
    assert_eq!(refusal(large(MAX_OPERATIONS + 1, 10_000)).await, Some(Reason::Internal));
    assert_eq!(refusal(large(1, MAX_BYTES + 100)).await, Some(Reason::InvalidArgument));
    // Together they are more than gRPC allows in a message by default.
    for less in 0..4 {
        assert!(records.commit(large(MAX_OPERATIONS, MAX_BYTES - less)).await.unwrap().is_some());
    }
    assert_eq!(records.list(&key("")).await.unwrap().len(), 4 * MAX_OPERATIONS);
}

pub async fn a_mirror_follows_its_prefix_and_tells_each_change(records: &Records) {
    records.commit(put("x", "1")).await.unwrap();
    let mirror = records.mirror(&key("")).await.unwrap();
    let narrower = records.mirror(&keys::name(Some("a"), "x")).await.unwrap();
    let mut changes = mirror.changes();
    assert!(matches!(changes.next().await, Change::StartOver(all) if all.len() == 1));

    for round in 2..20 {
        records.commit(put("x", &round.to_string())).await.unwrap();
        let elsewhere = Transaction::new().put(&keys::name(Some("b"), "x"), &value(""));
        records.commit(elsewhere.remove(&key("absent"))).await.unwrap();
        mirror.caught_up().await.unwrap();
        assert_eq!(mirror.get(&key("x")).unwrap().value.snapshot_id, round.to_string());
        assert_eq!(told(&mut changes).await, format!("x: {} -> {round}", round - 1));
    }
    narrower.caught_up().await.unwrap();
    records.commit(put("y", "1").remove(&key("x"))).await.unwrap();
    assert_eq!(told(&mut changes).await, "x: 19 -> none");
    assert_eq!(told(&mut changes).await, "y: none -> 1");
    assert!(changes.try_next().is_none());
    assert_eq!((mirror.values().len(), mirror.under(&key("x")).len()), (1, 0));
    assert_eq!(records.list(&key("")).await.unwrap().len(), 1);
}

pub async fn a_subscriber_that_falls_behind_starts_over(records: &Records) {
    let mirror = records.mirror(&key("")).await.unwrap();
    let mut changes = mirror.changes();
    changes.next().await;
    fill(records, 4200).await;
    mirror.caught_up().await.unwrap();
    assert!(matches!(changes.next().await, Change::StartOver(all) if all.len() == 4200));
    records.commit(put("next", "1")).await.unwrap();
    assert_eq!(told(&mut changes).await, "next: none -> 1");
}

pub async fn a_damaged_record_is_never_taken_for_absent(records: &Records) {
    let mirror = records.mirror(&key("")).await.unwrap();
    let rubbish = Write::Put(vec![0xff], None);
    records.commit(Transaction::new().write(key("x").as_str(), rubbish)).await.unwrap();
    for error in [mirror.caught_up().await.unwrap_err(), records.get(&key("x")).await.unwrap_err()]
    {
        assert_eq!(Reason::of(&error), Some(Reason::DataLost));
        assert!(error.message().contains("names/a/x"));
    }
    records.commit(put("x", "mended")).await.unwrap();
    mirror.caught_up().await.unwrap();
}

pub async fn a_session_takes_its_keys_with_it(records: &Records) {
    let ttl = Duration::from_secs(60);
    let (ended, dropped) =
        (records.session(ttl).await.unwrap(), records.session(ttl).await.unwrap());
    let owners =
        BTreeMap::from([("a", &ended), ("b", &dropped), ("kept", &ended), ("moved", &ended)]);
    let bound = |name, session| Transaction::new().put_for(session, &key(name), &value("1"));
    for (name, session) in owners {
        records.commit(bound(name, session)).await.unwrap();
    }
    records.commit(put("kept", "2").put_for(&dropped, &key("moved"), &value("2"))).await.unwrap();
    let late = bound("late", &ended);

    ended.end().await;
    assert_eq!(Reason::of(&records.commit(late).await.unwrap_err()), Some(Reason::Unavailable));
    let mut changes = records.mirror(&key("")).await.unwrap().changes();
    assert!(matches!(changes.next().await, Change::StartOver(all) if all.len() == 3));
    drop(dropped);
    assert_eq!(told(&mut changes).await, "b: 1 -> none");
    assert_eq!(told(&mut changes).await, "moved: 2 -> none");
    assert_eq!(read(records, "kept").await.unwrap(), "2");
}
