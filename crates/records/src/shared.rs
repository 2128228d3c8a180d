//! Reads that callers share, so that a thousand who ask the same at once cost about two reads.
//!
//! This is no cache. A caller gets only the answer of a read that began after its call, which has
//! therefore seen every commit that its own read would have.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::Result;

/// One question. Holds when it was last asked, and the answer.
pub(crate) struct SharedRead<T>(tokio::sync::Mutex<Option<(Instant, Result<T>)>>);

/// One question for each key. A key is kept only while somebody asks.
pub struct SharedReads<K, T>(Mutex<HashMap<K, Arc<SharedRead<T>>>>);

struct Asker<'a, K: Eq + Hash, T> {
    all: &'a SharedReads<K, T>,
    key: K,
    question: Option<Arc<SharedRead<T>>>,
}

impl<T: Clone> SharedRead<T> {
    /// If it is cancelled, the next in line reads.
    pub async fn get(&self, read: impl Future<Output = Result<T>>) -> Result<T> {
        let called = Instant::now();
        let mut last = self.0.lock().await;
        if let Some((_, answer)) = last.as_ref().filter(|(asked, _)| *asked > called) {
            return answer.clone();
        }
        let asked = Instant::now();
        last.insert((asked, read.await)).1.clone()
    }
}

impl<K: Clone + Eq + Hash, T: Clone> SharedReads<K, T> {
    /// `read` must do nothing until it is polled, and must depend on nothing but `key`.
    pub async fn get(&self, key: K, read: impl Future<Output = Result<T>>) -> Result<T> {
        let question = self.0.lock().entry(key.clone()).or_default().clone();
        let mut asker = Asker { all: self, key, question: None };
        asker.question.insert(question).get(read).await
    }
}

impl<K: Eq + Hash, T> Drop for Asker<'_, K, T> {
    fn drop(&mut self) {
        let mut all = self.all.0.lock();
        // Under the lock, so that of two who go together the second sees that it is the last.
        self.question = None;
        if all.get(&self.key).is_some_and(|question| Arc::strong_count(question) == 1) {
            all.remove(&self.key);
        }
    }
}

impl<T> Default for SharedRead<T> {
    fn default() -> Self {
        Self(<_>::default())
    }
}

impl<K, T> Default for SharedReads<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, time::Duration};

    use futures::{future::join_all, poll};
    use tokio::time::sleep;

    use super::*;

    /// Each read answers with its own number.
    async fn ask(reads: &SharedReads<u8, u32>, key: u8, count: &Cell<u32>) -> u32 {
        let read = async {
            let number = count.replace(count.get() + 1);
            sleep(Duration::from_millis(2)).await;
            Ok(number)
        };
        reads.get(key, read).await.unwrap()
    }

    #[tokio::test]
    async fn callers_share_the_next_read_of_their_key_and_never_one_under_way() {
        let (reads, count) = Default::default();
        let answers = join_all([1, 1, 2, 1, 1].map(|key| ask(&reads, key, &count))).await;
        assert_eq!(answers, [0, 2, 1, 2, 2]);
        assert!(reads.0.lock().is_empty());
    }

    #[tokio::test]
    async fn a_caller_that_hangs_up_strands_nobody_and_leaves_nothing() {
        let (reads, count) = Default::default();
        let [mut first, mut second] = [(); 2].map(|()| Box::pin(ask(&reads, 1, &count)));
        assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
        drop(first);
        assert_eq!(second.await, 1);
        assert!(reads.0.lock().is_empty());
    }
}
