//! Keeps the build cache within its bounds.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    time::Duration,
};

use coppice_proto::{
    internal::{CacheRecord, SnapshotRecord},
    time,
};
use coppice_records::{Guard, Key, MAX_OPERATIONS, Stored, Transaction, keys};
use tonic::Result;

use super::{cache, is_hidden_tenant, uploads::ARRIVING};
use crate::Gateway;

/// Each bound is for one tenant.
pub const UPLOAD_BUDGET: u64 = 16 << 30;
const STEP_BUDGET: u64 = 64 << 30;
const MAX_ENTRIES: usize = 10_000;
const UNUSED_FOR: Duration = Duration::from_secs(14 * 86_400);

impl Gateway {
    /// With a tenant, nothing of that tenant's is within bounds.
    pub(crate) async fn sweep_cache(&self, cleared: Option<String>) -> Result<()> {
        while self.trim(cleared.as_ref()).await? {}
        Ok(())
    }

    /// Whether there was anything to remove. Each removal can make more useless.
    async fn trim(&self, cleared: Option<&String>) -> Result<bool> {
        // In this order: a snapshot is held before it is written, and named before it is let go.
        let view = self.records().view();
        let entries = view.list(&keys::build_caches()).await?;
        let snapshots = view.list(&keys::snapshots()).await?;
        let held = self.all_holds().await?;
        let later = self.records().list(&keys::build_caches()).await?;

        let existing: HashSet<&str> = snapshots.iter().map(|it| it.value.id()).collect();
        let doomed = doomed(&entries, |entry| {
            let lost = |id: &String| !id.is_empty() && !existing.contains(id.as_str());
            let useless = lost(&entry.parent_id) || lost(&entry.snapshot_id);
            useless || entry.key.starts_with(ARRIVING) || cleared == Some(&entry.tenant)
        });
        let doomed: Vec<_> =
            doomed.filter(|it| !held.contains(cache::content(&it.value))).collect();

        let named: HashSet<&str> = later.iter().map(|it| it.value.snapshot_id.as_str()).collect();
        let is_orphan = |record: &SnapshotRecord| {
            is_hidden_tenant(&record.tenant)
                && !record.pending
                && record.booted_from.is_empty()
                && !named.contains(record.id())
                && !held.contains(record.id())
                && !record.snapshot.as_ref().is_some_and(|it| held.contains(&it.sandbox_id))
        };
        let orphans: Vec<_> = snapshots.iter().filter(|it| is_orphan(&it.value)).collect();

        self.remove_unchanged(&doomed, |it| keys::build_cache(&it.tenant, &it.key)).await?;
        self.remove_unchanged(&orphans, |it| keys::snapshot(it.id())).await?;
        Ok(doomed.len() + orphans.len() > 0)
    }

    async fn remove_unchanged<T>(&self, all: &[&Stored<T>], key: fn(&T) -> Key<T>) -> Result<()> {
        for some in all.chunks(MAX_OPERATIONS) {
            let change = some.iter().fold(Transaction::new(), |change, stored| {
                let key = key(&stored.value);
                change.when(Guard::unchanged(&key, Some(stored))).remove(&key)
            });
            self.records().commit(change).await?;
        }
        Ok(())
    }
}

/// The useless entries, and the least recently used ones beyond their tenant's bounds.
fn doomed(
    entries: &[Stored<CacheRecord>],
    is_useless: impl Fn(&CacheRecord) -> bool,
) -> impl Iterator<Item = &Stored<CacheRecord>> {
    let mut newest_first: Vec<_> = entries.iter().collect();
    newest_first.sort_by_key(|it| Reverse(time::system(it.value.used_at)));
    let mut totals = HashMap::<_, (usize, u64)>::new();
    newest_first.into_iter().filter(move |Stored { value: entry, .. }| {
        if is_useless(entry) {
            return true;
        }
        let is_upload = !entry.layer_id.is_empty();
        let (count, bytes) = totals.entry((&entry.tenant, is_upload)).or_default();
        (*count, *bytes) = (*count + 1, *bytes + entry.bytes);
        let age = time::system(entry.used_at).elapsed().unwrap_or_default();
        let budget = if is_upload { UPLOAD_BUDGET } else { STEP_BUDGET };
        *count > MAX_ENTRIES || *bytes > budget || age > UNUSED_FOR
    })
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn each_tenant_loses_its_oldest_steps_and_uploads_apart() {
        let entry = |(key, tenant, layer, gib, days): (&str, &str, &str, u64, u64)| {
            let used_at = Some((SystemTime::now() - Duration::from_secs(days * 86_400)).into());
            let (key, tenant, layer_id) = (key.into(), tenant.into(), layer.into());
            let value =
                CacheRecord { key, tenant, layer_id, bytes: gib << 30, used_at, ..<_>::default() };
            Stored { value, revision: 1 }
        };
        let entries = [
            ("over", "a", "", 40, 2),
            ("new", "a", "", 40, 1),
            ("upload", "a", "layer", 16, 3),
            ("other", "b", "", 40, 4),
            ("unused", "b", "", 0, 15),
        ];
        let entries = entries.map(entry);
        let keys: Vec<_> = doomed(&entries, |_| false).map(|it| &it.value.key).collect();
        assert_eq!(keys, ["over", "unused"]);
    }
}
