//! Snapshots and their template names.

use coppice_proto::{
    Reason,
    internal::{
        ListCatalogRequest, NameRecord, PublishResponse, SnapshotQuery, SnapshotRecord,
        catalog_server::Catalog,
    },
    paging::Page,
    refusals::{snapshot_not_found, tag_not_found},
    templates::{DEFAULT_TAG, build_id_of, name_and_tag},
    v1::{DeleteResponse, ListSnapshotsResponse, Snapshot, Template},
};
use coppice_records::{Guard, Key, Records, Stored, Transaction, View, keys};
use tonic::{Request, Response, Result};

pub struct Snapshots {
    pub records: Records,
}

impl Snapshots {
    /// Plans a change on one view of the records, and again whenever another got in first.
    async fn change(&self, plan: impl Fn(&View) -> Result<Transaction>) -> Result<()> {
        loop {
            let transaction = plan(&self.records.view()?)?;
            if self.records.commit(transaction).await?.is_some() {
                return Ok(());
            }
        }
    }
}

#[tonic::async_trait]
impl Catalog for Snapshots {
    async fn publish(&self, call: Request<SnapshotRecord>) -> Result<Response<PublishResponse>> {
        self.change(|view| publication(view, call.get_ref())).await?;
        Ok(Response::new(PublishResponse {}))
    }

    async fn resolve(&self, call: Request<SnapshotQuery>) -> Result<Response<SnapshotRecord>> {
        Ok(Response::new(resolve(&self.records.view()?, call.get_ref())?.value))
    }

    async fn list(
        &self,
        call: Request<ListCatalogRequest>,
    ) -> Result<Response<ListSnapshotsResponse>> {
        let ListCatalogRequest { tenant, filter } = call.into_inner();
        let filter = filter.unwrap_or_default();
        let passes = |snapshot: &Snapshot| {
            (filter.sandbox_id.is_empty() || filter.sandbox_id == snapshot.sandbox_id)
                && (filter.name.is_empty() || filter.name == snapshot.name)
                && !(filter.captures_only && is_import(snapshot))
        };
        let records = self.records.list(&keys::snapshots())?.into_iter();
        let visible = records.filter(|stored| is_visible(&stored.value, &tenant));
        let found = visible.filter_map(|stored| stored.value.snapshot).filter(passes).collect();
        let page = Page { size: filter.page_size, token: &filter.page_token, oldest_first: false };
        let (snapshots, next_page_token) = page.of(found, |it| (it.created_at, &it.id))?;
        Ok(Response::new(ListSnapshotsResponse { snapshots, next_page_token }))
    }

    async fn delete(&self, call: Request<SnapshotQuery>) -> Result<Response<DeleteResponse>> {
        self.change(|view| deletion(view, call.get_ref())).await?;
        Ok(Response::new(DeleteResponse {}))
    }
}

fn publication(view: &View, record: &SnapshotRecord) -> Result<Transaction> {
    let snapshot = record.snapshot.clone().unwrap_or_default();
    let transaction = Transaction::new().put(&keys::snapshot(&snapshot.id), record);
    let Some(name) = name_key(record).filter(|_| !record.pending) else { return Ok(transaction) };

    let holder = view.get(&name)?;
    let transaction = transaction
        .when(Guard::unchanged(&name, holder.as_ref()))
        .put(&name, &NameRecord { snapshot_id: snapshot.id.clone() });
    let Some(holder) = holder.filter(|it| it.value.snapshot_id != snapshot.id) else {
        return Ok(transaction);
    };
    let key = keys::snapshot(&holder.value.snapshot_id);
    let Some(Stored { value: mut earlier, .. }) = view.get(&key)? else { return Ok(transaction) };
    let builds = template(view, &earlier.tenant, &snapshot.name)?.builds;
    let is_a_build = builds.iter().any(|build| build.snapshot_id == earlier.id());
    let unnamed = earlier.snapshot.get_or_insert_default();
    unnamed.name.clear();
    if is_import(unnamed) && is_import(&snapshot) && !is_a_build {
        Ok(transaction.remove(&key))
    } else {
        Ok(transaction.put(&key, &earlier))
    }
}

fn deletion(view: &View, query: &SnapshotQuery) -> Result<Transaction> {
    let stored = resolve(view, query)?;
    let snapshot = stored.value.snapshot.clone().unwrap_or_default();
    if snapshot.shared && !query.admin {
        return Err(
            Reason::Forbidden.error("only an administrator's key can delete a shared template")
        );
    }
    let key = keys::snapshot(&snapshot.id);
    let transaction = Transaction::new().when(Guard::unchanged(&key, Some(&stored))).remove(&key);
    Ok(name_key(&stored.value).iter().fold(transaction, Transaction::remove))
}

fn resolve(view: &View, query: &SnapshotQuery) -> Result<Stored<SnapshotRecord>> {
    let (tenant, (name, tag)) = (&query.tenant, name_and_tag(&query.snapshot));
    let visible = |id: &str| {
        Result::<_>::Ok(view.get(&keys::snapshot(id))?.filter(|it| is_visible(&it.value, tenant)))
    };
    let named = match view.get(&keys::name(Some(tenant), name))? {
        None => view.get(&keys::name(None, name))?,
        own => own,
    };
    let default = visible(named.as_ref().map_or(name, |it| &it.value.snapshot_id))?;
    if tag == DEFAULT_TAG || default.as_ref().is_some_and(|it| tag == build_id_of(it.value.id())) {
        return default.ok_or_else(|| snapshot_not_found(name));
    }
    // The tenant's own template comes before a shared one of the same name.
    for owner in [tenant].into_iter().chain(default.as_ref().map(|it| &it.value.tenant)) {
        if let Some(build) = template(view, owner, name)?.build(tag) {
            return visible(&build.snapshot_id)?.ok_or_else(|| tag_not_found(name, tag));
        }
    }
    Err(tag_not_found(name, tag))
}

fn template(view: &View, tenant: &str, name: &str) -> Result<Template> {
    Ok(view
        .get(&keys::template(tenant, name))?
        .and_then(|it| it.value.template)
        .unwrap_or_default())
}

fn name_key(record: &SnapshotRecord) -> Option<Key<NameRecord>> {
    let snapshot = record.snapshot.as_ref().filter(|it| !it.name.is_empty())?;
    Some(keys::name((!snapshot.shared).then_some(&record.tenant), &snapshot.name))
}

fn is_visible(record: &SnapshotRecord, tenant: &str) -> bool {
    let shared = record.snapshot.as_ref().is_some_and(|it| it.shared);
    !record.pending && record.booted_from.is_empty() && (shared || record.tenant == tenant)
}

fn is_import(snapshot: &Snapshot) -> bool {
    snapshot.sandbox_id.is_empty()
}
