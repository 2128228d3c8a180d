mod suite;

use std::{fs, time::Duration};

use coppice_records::{Guard, OpenError, Records};
use prost::Message;
use redb::{Database, TableDefinition};
use suite::{key, put, read, value};
use tempfile::TempDir;

async fn open() -> (TempDir, Records) {
    let directory = TempDir::new().unwrap();
    let records = Records::open(&directory.path().join("records")).unwrap();
    (directory, records)
}

suite::suite!(open);

#[tokio::test]
async fn records_and_revisions_outlive_the_one_process_that_may_hold_them() {
    let (directory, records) = open().await;
    let path = directory.path().join("records");
    let first = records.commit(put("a", "1")).await.unwrap();
    assert!(matches!(Records::open(&path), Err(OpenError::InUse)));
    drop(records);

    let records = Records::open(&path).unwrap();
    assert!(records.commit(put("a", "2").when(Guard::at(&key("a"), first))).await.unwrap() > first);
}

#[tokio::test]
async fn a_crash_ends_all_sessions() {
    let (directory, records) = open().await;
    let session = records.session(Duration::from_secs(60)).await.unwrap();
    records.commit(put("kept", "1").put_for(&session, &key("bound"), &value("1"))).await.unwrap();
    let remains = directory.path().join("remains");
    fs::copy(directory.path().join("records"), &remains).unwrap();

    let records = Records::open(&remains).unwrap();
    assert_eq!(
        (read(&records, "kept").await, read(&records, "bound").await),
        (Some("1".into()), None)
    );
}

#[tokio::test]
async fn a_file_opens_only_if_it_has_format_one() {
    let directory = TempDir::new().unwrap();
    let open = |format: u64| {
        let path = directory.path().join(format.to_string());
        let database = Database::create(&path).unwrap();
        let writing = database.begin_write().unwrap();
        let mut meta = writing.open_table(TableDefinition::<&str, u64>::new("meta")).unwrap();
        meta.insert("format", format).unwrap();
        meta.insert("revision", 7).unwrap();
        let table = TableDefinition::<&str, (u64, &[u8])>::new("records");
        let row = (7, &value("old").encode_to_vec()[..]);
        writing.open_table(table).unwrap().insert("names/a/x", row).unwrap();
        drop(meta);
        writing.commit().unwrap();
        drop(database);
        Records::open(&path)
    };
    assert!(matches!(open(2), Err(OpenError::UnknownFormat(2))));
    let records = open(1).unwrap();
    assert_eq!(read(&records, "x").await.unwrap(), "old");
    assert_eq!(records.commit(put("y", "")).await.unwrap(), Some(8));
}
