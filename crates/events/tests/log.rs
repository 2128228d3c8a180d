//! What only the log does. `kafka/tests/feeds` has the suite that it shares with Kafka.

use std::{fs, path::PathBuf};

use coppice_events::{Log, Reader};
use coppice_proto::v1::{Event, EventKind};
use tempfile::{TempDir, tempdir};

fn append(log: &Log, sequences: impl IntoIterator<Item = u64>) {
    for sequence in sequences {
        log.append(Event { sequence, ..Event::default() });
    }
}

/// Sequence numbers, and for a gap the negative of its size, up to the event `last`.
async fn read_through(reader: &mut Reader, last: i64) -> Vec<i64> {
    let mut seen = Vec::new();
    while seen.last() != Some(&last) {
        let batch = tokio::time::timeout(std::time::Duration::from_secs(60), reader.next()).await;
        seen.extend(batch.expect("an event").iter().map(|event| match event.kind() {
            EventKind::Gap => -(event.missed as i64),
            _ => event.sequence as i64,
        }));
    }
    seen
}

fn segments(directory: &TempDir) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let mut segments: Vec<_> = paths.filter(|path| path.extension().is_some()).collect();
    segments.sort();
    segments
}

#[tokio::test]
async fn forwarding_resumes_from_the_cursor_after_a_restart() {
    let directory = tempdir().unwrap();
    let log = Log::open(&directory).unwrap();
    append(&log, 1..=3);
    let mut reader = log.unforwarded();
    read_through(&mut reader, 3).await;
    log.mark_forwarded(&reader);
    log.forwarded().await;
    append(&log, 4..=5);
    read_through(&mut reader, 5).await;

    let log = Log::open(&directory).unwrap();
    append(&log, [6]);
    assert_eq!(log.backlog(), 3);
    assert_eq!(read_through(&mut log.unforwarded(), 6).await, [4, 5, 6]);

    fs::write(directory.path().join("cursor"), "damaged").unwrap();
    assert_eq!(Log::open(&directory).unwrap().backlog(), 6);
}

#[tokio::test]
async fn overflow_keeps_the_log_bounded_and_becomes_one_exact_gap() {
    let directory = tempdir().unwrap();
    append(&Log::with_capacity(&directory, 16 << 10).unwrap(), 1..=5000);
    let bytes: u64 = segments(&directory).iter().map(|it| it.metadata().unwrap().len()).sum();
    assert!((14 << 10..18 << 10).contains(&bytes), "{bytes}");

    let seen = read_through(&mut Log::open(&directory).unwrap().unforwarded(), 5000).await;
    assert!(seen[0] < 0);
    assert_eq!(seen[1..], (1 - seen[0]..=5000).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_tail_torn_at_any_byte_keeps_the_whole_events_and_takes_new_ones() {
    let directory = tempdir().unwrap();
    let log = Log::open(&directory).unwrap();
    let mut ends = Vec::new();
    for sequence in 1..=3 {
        append(&log, [sequence]);
        ends.push(segments(&directory)[0].metadata().unwrap().len() as usize);
    }
    let file = &segments(&directory)[0];
    let whole = fs::read(file).unwrap();
    for cut in 0..whole.len() {
        // A power cut can also leave zeros.
        fs::write(file, [&whole[..cut], &[0; 100]].concat()).unwrap();
        let log = Log::open(&directory).unwrap();
        append(&log, [9]);
        let kept = ends.iter().filter(|end| whole[cut.min(**end)..**end].iter().all(|b| *b == 0));
        let expected: Vec<_> = (1..=kept.count() as i64).chain([0, 9]).collect();
        assert_eq!(read_through(&mut log.unforwarded(), 9).await, expected, "{cut}");
    }
}

#[tokio::test]
async fn a_cursor_past_a_lost_tail_skips_no_new_event() {
    let directory = tempdir().unwrap();
    let log = Log::open(&directory).unwrap();
    append(&log, 1..=3);
    let mut reader = log.unforwarded();
    read_through(&mut reader, 3).await;
    log.mark_forwarded(&reader);
    fs::remove_file(&segments(&directory)[0]).unwrap();

    append(&Log::open(&directory).unwrap(), 4..=7);
    let log = Log::open(&directory).unwrap();
    assert_eq!(read_through(&mut log.unforwarded(), 7).await, [4, 5, 6, 7]);
}

#[tokio::test]
async fn damage_and_events_that_cannot_be_written_are_gaps() {
    let directory = tempdir().unwrap();
    let log = Log::open(&directory).unwrap();
    append(&log, 1..=2);
    log.append(Event { tenant: "t".repeat(1 << 20), ..Event::default() });
    append(&log, [4]);
    assert_eq!(read_through(&mut log.unforwarded(), 4).await, [1, 2, -1, 4]);

    let mut contents = fs::read(&segments(&directory)[0]).unwrap();
    *contents.last_mut().unwrap() ^= 1;
    fs::write(&segments(&directory)[0], contents).unwrap();
    assert_eq!(read_through(&mut log.unforwarded(), 4).await, [1, -2, 4]);
}

#[tokio::test]
async fn events_that_cannot_be_written_push_no_others_out() {
    let directory = tempdir().unwrap();
    let log = Log::open(&directory).unwrap();
    for sequence in 1..=20 {
        log.append(Event { tenant: "t".repeat(256 << 10), ..Event::default() });
        append(&log, [sequence]);
    }
    let expected: Vec<_> = (1..=20).flat_map(|sequence| [-1, sequence]).collect();
    assert_eq!(read_through(&mut log.unforwarded(), 20).await, expected);
}

#[test]
fn another_format_is_refused_by_name() {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join(format!("{:020}.log", 0)), b"copevts\x02").unwrap();
    let error = Log::open(&directory).err().unwrap().to_string();
    assert!(error.contains("has format 2"), "{error}");
}
