//! Snapshots, which E2B treats as templates.

use axum::{Json, response::Response};
use coppice_proto::v1::{
    CreateSnapshotRequest, ListSnapshotsRequest, Snapshot, snapshots_client::SnapshotsClient,
};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    create::Created,
    list::paged,
    request::{Api, Id, Options, Others},
};
use crate::{
    error::Result,
    wire::{self, Query},
};

#[derive(Deserialize)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn create(api: Api, Id(id): Id, Options(new): Options<NewSnapshot>) -> Created {
    new.others.refuse("")?;
    let request = CreateSnapshotRequest {
        sandbox_id: id,
        name: name(&api, new.name)?,
        disk_only: new.memory == Some(false),
        ..CreateSnapshotRequest::default()
    };
    let snapshot = SnapshotsClient::new(api.link).create(request).await?.into_inner();
    Ok((StatusCode::CREATED, Json(view(&snapshot, &api.tenant))))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Filters {
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    name: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

pub async fn list(api: Api, Query(filters): Query<Filters>) -> Result<Response> {
    let request = ListSnapshotsRequest {
        sandbox_id: filters.sandbox_id.unwrap_or_default(),
        name: name(&api, filters.name)?,
        captures_only: true,
        page_size: filters.limit.unwrap_or(0),
        page_token: filters.next_token.unwrap_or_default(),
        ..ListSnapshotsRequest::default()
    };
    let page = SnapshotsClient::new(api.link).list(request).await?.into_inner();
    let snapshots = page.snapshots.iter().map(|snapshot| view(snapshot, &api.tenant));
    Ok(paged(snapshots.collect(), &page.next_page_token))
}

fn name(api: &Api, given: Option<String>) -> Result<String> {
    given.as_deref().and_then(wire::non_empty).map_or(Ok(String::new()), |name| api.template(name))
}

fn view(snapshot: &Snapshot, tenant: &str) -> Value {
    let name =
        wire::non_empty(&snapshot.name).map(|name| Api::reference(&format!("{tenant}/{name}")));
    json!({ "snapshotID": Api::reference(&snapshot.id), "names": name.as_slice() })
}
