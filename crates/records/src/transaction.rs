use prost::Message;

use crate::{Key, Revision, Stored};

/// What must be true of one key for a transaction to apply.
#[derive(Clone, Debug)]
pub struct Guard {
    pub(crate) key: String,
    expected: Expected,
}

#[derive(Clone, Copy, Debug)]
enum Expected {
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

#[derive(Default)]
#[must_use]
pub struct Transaction {
    pub(crate) guards: Vec<Guard>,
    /// `None` removes the key.
    pub(crate) writes: Vec<(String, Option<Vec<u8>>)>,
}

impl Transaction {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn when(mut self, guard: Guard) -> Self {
        self.guards.push(guard);
        self
    }

    pub fn put<T: Message>(mut self, key: &Key<T>, value: &T) -> Self {
        self.writes.push((key.as_str().into(), Some(value.encode_to_vec())));
        self
    }

    pub fn remove<T>(mut self, key: &Key<T>) -> Self {
        self.writes.push((key.as_str().into(), None));
        self
    }
}
