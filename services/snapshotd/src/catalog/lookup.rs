//! From an id, a name or a tag to a snapshot that the caller may see.

use coppice_proto::{
    internal::{SnapshotQuery, SnapshotRecord},
    refusals::{snapshot_not_found, tag_not_found},
    templates::{DEFAULT_TAG, build_id_of, name_and_tag},
    v1::Snapshot,
};
use coppice_records::{Stored, View, keys};
use tonic::Result;

pub async fn resolve(view: &View, query: &SnapshotQuery) -> Result<Stored<SnapshotRecord>> {
    let (tenant, (name, tag)) = (&query.tenant, name_and_tag(&query.snapshot));
    let named = match view.get(&keys::name(Some(tenant), name)).await? {
        None => view.get(&keys::name(None, name)).await?,
        own => own,
    };
    let id = named.as_ref().map_or(name, |it| &it.value.snapshot_id);
    let default = visible(view, id, tenant).await?;
    if tag == DEFAULT_TAG || default.as_ref().is_some_and(|it| tag == build_id_of(it.value.id())) {
        return default.ok_or_else(|| snapshot_not_found(name));
    }
    // The tenant's own template comes before a shared one of the same name.
    let sharer = default.map(|it| it.value.tenant);
    for owner in [tenant].into_iter().chain(&sharer) {
        let template = view.get(&keys::template(owner, name)).await?;
        if let Some(build) =
            template.and_then(|it| it.value.template).unwrap_or_default().build(tag)
        {
            let built = visible(view, &build.snapshot_id, tenant).await?;
            return built.ok_or_else(|| tag_not_found(name, tag));
        }
    }
    Err(tag_not_found(name, tag))
}

async fn visible(view: &View, id: &str, tenant: &str) -> Result<Option<Stored<SnapshotRecord>>> {
    Ok(view.get(&keys::snapshot(id)).await?.filter(|it| is_visible(&it.value, tenant)))
}

pub fn is_visible(record: &SnapshotRecord, tenant: &str) -> bool {
    let shared = record.snapshot.as_ref().is_some_and(|it| it.shared);
    let internal = record.pending || !record.booted_from.is_empty() || record.fork_point.is_some();
    !internal && (shared || record.tenant == tenant)
}

pub fn is_import(snapshot: &Snapshot) -> bool {
    snapshot.sandbox_id.is_empty()
}
