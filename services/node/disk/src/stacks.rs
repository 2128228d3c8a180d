//! Merged indexes, built once for all the volumes that start from the same layers.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use coppice_layers::Stack;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::{blocking, cache::Cache};

const REMEMBERED: usize = 64;

/// The stacks that were asked for most recently, newest first.
#[derive(Default)]
pub struct SharedStacks(Mutex<VecDeque<Arc<Shared>>>);

struct Shared {
    ids: Vec<String>,
    stack: OnceCell<Arc<Stack>>,
}

impl SharedStacks {
    /// The caller has pinned the layers.
    pub async fn get(&self, ids: &[String], cache: &Arc<Cache>) -> tonic::Result<Arc<Stack>> {
        let build = || async {
            let (depth, base) = self.longest_prefix(ids);
            let layers = try_join_all(ids[depth..].iter().map(|id| cache.layer(id))).await?;
            Ok(blocking(move || Arc::new(base.with(&layers))).await)
        };
        self.touch(ids).stack.get_or_try_init(build).await.cloned()
    }

    pub fn insert(&self, ids: &[String], stack: Arc<Stack>) {
        let _ = self.touch(ids).stack.set(stack);
    }

    /// Drops the stacks that hold any of `layers`.
    pub fn forget(&self, layers: &HashSet<String>) {
        self.0.lock().retain(|shared| !shared.ids.iter().any(|id| layers.contains(id)));
    }

    fn touch(&self, ids: &[String]) -> Arc<Shared> {
        let mut recent = self.0.lock();
        let position = recent.iter().position(|shared| same(&shared.ids, ids));
        let shared = position.and_then(|position| recent.remove(position));
        let shared =
            shared.unwrap_or_else(|| Arc::new(Shared { ids: ids.into(), stack: OnceCell::new() }));
        recent.push_front(shared.clone());
        recent.truncate(REMEMBERED);
        shared
    }

    fn longest_prefix(&self, ids: &[String]) -> (usize, Arc<Stack>) {
        let recent = self.0.lock();
        let prefixes = recent.iter().filter_map(|shared| {
            let depth = shared.ids.len();
            same(&shared.ids, ids.get(..depth)?).then_some((depth, shared.stack.get()?.clone()))
        });
        prefixes.max_by_key(|(depth, _)| *depth).unwrap_or_default()
    }
}

/// Related stacks differ at the top, so look there first.
fn same(one: &[String], other: &[String]) -> bool {
    one.last() == other.last() && one == other
}
