use std::collections::BTreeMap;

use coppice_proto::Reason;
use prost::Message;

use crate::{Key, Revision, Session, Stored, store::SessionId};

/// The most guards, and the most writes, in one transaction. etcd allows 128 of each.
pub const MAX_OPERATIONS: usize = 120;
/// The most bytes of keys and values in one transaction. etcd allows 1.5 MiB in all.
pub const MAX_BYTES: usize = 1400 << 10;

/// What must be true of one key for a transaction to apply.
#[derive(Clone, Debug)]
pub struct Guard {
    pub key: String,
    pub expected: Expected,
}

#[derive(Clone, Copy, Debug)]
pub enum Expected {
    Present,
    /// `None`: absent.
    Exactly(Option<Revision>),
}

impl Guard {
    pub fn present<T>(key: &Key<T>) -> Self {
        Self { key: key.as_str().into(), expected: Expected::Present }
    }

    /// The key was last written at `revision`, or is absent if that is `None`.
    pub fn at<T>(key: &Key<T>, revision: Option<Revision>) -> Self {
        Self { key: key.as_str().into(), expected: Expected::Exactly(revision) }
    }

    pub fn unchanged<T>(key: &Key<T>, read: Option<&Stored<T>>) -> Self {
        Self::at(key, read.map(|stored| stored.revision))
    }

    pub(crate) fn holds(&self, found: Option<Revision>) -> bool {
        match self.expected {
            Expected::Present => found.is_some(),
            Expected::Exactly(revision) => found == revision,
        }
    }
}

#[derive(Clone)]
pub enum Write {
    Put(Vec<u8>, Option<SessionId>),
    Remove,
}

/// Of several writes to one key, the last counts.
#[derive(Clone, Default)]
#[must_use]
pub struct Transaction {
    guards: Vec<Guard>,
    writes: BTreeMap<String, Write>,
}

impl Transaction {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn when(mut self, guard: Guard) -> Self {
        self.guards.push(guard);
        self
    }

    pub fn put<T: Message>(self, key: &Key<T>, value: &T) -> Self {
        self.write(key.as_str(), Write::Put(value.encode_to_vec(), None))
    }

    /// The key goes when the session ends, unless it is written again first.
    pub fn put_for<T: Message>(self, session: &Session, key: &Key<T>, value: &T) -> Self {
        self.write(key.as_str(), Write::Put(value.encode_to_vec(), Some(session.id())))
    }

    pub fn remove<T>(self, key: &Key<T>) -> Self {
        self.write(key.as_str(), Write::Remove)
    }

    pub fn is_empty(&self) -> bool {
        self.guards.is_empty() && self.writes.is_empty()
    }

    pub fn guards(&self) -> &[Guard] {
        &self.guards
    }

    pub fn writes(&self) -> &BTreeMap<String, Write> {
        &self.writes
    }

    /// Beneath the types of keys, as a store sees it.
    pub fn write(mut self, key: &str, write: Write) -> Self {
        self.writes.insert(key.into(), write);
        self
    }

    /// Both stores keep to etcd's limits, so that what works on one machine works in a cluster.
    pub(crate) fn check_size(&self) -> tonic::Result<()> {
        let operations = self.guards.len().max(self.writes.len());
        if operations > MAX_OPERATIONS {
            return Err(Reason::Internal.error(format!(
                "one transaction covers at most {MAX_OPERATIONS} records, not {operations}"
            )));
        }
        let written = self.writes.iter().map(|(key, write)| match write {
            Write::Put(value, _) => key.len() + value.len(),
            Write::Remove => key.len(),
        });
        let bytes: usize = written.chain(self.guards.iter().map(|guard| guard.key.len())).sum();
        if bytes > MAX_BYTES {
            return Err(Reason::InvalidArgument
                .error(format!("one change records at most {MAX_BYTES} bytes, not {bytes}")));
        }
        Ok(())
    }
}
