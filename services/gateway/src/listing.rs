//! Sandboxes chosen by a filter. The work grows with how many have the filter's rarest part.

use std::collections::BTreeMap;

use coppice_proto::{
    Reason,
    internal::SandboxRecord,
    paging::Page,
    templates::name_and_tag,
    time,
    v1::{ListSandboxesRequest, ListSandboxesResponse, Sandbox, SandboxState},
};
use futures::{StreamExt, stream};
use tonic::Result;

use crate::{
    Caller, Gateway,
    directory::{Index, Term, started},
    limits,
    routing::{Found, with_owner},
};

const DELETED_AT_ONCE: usize = 32;
/// Nothing can index a signature, so this bounds what an unauthenticated request costs.
const MOST_TRIED: usize = 10_000;
const TRIED_AT_ONCE: usize = 256;

type Labels = BTreeMap<String, String>;

impl Gateway {
    pub(crate) async fn list_sandboxes(
        &self,
        tenant: &str,
        filter: &ListSandboxesRequest,
    ) -> Result<ListSandboxesResponse> {
        limits::labels(&filter.labels)?;
        limits::filters([&filter.template, &filter.lease_id, &filter.node_id])?;
        self.directory().catch_up().await?;
        self.directory().search(|index| page(index, tenant, filter))
    }

    /// Tries them all, also when one fails.
    pub(crate) async fn delete_labelled(&self, tenant: &str, labels: Labels) -> Result<u32> {
        if labels.is_empty() {
            return Err(Reason::InvalidArgument.error("give at least one label"));
        }
        limits::labels(&labels)?;
        let filter = ListSandboxesRequest { labels, ..ListSandboxesRequest::default() };
        self.directory().catch_up().await?;
        let doomed: Vec<_> = self
            .directory()
            .search(|index| matching(index, tenant, &filter, None).cloned().collect());
        let deletions = stream::iter(doomed)
            .map(|found| async move { self.discard(found.value.id(), &found.value.node_id).await });
        let deleted: Vec<_> = deletions.buffer_unordered(DELETED_AT_ONCE).collect().await;
        deleted.into_iter().map(|deleted| deleted.map(u32::from)).sum()
    }

    /// One that matches, among the 10,000 running or paused sandboxes that started last.
    pub async fn find(
        &self,
        matches: impl Fn(&Sandbox) -> bool + Send + Sync,
    ) -> Result<Option<(Caller, Sandbox)>> {
        let newest = |index: &Index| {
            index.walk(&[Term::Any], false, None).take(MOST_TRIED).cloned().collect()
        };
        let newest: Vec<Found> = self.directory().search(newest);
        for some in newest.chunks(TRIED_AT_ONCE) {
            if let Some(found) = some.iter().find(|it| it.value.sandbox.iter().any(&matches)) {
                return Ok(Some(with_owner(&found.value)));
            }
            tokio::task::yield_now().await;
        }
        Ok(None)
    }
}

fn page(
    index: &Index,
    tenant: &str,
    filter: &ListSandboxesRequest,
) -> Result<ListSandboxesResponse> {
    let page = Page {
        size: filter.page_size,
        token: &filter.page_token,
        oldest_first: filter.oldest_first,
    };
    let (from, most) = (page.resumes_at()?, page.most()?);
    // One more than a page, and whole groups of equal starts, which the page puts in order.
    let (mut candidates, mut beyond_token, mut last) = (Vec::new(), 0, None);
    for sandbox in matching(index, tenant, filter, from).filter_map(|it| it.value.sandbox.as_ref())
    {
        let start = Some(started(sandbox));
        if beyond_token > most && start != last {
            break;
        }
        (beyond_token, last) = (beyond_token + usize::from(start != from), start);
        candidates.push(sandbox.clone());
    }
    let (sandboxes, next_page_token) = page.of(candidates, |it| (it.started_at, &it.id))?;
    Ok(ListSandboxesResponse { sandboxes, next_page_token })
}

fn matching<'a>(
    index: &'a Index,
    tenant: &'a str,
    filter: &'a ListSandboxesRequest,
    from: Option<i128>,
) -> impl Iterator<Item = &'a Found> {
    let given = |text: &'a str| (!text.is_empty()).then_some(text);
    let mut terms = vec![match filter.state() {
        SandboxState::Unspecified => Term::Tenant(tenant),
        state => Term::State(tenant, state),
    }];
    if filter.state() != SandboxState::Ended {
        terms.extend(filter.labels.iter().map(|(key, value)| Term::Label(tenant, key, value)));
        terms.extend(given(&filter.template).map(|it| Term::Template(tenant, name_and_tag(it).0)));
        terms.extend(given(&filter.lease_id).map(|id| Term::Lease(tenant, id)));
        terms.extend(given(&filter.node_id).map(|id| Term::Node(tenant, id)));
    }
    let walk = index.walk(&terms, filter.oldest_first, from);
    walk.filter(move |found| found.value.tenant == tenant && passes(filter, &found.value))
}

fn passes(filter: &ListSandboxesRequest, record: &SandboxRecord) -> bool {
    let Some(sandbox) = &record.sandbox else { return false };
    let allows = |wanted: &str, actual: &str| wanted.is_empty() || wanted == actual;
    [SandboxState::Unspecified, sandbox.state()].contains(&filter.state())
        && (allows(&filter.template, &sandbox.template)
            || filter.template == name_and_tag(&sandbox.template).0)
        && allows(&filter.lease_id, &sandbox.lease_id)
        && allows(&filter.node_id, &record.node_id)
        && has_labels(&sandbox.labels, &filter.labels)
        && time::system(sandbox.started_at) >= time::system(filter.started_after)
}

pub fn has_labels(labels: &Labels, wanted: &Labels) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

#[cfg(test)]
mod tests {
    use std::{collections::HashMap, sync::Arc};

    use coppice_proto::time::Timestamp;
    use coppice_records::{Change, Stored};
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn labels(group: u8) -> Labels {
        (group > 0).then(|| ("group".into(), group.to_string())).into_iter().collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..<_>::default() })]

        #[test]
        fn pages_from_the_index_add_up_to_a_plain_search(
            writes in vec((0..20u8, 0..2u8, 0..4i32, 0..3u8, 0..4i64), 0..60),
            (state, group, page_size, oldest_first) in (0..4i32, 0..3u8, 1..4u32, any::<bool>()),
        ) {
            let (mut index, mut all) = (Index::default(), HashMap::<u8, Found>::new());
            for (id, tenant, state, group, seconds) in writes {
                let started_at = Some(Timestamp { seconds, nanos: 0 });
                let sandbox = Sandbox { id: id.to_string(), state, labels: labels(group), started_at, ..<_>::default() };
                let value = SandboxRecord { sandbox: Some(sandbox), tenant: tenant.to_string(), ..<_>::default() };
                let new = (state > 0).then(|| Arc::new(Stored { value, revision: 1 }));
                let old = all.remove(&id);
                all.extend(new.clone().map(|new| (id, new)));
                index.apply(Change::Record { key: String::new(), old, new });
            }
            let mut filter = ListSandboxesRequest { state, labels: labels(group), page_size, oldest_first, ..<_>::default() };
            let own = all.values().filter(|it| it.value.tenant == "0" && passes(&filter, &it.value));
            let mut expected: Vec<_> = own.filter_map(|it| it.value.sandbox.clone()).collect();
            expected.retain(|it| state > 0 || it.state() != SandboxState::Ended);
            expected.sort_by_key(|it| (if oldest_first { started(it) } else { -started(it) }, it.id.clone()));

            let mut listed = Vec::new();
            loop {
                let page = page(&index, "0", &filter).unwrap();
                listed.extend(page.sandboxes);
                filter.page_token = page.next_page_token;
                if filter.page_token.is_empty() {
                    break;
                }
            }
            prop_assert_eq!(listed, expected);
        }
    }
}
