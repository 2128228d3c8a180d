//! Which of etcd's keys hold what. This is a stored format.

use coppice_records::{Revision, store::Entry};
use etcd_client::KeyValue;

pub const FORMAT_VERSION: &str = "1";

#[derive(Clone)]
pub struct Layout {
    root: String,
    records: String,
}

impl Layout {
    pub fn new(prefix: &str) -> Self {
        let root = format!("{}/", prefix.trim_end_matches('/'));
        Self { records: format!("{root}records/"), root }
    }

    pub fn format(&self) -> String {
        format!("{}format", self.root)
    }

    pub fn compaction(&self) -> String {
        format!("{}compaction", self.root)
    }

    pub fn receipt(&self, lease: i64, slot: usize) -> String {
        format!("{}receipts/{lease:x}/{slot}", self.root)
    }

    pub fn record(&self, key: &str) -> String {
        format!("{}{key}", self.records)
    }

    /// Comes after all records under `prefix`. A watch of them sees it, but no record can have it
    /// as its key, since it is not UTF-8.
    pub fn marker(&self, prefix: &str) -> Vec<u8> {
        [self.record(prefix).as_bytes(), &[0xff]].concat()
    }

    /// `None` for a marker.
    pub fn parse(&self, found: &KeyValue) -> Option<(String, Entry)> {
        let key = found.key_str().ok()?.strip_prefix(&self.records)?;
        let revision = found.mod_revision() as Revision;
        Some((key.into(), Entry { value: found.value().into(), revision }))
    }
}
