//! Plans of changes to the catalogue. Each guards every record that it writes or relies on.

use std::collections::HashSet;

use coppice_proto::{
    Reason,
    internal::{Manifest, NameRecord, SnapshotQuery, SnapshotRecord},
    refusals::lease_not_found,
    v1::Snapshot,
};
use coppice_records::{Guard, Key, Stored, Transaction, View, keys};
use tonic::Result;

use super::lookup::{is_import, resolve};

/// Completes a record that its node has written. That record must still name the layers: otherwise
/// they may have been collected, and a deleted snapshot would return.
pub async fn publish(view: View, record: &SnapshotRecord) -> Result<(Transaction, ())> {
    if record.pending {
        return Err(Reason::InvalidArgument.error("a pending snapshot cannot be published"));
    }
    let (id, key) = (record.id(), keys::snapshot(record.id()));
    let Some(Stored { value: found, revision }) = view.get(&key).await? else {
        let _ = under_lease(&view, Transaction::new(), record).await?;
        let message = format!("snapshot {id} was deleted while it was being stored");
        return Err(Reason::SnapshotNotFound.error(message));
    };
    if layers(&found) != layers(record) {
        return Err(Reason::Unavailable.error(format!("another call has made snapshot {id}")));
    }
    if !found.pending {
        return Ok((Transaction::new(), ()));
    }
    let plan = Transaction::new().when(Guard::at(&key, Some(revision)));
    let plan = under_lease(&view, plan.put(&key, record), record).await?;
    Ok((take_name(&view, plan, record).await?, ()))
}

pub async fn keep(
    view: View,
    query: &SnapshotQuery,
    name: &str,
) -> Result<(Transaction, Snapshot)> {
    let (mut plan, mut record) = changeable(&view, query, "change").await?;
    if record.is_node_local() {
        return Err(Reason::InvalidArgument.error("the snapshot is not in layer storage yet"));
    }
    // Once the lease has ended, its removal of this snapshot may be on its way.
    plan = under_lease(&view, plan, &record).await?;
    if !name.is_empty() && record.snapshot.as_ref().is_some_and(|it| it.name != name) {
        plan = drop_name(&view, plan, &record).await?;
        record.snapshot.get_or_insert_default().name = name.into();
        plan = take_name(&view, plan, &record).await?;
    }
    record.snapshot.get_or_insert_default().lease_id.clear();
    Ok((plan.put(&keys::snapshot(record.id()), &record), record.snapshot.unwrap_or_default()))
}

pub async fn delete(view: View, query: &SnapshotQuery) -> Result<(Transaction, ())> {
    let (plan, record) = changeable(&view, query, "delete").await?;
    Ok((drop_name(&view, plan, &record).await?.remove(&keys::snapshot(record.id())), ()))
}

async fn changeable(
    view: &View,
    query: &SnapshotQuery,
    verb: &str,
) -> Result<(Transaction, SnapshotRecord)> {
    let Stored { value: record, revision } = resolve(view, query).await?;
    if record.snapshot.as_ref().is_some_and(|it| it.shared) && !query.admin {
        let message = format!("only an administrator's key can {verb} a shared template");
        return Err(Reason::Forbidden.error(message));
    }
    Ok((Transaction::new().when(Guard::at(&keys::snapshot(record.id()), Some(revision))), record))
}

async fn under_lease(
    view: &View,
    plan: Transaction,
    record: &SnapshotRecord,
) -> Result<Transaction> {
    let Some(id) = record.snapshot.as_ref().map(|it| &it.lease_id).filter(|it| !it.is_empty())
    else {
        return Ok(plan);
    };
    view.get(&keys::lease(id)).await?.ok_or_else(|| lease_not_found(id))?;
    Ok(plan.when(Guard::present(&keys::lease(id))))
}

/// The snapshot that had the name loses it. An import that replaces an import removes it.
async fn take_name(view: &View, plan: Transaction, record: &SnapshotRecord) -> Result<Transaction> {
    let (Some(name), Some(snapshot)) = (name_key(record), &record.snapshot) else {
        return Ok(plan);
    };
    let holder = view.get(&name).await?;
    let plan = plan
        .when(Guard::unchanged(&name, holder.as_ref()))
        .put(&name, &NameRecord { snapshot_id: snapshot.id.clone() });
    let Some(holder) = holder.filter(|it| it.value.snapshot_id != snapshot.id) else {
        return Ok(plan);
    };
    let key = keys::snapshot(&holder.value.snapshot_id);
    let Some(Stored { value: mut earlier, revision }) = view.get(&key).await? else {
        return Ok(plan);
    };
    let template_key = keys::template(&earlier.tenant, &snapshot.name);
    let template = view.get(&template_key).await?;
    let plan = plan
        .when(Guard::at(&key, Some(revision)))
        .when(Guard::unchanged(&template_key, template.as_ref()));
    let builds = template.and_then(|it| it.value.template).unwrap_or_default().builds;
    let is_a_build = builds.iter().any(|build| build.snapshot_id == earlier.id());
    let unnamed = earlier.snapshot.get_or_insert_default();
    unnamed.name.clear();
    if is_import(unnamed) && is_import(snapshot) && !is_a_build {
        Ok(plan.remove(&key))
    } else {
        Ok(plan.put(&key, &earlier))
    }
}

async fn drop_name(view: &View, plan: Transaction, record: &SnapshotRecord) -> Result<Transaction> {
    let Some(name) = name_key(record) else { return Ok(plan) };
    let holder = view.get(&name).await?;
    let plan = plan.when(Guard::unchanged(&name, holder.as_ref()));
    let is_own = holder.is_some_and(|it| it.value.snapshot_id == record.id());
    Ok(if is_own { plan.remove(&name) } else { plan })
}

fn name_key(record: &SnapshotRecord) -> Option<Key<NameRecord>> {
    let snapshot = record.snapshot.as_ref().filter(|it| !it.name.is_empty())?;
    Some(keys::name((!snapshot.shared).then_some(&record.tenant), &snapshot.name))
}

fn layers(record: &SnapshotRecord) -> HashSet<&String> {
    record.manifest.iter().flat_map(Manifest::layers).collect()
}
