//! Requesting, starting and following builds.

use axum::{Json, response::Response};
use coppice_proto::{
    paging::Page,
    v1::{Build, BuildRef, CreateBuildRequest, ReadBuildRequest, Resources, StartBuildRequest},
};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{plain_tags, recipe::NewRecipe, view};
use crate::{
    control::{
        create::Created,
        list::paged,
        request::{Api, Id, Options, Others},
    },
    error::{HttpError, Result},
    wire::{Query, non_empty, without_nulls},
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewBuild {
    name: Option<String>,
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    min_free_disk_mb: Option<u32>,
    /// Ceilings for sandboxes. Any template starts at any size here, so they ask for nothing.
    #[serde(rename = "maxCpuCount")]
    _max_cpus: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    _max_memory: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub async fn create(api: Api, Options(new): Options<NewBuild>) -> Created {
    new.others.refuse("")?;
    let given = new.name.or(new.alias).ok_or_else(|| HttpError::invalid("give a `name`"))?;
    let (name, tag) = given.split_once(':').map_or((&*given, None), |it| (it.0, Some(it.1.into())));
    let name = api.template(name)?;
    let request = CreateBuildRequest {
        name: name.clone(),
        tags: plain_tags(tag.into_iter().chain(new.tags.unwrap_or_default()).collect()),
        resources: Some(Resources {
            cpus: new.cpu_count.unwrap_or(0),
            memory_mib: new.memory_mib.unwrap_or(0),
            disk_mib: 0,
        }),
        min_free_disk_mib: new.min_free_disk_mb.unwrap_or(0),
    };
    let build = api.templates().create_build(request).await?.into_inner();
    let answer = json!({
        "templateID": name,
        "buildID": build.id,
        "public": false,
        "names": view::names(&name, &api.tenant),
        "aliases": [name],
        "tags": build.wanted_tags,
    });
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

pub async fn start(
    api: Api,
    Id((reference, build_id)): Id<(String, String)>,
    Options(new): Options<NewRecipe>,
) -> Result<StatusCode> {
    let build = BuildRef { name: api.whole(&reference)?, build_id };
    let recipe = match new.native(&api) {
        Ok(recipe) => Some(recipe),
        Err(refusal) => {
            // Left waiting, it would stand in the way of the corrected one.
            api.templates().cancel_build(build).await?;
            return Err(refusal);
        }
    };
    api.templates().start_build(StartBuildRequest { build: Some(build), recipe }).await?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Position {
    logs_offset: Option<u32>,
}

pub async fn status(
    api: Api,
    Id((reference, build_id)): Id<(String, String)>,
    Query(position): Query<Position>,
) -> Result<Json<Value>> {
    let name = api.whole(&reference)?;
    let request = ReadBuildRequest {
        build: Some(BuildRef { name: name.clone(), build_id }),
        log_offset: position.logs_offset.unwrap_or(0),
        wait: false,
    };
    let read = api.templates().read_build(request).await?.into_inner();
    let build = read.build.unwrap_or_default();
    let reason = build.failure.as_ref().map(|failure| {
        without_nulls(json!({ "message": failure.message, "step": non_empty(&build.failed_stage) }))
    });
    Ok(Json(without_nulls(json!({
        "templateID": name,
        "buildID": build.id,
        "status": view::status(&build),
        "logs": read.entries.iter().map(|entry| &entry.text).collect::<Vec<_>>(),
        "logEntries": read.entries.iter().map(view::log_entry).collect::<Vec<_>>(),
        "reason": reason,
    }))))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Filters {
    statuses: Option<String>,
    tags: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

pub async fn list(api: Api, Id(reference): Id, Query(filters): Query<Filters>) -> Result<Response> {
    let template = api.get_template(&reference).await?;
    let listed = |list: &str, value: &str| list.split(',').any(|item| item == value);
    let passes = |build: &&Build| {
        filters.statuses.as_deref().is_none_or(|all| listed(all, view::status(build)))
            && filters
                .tags
                .as_deref()
                .is_none_or(|all| template.tags_of(build).any(|it| listed(all, it)))
    };
    let token = filters.next_token.as_deref().unwrap_or_default();
    let page = Page { size: filters.limit.unwrap_or(0), token, oldest_first: false };
    let found = template.builds.iter().filter(passes).cloned().collect();
    let (builds, next) = page.of(found, |build| (build.created_at, &build.id))?;
    Ok(paged(builds.iter().map(|build| view::build(&template, build)).collect(), &next))
}
