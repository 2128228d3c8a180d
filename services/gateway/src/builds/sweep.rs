//! Keeps the build cache within its bounds, and clears up after builds that were cut off.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    time::Duration,
};

use coppice_proto::{
    OrInternal,
    internal::{CacheRecord, SnapshotRecord},
    time,
    v1::{SandboxRef, SandboxState, sandboxes_client::SandboxesClient},
};
use coppice_records::{Guard, Stored, Transaction, View, keys};
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tonic::Result;

use super::{
    HIDDEN_SUFFIX, cache,
    finish::mark_failed,
    job::{RESTART, stopped},
    uploads::ARRIVING,
};
use crate::{Caller, Gateway, templates::Draft};

/// Each bound is for one tenant.
pub const UPLOAD_BUDGET: u64 = 16 << 30;
const STEP_BUDGET: u64 = 64 << 30;
const MAX_ENTRIES: usize = 10_000;
const UNUSED_FOR: Duration = Duration::from_secs(14 * 86_400);

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

impl Gateway {
    /// Call it once, before serving. Builds do not outlive the process that runs them.
    pub async fn tend_builds(&self) -> Result<()> {
        self.sweep_templates().await?;
        for record in self.records().list(&keys::sandboxes())?.into_iter().map(|it| it.value) {
            let sandbox = record.sandbox.unwrap_or_default();
            if record.tenant.ends_with(HIDDEN_SUFFIX) && sandbox.state() != SandboxState::Ended {
                let api = self.api(Caller { tenant: record.tenant, admin: false });
                SandboxesClient::new(api).delete(SandboxRef { sandbox_id: sandbox.id }).await?;
            }
        }
        tokio::spawn(self.clone().keep_sweeping());
        Ok(())
    }

    async fn keep_sweeping(self) {
        loop {
            if let Err(error) = self.sweep_cache(None).await.and(self.sweep_templates().await) {
                tracing::warn!("sweeping builds: {}", error.message());
            }
            sleep(SHORTEST_PAUSE).await;
            let _ = timeout(LONGEST_PAUSE, self.builds.cache_grew.notified()).await;
        }
    }

    /// Fails the unfinished builds that have no job, and forgets those that no longer count.
    async fn sweep_templates(&self) -> Result<()> {
        let view = self.records().view()?;
        let due = spawn_blocking(move || {
            let mut due = Vec::new();
            for record in view.list(&keys::templates())?.into_iter().map(|it| it.value) {
                let draft =
                    Draft::read(&view, &record.tenant, &record.template.unwrap_or_default().name)?;
                let unfinished = draft.template.builds.iter().filter(|it| !it.is_finished());
                let unfinished: Vec<_> = unfinished.map(|it| it.id.clone()).collect();
                due.push((draft.is_stale(), unfinished, record.tenant, draft.template.name));
            }
            Result::<_>::Ok(due)
        });
        for (stale, mut orphans, tenant, name) in due.await.or_internal("sweeping templates")?? {
            orphans.retain(|id| self.builds.job(id).is_none());
            if stale || !orphans.is_empty() {
                let swept = self.edit_template(&tenant, &name, |draft| {
                    let builds = draft.template.builds.iter_mut();
                    for build in builds.filter(|it| !it.is_finished() && orphans.contains(&it.id)) {
                        mark_failed(build, stopped(RESTART), "");
                    }
                    Ok(())
                });
                swept.await?;
            }
        }
        Ok(())
    }

    /// With a tenant, nothing of that tenant's is within bounds.
    pub(crate) async fn sweep_cache(&self, cleared: Option<String>) -> Result<()> {
        loop {
            // In this order: whatever the view shows unnamed was held before it was written.
            let (view, held) = (self.records().view()?, self.builds.holds.ids());
            let cleared = cleared.clone();
            let plan = spawn_blocking(move || plan(&view, &held, cleared.as_deref()));
            let Some(change) = plan.await.or_internal("sweeping the build cache")?? else {
                return Ok(());
            };
            self.records().commit(change).await?;
        }
    }
}

fn plan(view: &View, held: &HashSet<String>, cleared: Option<&str>) -> Result<Option<Transaction>> {
    let snapshots = view.list(&keys::snapshots())?;
    let existing: HashSet<&str> = snapshots.iter().map(|it| it.value.id()).collect();
    let entries = view.list(&keys::build_caches())?;
    let doomed = doomed(&entries, |entry| {
        let lost = |id: &String| !id.is_empty() && !existing.contains(id.as_str());
        let useless = lost(&entry.parent_id) || lost(&entry.snapshot_id);
        useless || entry.key.starts_with(ARRIVING) || cleared == Some(&entry.tenant)
    });
    let doomed: Vec<_> = doomed.filter(|it| !held.contains(cache::content(&it.value))).collect();

    let named: HashSet<&str> = entries.iter().map(|it| it.value.snapshot_id.as_str()).collect();
    let is_orphan = |record: &SnapshotRecord| {
        record.tenant.ends_with(HIDDEN_SUFFIX)
            && !record.pending
            && record.booted_from.is_empty()
            && !named.contains(record.id())
            && !held.contains(record.id())
            && !record.snapshot.as_ref().is_some_and(|it| held.contains(&it.sandbox_id))
    };
    let orphans: Vec<_> = snapshots.iter().filter(|it| is_orphan(&it.value)).collect();

    let mut change = Transaction::new();
    for entry in &doomed {
        let key = keys::build_cache(&entry.value.tenant, &entry.value.key);
        change = change.when(Guard::unchanged(&key, Some(entry))).remove(&key);
    }
    for orphan in &orphans {
        let key = keys::snapshot(orphan.value.id());
        change = change.when(Guard::unchanged(&key, Some(orphan))).remove(&key);
    }
    Ok((doomed.len() + orphans.len() > 0).then_some(change))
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
