//! For each thing that a list can ask for, the sandboxes that have it, in the order of their starts.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use coppice_proto::{
    internal::SandboxRecord,
    templates::name_and_tag,
    v1::{EndCause, Sandbox, SandboxState},
};
use coppice_records::Change;

use crate::{builds::is_hidden_tenant, routing::Found};

/// Those that begin with a tenant match only that tenant's sandboxes. All but `State` match only
/// running and paused ones.
#[derive(Clone, Copy, Hash)]
pub enum Term<'a> {
    Any,
    RunningOn(&'a str),
    OfBuilds,
    Tenant(&'a str),
    State(&'a str, SandboxState),
    Label(&'a str, &'a str, &'a str),
    Template(&'a str, &'a str),
    Lease(&'a str, &'a str),
    Node(&'a str, &'a str),
}

/// A start in nanoseconds, and an id.
type Position = (i128, Arc<str>);
/// A term's keyed hash, at a width that makes collisions negligible. Labels can be long.
type Fingerprint = [u64; 2];

#[derive(Default)]
pub struct Index {
    postings: HashMap<Fingerprint, BTreeMap<Position, Found>>,
    hashers: [RandomState; 2],
}

impl Index {
    pub fn apply(&mut self, change: Change<SandboxRecord>) {
        match change {
            Change::StartOver(all) => {
                self.postings.clear();
                all.iter().for_each(|found| self.add(found));
            }
            Change::Record { old, new, .. } => {
                old.iter().for_each(|found| self.remove(found));
                new.iter().for_each(|found| self.add(found));
            }
        }
    }

    /// The sandboxes that have the rarest of `terms`, beginning with those that started at `from`.
    pub fn walk(
        &self,
        terms: &[Term],
        oldest_first: bool,
        from: Option<i128>,
    ) -> Box<dyn Iterator<Item = &Found> + '_> {
        let postings = terms.iter().map(|term| self.postings.get(&self.fingerprint(term)));
        let Some(rarest) = postings.min_by_key(|it| it.map(BTreeMap::len)).flatten() else {
            return Box::new(std::iter::empty());
        };
        if oldest_first {
            let first = (from.unwrap_or(i128::MIN), Arc::default());
            Box::new(rarest.range(first..).map(|(_, found)| found))
        } else {
            let beyond = (from.unwrap_or(i128::MAX).saturating_add(1), Arc::default());
            Box::new(rarest.range(..beyond).rev().map(|(_, found)| found))
        }
    }

    fn add(&mut self, found: &Found) {
        let position = position(found);
        for term in terms(&found.value) {
            let postings = self.postings.entry(self.fingerprint(&term)).or_default();
            postings.insert(position.clone(), found.clone());
        }
    }

    fn remove(&mut self, found: &Found) {
        let position = position(found);
        for term in terms(&found.value) {
            let fingerprint = self.fingerprint(&term);
            let Some(postings) = self.postings.get_mut(&fingerprint) else { continue };
            postings.remove(&position);
            if postings.is_empty() {
                self.postings.remove(&fingerprint);
            }
        }
    }

    fn fingerprint(&self, term: &Term) -> Fingerprint {
        self.hashers.each_ref().map(|hasher| hasher.hash_one(term))
    }
}

fn terms(record: &SandboxRecord) -> Vec<Term<'_>> {
    let is_listed = |it: &&Sandbox| it.end_cause() != EndCause::Deleted;
    let Some(sandbox) = record.sandbox.as_ref().filter(is_listed) else { return Vec::new() };
    let (tenant, state) = (record.tenant.as_str(), sandbox.state());
    let mut terms = vec![Term::State(tenant, state)];
    if state == SandboxState::Ended {
        return terms;
    }
    terms.extend([
        Term::Any,
        Term::Tenant(tenant),
        Term::Template(tenant, name_and_tag(&sandbox.template).0),
        Term::Lease(tenant, &sandbox.lease_id),
        Term::Node(tenant, &record.node_id),
    ]);
    terms.extend(sandbox.labels.iter().map(|(key, value)| Term::Label(tenant, key, value)));
    terms.extend((state == SandboxState::Running).then_some(Term::RunningOn(&record.node_id)));
    terms.extend(is_hidden_tenant(tenant).then_some(Term::OfBuilds));
    terms
}

fn position(found: &Found) -> Position {
    (found.value.sandbox.as_ref().map_or(0, started), found.value.id().into())
}

/// In nanoseconds.
pub fn started(sandbox: &Sandbox) -> i128 {
    let time = sandbox.started_at.unwrap_or_default();
    i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos)
}
