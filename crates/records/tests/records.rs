use coppice_proto::internal::NameRecord;
use coppice_records::{Guard, Key, OpenError, Records, Transaction, keys};
use tempfile::TempDir;

fn open() -> (TempDir, Records) {
    let directory = TempDir::new().unwrap();
    let records = Records::open(&directory.path().join("records")).unwrap();
    (directory, records)
}

fn put(key: &Key<NameRecord>, id: &str) -> Transaction {
    Transaction::new().put(key, &NameRecord { snapshot_id: id.into() })
}

#[tokio::test]
async fn one_of_many_racing_writers_wins() {
    let (_directory, records) = open();
    let mut racers = tokio::task::JoinSet::new();
    for racer in 0..50 {
        let (records, key) = (records.clone(), keys::name(None, "prize"));
        let claim = put(&key, &racer.to_string()).when(Guard::at(&key, None));
        racers.spawn(async move { records.commit(claim).await.unwrap().map(|_| racer) });
    }
    let winners: Vec<_> = racers.join_all().await.into_iter().flatten().collect();
    let stored = records.get(&keys::name(None, "prize")).unwrap().unwrap();
    assert_eq!(winners, [stored.value.snapshot_id.parse::<i32>().unwrap()]);
}

#[tokio::test]
async fn a_failed_guard_changes_nothing() {
    let (_directory, records) = open();
    let (a, b) = (keys::name(None, "a"), keys::name(None, "b"));
    let stale = records.commit(put(&a, "1")).await.unwrap();
    records.commit(put(&a, "2")).await.unwrap();
    for guard in [Guard::at(&a, stale), Guard::at(&a, None), Guard::present(&b)] {
        assert_eq!(records.commit(put(&b, "3").remove(&a).when(guard)).await.unwrap(), None);
    }
    assert_eq!(records.get(&a).unwrap().unwrap().value.snapshot_id, "2");
    assert_eq!(records.get(&b).unwrap(), None);
}

#[tokio::test]
async fn a_view_lists_one_prefix_at_one_moment() {
    let (_directory, records) = open();
    for tenant in ["a", "ab", "b"] {
        records.commit(put(&keys::name(Some(tenant), "x"), tenant)).await.unwrap();
    }
    let view = records.view().unwrap();
    records.commit(put(&keys::name(Some("a"), "y"), "late")).await.unwrap();
    let listed = view.list(&keys::name(Some("a"), "")).unwrap();
    assert_eq!(listed.iter().map(|name| &name.value.snapshot_id).collect::<Vec<_>>(), ["a"]);
}

#[tokio::test]
async fn records_and_revisions_outlive_the_one_process_that_may_hold_them() {
    let (directory, records) = open();
    let (path, key) = (directory.path().join("records"), keys::name(None, "a"));
    let first = records.commit(put(&key, "1")).await.unwrap();
    assert!(matches!(Records::open(&path), Err(OpenError::InUse)));
    drop(records);

    let records = Records::open(&path).unwrap();
    assert!(records.commit(put(&key, "2").when(Guard::at(&key, first))).await.unwrap() > first);
}
