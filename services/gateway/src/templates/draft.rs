//! One template with its name and its snapshots, read together and written back together.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use coppice_proto::{
    Reason,
    internal::{BuildRunner, NameRecord, SnapshotRecord, TemplateRecord},
    templates::{DEFAULT_TAG, build_id_of},
    time,
    v1::{Build, BuildState, Snapshot, Tag, Template},
};
use coppice_records::{Guard, Key, MAX_OPERATIONS, Stored, Transaction, View, keys};
use futures::future::try_join_all;
use tonic::Result;

use crate::{
    Gateway,
    limits::{self, MAX_TAGS},
};

const KEPT_UNTAGGED_BUILDS: usize = 20;
const FAILURES_KEPT_FOR: Duration = Duration::from_secs(7 * 86_400);

/// A template that does not exist is one without builds.
pub struct Draft {
    pub template: Template,
    /// Of the unfinished builds, by id.
    pub runners: BTreeMap<String, BuildRunner>,
    tenant: String,
    stored: Option<Stored<TemplateRecord>>,
    /// The name in the tenant's own namespace, and in the shared one.
    names: [Option<Stored<NameRecord>>; 2],
    snapshots: BTreeMap<String, Stored<SnapshotRecord>>,
    /// The snapshots that go when their builds do.
    disposable: BTreeSet<String>,
}

impl Gateway {
    pub(crate) async fn draft(&self, tenant: &str, name: &str) -> Result<Draft> {
        Draft::read(&self.records().view(), tenant, name).await
    }

    /// Applies `change` in one transaction, and again whenever another got in first.
    pub(crate) async fn edit_template<T>(
        &self,
        tenant: &str,
        name: &str,
        change: impl Fn(&mut Draft) -> Result<T>,
    ) -> Result<T> {
        let change = &change;
        let plan = |view| async move {
            let mut draft = Draft::read(&view, tenant, name).await?;
            let answer = change(&mut draft)?;
            let (transaction, rest) = draft.into_transactions()?;
            Ok((transaction, (answer, rest)))
        };
        let (answer, rest) = self.records().change(plan).await?;
        for removals in rest {
            self.records().commit(removals).await?;
        }
        Ok(answer)
    }
}

impl Draft {
    pub async fn read(view: &View, tenant: &str, name: &str) -> Result<Self> {
        limits::length("template name", name, limits::MAX_NAME_BYTES)?;
        let stored = view.get(&keys::template(tenant, name)).await?;
        let mut draft = Self {
            template: stored.as_ref().and_then(|it| it.value.template.clone()).unwrap_or_default(),
            runners: stored.as_ref().map(|it| it.value.runners.clone()).unwrap_or_default(),
            tenant: tenant.into(),
            stored,
            names: [
                view.get(&keys::name(Some(tenant), name)).await?,
                view.get(&keys::name(None, name)).await?,
            ],
            snapshots: BTreeMap::new(),
            disposable: BTreeSet::new(),
        };
        let built = draft.template.builds.iter().map(|build| &build.snapshot_id);
        let named = draft.names.iter().flatten().map(|name| &name.value.snapshot_id);
        let places: Vec<_> =
            built.chain(named).filter(|id| !id.is_empty()).map(|id| keys::snapshot(id)).collect();
        let found = try_join_all(places.iter().map(|key| view.get(key))).await?;
        found
            .into_iter()
            .flatten()
            .filter(|it| it.value.tenant == tenant)
            .for_each(|it| draft.claim(it));
        draft.catch_up(name);
        Ok(draft)
    }

    /// Snapshots are named and deleted without the template's record knowing.
    fn catch_up(&mut self, name: &str) {
        let Self { template, snapshots, names, .. } = self;
        template.builds.retain(|build| match build.state() {
            BuildState::Ready => snapshots.contains_key(&build.snapshot_id),
            BuildState::Failed => {
                time::system(build.finished_at).elapsed().unwrap_or_default() < FAILURES_KEPT_FOR
            }
            _ => true,
        });
        let holders = names.each_ref().map(|it| snapshots.get(&it.as_ref()?.value.snapshot_id));
        if template.builds.is_empty() {
            let shared = holders[0].is_none() && holders[1].is_some();
            *template = Template { name: name.into(), shared, ..Template::default() };
        }
        let holder = holders[usize::from(template.shared)].and_then(|it| it.value.snapshot.clone());
        let default = template.build(DEFAULT_TAG).map(|build| &build.snapshot_id);
        if default != holder.as_ref().map(|it| &it.id) {
            template.tags.remove(DEFAULT_TAG);
            if let Some(holder) = holder {
                adopt(template, holder);
            }
        }
        let Template { tags, builds, .. } = template;
        tags.retain(|_, tag| builds.iter().any(|build| build.id == tag.build_id));
        snapshots.retain(|id, _| builds.iter().any(|build| build.snapshot_id == *id));
        let built = builds.iter().filter(|build| !build.digest.is_empty());
        self.disposable = built.map(|build| build.snapshot_id.clone()).collect();
    }

    pub fn exists(&self) -> bool {
        !self.template.builds.is_empty()
    }

    /// Whether the record still lists old failures, or builds whose snapshots are gone.
    pub fn is_stale(&self) -> bool {
        self.stored_builds().any(|build| self.template.build(&build.id).is_none())
    }

    pub fn build_mut(&mut self, id: &str) -> Option<&mut Build> {
        self.template.builds.iter_mut().find(|build| build.id == id)
    }

    pub fn tag(&mut self, tags: &[String], build_id: &str) {
        let tag = Tag { build_id: build_id.into(), assigned_at: Some(time::now()) };
        self.template.tags.extend(tags.iter().map(|name| (name.clone(), tag.clone())));
    }

    /// Takes a snapshot over from whoever has it now.
    pub fn claim(&mut self, snapshot: Stored<SnapshotRecord>) {
        self.snapshots.insert(snapshot.value.id().into(), snapshot);
    }

    pub fn delete(&mut self) {
        self.template.builds.clear();
        self.template.tags.clear();
        self.disposable = self.snapshots.keys().cloned().collect();
    }

    fn stored_builds(&self) -> impl Iterator<Item = &Build> {
        self.stored.iter().flat_map(|it| &it.value.template).flat_map(|it| &it.builds)
    }

    /// The change, and the removals of what it lets go of that do not fit in with it.
    fn into_transactions(mut self) -> Result<(Transaction, Vec<Transaction>)> {
        if self.template.tags.len() > MAX_TAGS {
            return Err(
                Reason::InvalidArgument.error(format!("a template has at most {MAX_TAGS} tags"))
            );
        }
        drop_old_builds(&mut self.template);
        let default = self.template.build(DEFAULT_TAG).map(|build| build.snapshot_id.as_str());
        let change = self.write_names(Transaction::new(), default)?;
        let change = self.write_snapshots(change, default);
        let key = keys::template(&self.tenant, &self.template.name);
        let mut change = change.when(Guard::unchanged(&key, self.stored.as_ref())).remove(&key);
        if self.exists() {
            let Self { template, runners, tenant, .. } = &mut self;
            template.created_at.get_or_insert_with(time::now);
            runners.retain(|id, _| template.build(id).is_some_and(|it| !it.is_finished()));
            let (tenant, template) = (tenant.clone(), Some(template.clone()));
            change =
                change.put(&key, &TemplateRecord { tenant, template, runners: runners.clone() });
        }

        let mut all = vec![change];
        for id in self.disposable.iter().filter(|id| self.is_disposed_of(id)) {
            add_removal(&mut all, &keys::snapshot(id));
        }
        for gone in self.stored_builds().filter(|it| self.template.build(&it.id).is_none()) {
            add_removal(&mut all, &keys::build_log(&gone.id));
        }
        Ok((all.remove(0), all))
    }

    fn is_disposed_of(&self, snapshot_id: &str) -> bool {
        self.disposable.contains(snapshot_id)
            && !self.template.builds.iter().any(|build| build.snapshot_id == snapshot_id)
    }

    fn write_names(&self, mut change: Transaction, default: Option<&str>) -> Result<Transaction> {
        for (shared, read) in [false, true].into_iter().zip(&self.names) {
            let key = self.name_key(shared);
            let foreign =
                read.as_ref().is_some_and(|it| !self.snapshots.contains_key(&it.value.snapshot_id));
            change = change.when(Guard::unchanged(&key, read.as_ref()));
            change = match default.filter(|_| shared == self.template.shared) {
                Some(_) if foreign => {
                    let message = format!("another template is called {}", self.template.name);
                    return Err(Reason::InvalidArgument.error(message));
                }
                Some(id) => change.put(&key, &NameRecord { snapshot_id: id.into() }),
                None if foreign => change,
                None => change.remove(&key),
            };
        }
        Ok(change)
    }

    fn write_snapshots(&self, mut change: Transaction, default: Option<&str>) -> Transaction {
        for (id, read) in self.snapshots.iter().filter(|(id, _)| !self.is_disposed_of(id)) {
            let key = keys::snapshot(id);
            let mut record = SnapshotRecord { tenant: self.tenant.clone(), ..read.value.clone() };
            let snapshot = record.snapshot.get_or_insert_default();
            // An old build may hold what its owner never meant to share.
            let mut tagged = self.template.tags.keys().filter_map(|tag| self.template.build(tag));
            snapshot.shared = self.template.shared && tagged.any(|build| build.snapshot_id == *id);
            snapshot.name =
                if default == Some(id) { self.template.name.clone() } else { String::new() };
            if record != read.value || default == Some(id) {
                change = change.when(Guard::unchanged(&key, Some(read)));
            }
            if record != read.value {
                change = change.put(&key, &record);
            }
        }
        change
    }

    fn name_key(&self, shared: bool) -> Key<NameRecord> {
        keys::name((!shared).then_some(&self.tenant), &self.template.name)
    }
}

fn add_removal<T>(changes: &mut Vec<Transaction>, key: &Key<T>) {
    let last = changes.pop_if(|last| last.writes().len() < MAX_OPERATIONS);
    changes.push(last.unwrap_or_default().remove(key));
}

/// Lists the snapshot that has the template's name as its default build.
fn adopt(template: &mut Template, snapshot: Snapshot) {
    let build = Build {
        id: build_id_of(&snapshot.id),
        state: BuildState::Ready.into(),
        resources: snapshot.resources,
        snapshot_id: snapshot.id,
        created_at: snapshot.created_at,
        finished_at: snapshot.created_at,
        ..Build::default()
    };
    let tag = Tag { build_id: build.id.clone(), assigned_at: build.created_at };
    template.tags.insert(DEFAULT_TAG.into(), tag);
    template.created_at = template.created_at.or(build.created_at);
    template.builds.insert(0, build);
}

fn drop_old_builds(template: &mut Template) {
    let mut untagged = 0;
    let Template { tags, builds, .. } = template;
    builds.retain(|build| {
        if !build.is_finished() || tags.values().any(|tag| tag.build_id == build.id) {
            return true;
        }
        let adopted = build.state() == BuildState::Ready && build.digest.is_empty();
        untagged += usize::from(!adopted);
        !adopted && untagged <= KEPT_UNTAGGED_BUILDS
    });
}
