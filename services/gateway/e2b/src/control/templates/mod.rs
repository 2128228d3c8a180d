//! Templates and their tags. A template's id is its name.

mod builds;
mod recipe;
mod uploads;
mod view;

use axum::{
    Json, Router,
    response::Response,
    routing::{get, post},
};
use coppice_proto::{
    Link, Reason,
    templates::name_and_tag,
    v1::{
        BuildState, ListTemplatesRequest, ShareRequest, SnapshotRef, TagRequest, Template,
        TemplateRef, UntagRequest, snapshots_client::SnapshotsClient,
        templates_client::TemplatesClient,
    },
};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::uploads::{Scheme, Signer};
use super::{
    Plane,
    create::Created,
    list::paged,
    request::{Api, Id, Options, Others},
};
use crate::{
    error::{HttpError, Result},
    wire::Query,
};

pub fn routes() -> Router<Plane> {
    Router::new()
        .route("/templates", get(list_all))
        .route("/v2/templates", get(list))
        .route("/v3/templates", post(builds::create))
        .route("/templates/tags", post(tag).delete(untag))
        .route("/templates/aliases/{id}", get(find))
        .route("/templates/{id}", axum::routing::delete(delete).patch(update))
        .route("/v2/templates/{id}", get(describe).patch(update))
        .route("/templates/{id}/tags", get(tags))
        .route("/templates/{id}/files/{hash}", get(uploads::offer).put(uploads::accept))
        .route("/templates/{id}/builds", get(builds::list))
        .route("/v2/templates/{id}/builds/{build}", post(builds::start))
        .route("/templates/{id}/builds/{build}/status", get(builds::status))
}

impl Api {
    fn templates(&self) -> TemplatesClient<Link> {
        TemplatesClient::new(self.link.clone())
    }

    /// For what concerns a whole template, where another tag than the default is a mistake.
    fn whole(&self, reference: &str) -> Result<String> {
        let name = self.template(reference)?;
        if name.contains(':') {
            return Err(HttpError::invalid(format!(
                "name the template without a tag, not `{name}`"
            )));
        }
        Ok(name)
    }

    async fn get_template(&self, reference: &str) -> Result<Template> {
        let name = name_and_tag(&self.template(reference)?).0.into();
        Ok(self.templates().get(TemplateRef { name }).await?.into_inner())
    }
}

fn is_absent(error: &tonic::Status) -> bool {
    Reason::of(error) == Some(Reason::SnapshotNotFound)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Paging {
    limit: Option<u32>,
    next_token: Option<String>,
}

async fn list(api: Api, Query(paging): Query<Paging>) -> Result<Response> {
    let request = ListTemplatesRequest {
        page_size: paging.limit.unwrap_or(0),
        page_token: paging.next_token.unwrap_or_default(),
    };
    let page = api.templates().list(request).await?.into_inner();
    let views = page.templates.iter().map(|template| view::template(template, &api.tenant));
    Ok(paged(views.collect(), &page.next_page_token))
}

async fn list_all(api: Api) -> Result<Json<Vec<Value>>> {
    let (mut request, mut all) = (ListTemplatesRequest::default(), Vec::new());
    loop {
        let page = api.templates().list(request.clone()).await?.into_inner();
        all.extend(page.templates.iter().map(|template| view::template(template, &api.tenant)));
        if page.next_page_token.is_empty() {
            return Ok(Json(all));
        }
        request.page_token = page.next_page_token;
    }
}

async fn describe(api: Api, Id(reference): Id) -> Result<Json<Value>> {
    Ok(Json(view::template(&api.get_template(&reference).await?, &api.tenant)))
}

/// A template whose first build is under way exists, and one whose builds all failed does not.
async fn find(api: Api, Id(reference): Id) -> Result<Json<Value>> {
    let snapshot = api.template(&reference)?;
    let (id, public) = match api.templates().get(TemplateRef { name: snapshot.clone() }).await {
        Ok(found) if found.get_ref().builds.iter().any(|it| it.state() != BuildState::Failed) => {
            (snapshot, found.get_ref().shared)
        }
        Err(error) if !is_absent(&error) => return Err(error.into()),
        _ => {
            let name = name_and_tag(&snapshot).0.to_owned();
            let found = SnapshotsClient::new(api.link).get(SnapshotRef { snapshot }).await?;
            (name, found.get_ref().shared)
        }
    };
    Ok(Json(json!({ "templateID": id, "public": public })))
}

/// E2B deletes snapshots by this route too.
async fn delete(api: Api, Id(reference): Id) -> Result<StatusCode> {
    let name = api.whole(&reference)?;
    match api.templates().delete(TemplateRef { name: name.clone() }).await {
        Err(error) if is_absent(&error) => {
            SnapshotsClient::new(api.link).delete(SnapshotRef { snapshot: name }).await?
        }
        deleted => deleted?,
    };
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Update {
    public: bool,
    #[serde(flatten)]
    others: Others,
}

async fn update(
    api: Api,
    Id(reference): Id,
    Options(update): Options<Update>,
) -> Result<Json<Value>> {
    update.others.refuse("")?;
    let request = ShareRequest { name: api.whole(&reference)?, shared: update.public };
    let template = api.templates().share(request).await?.into_inner();
    Ok(Json(json!({ "names": view::names(&template.name, &api.tenant) })))
}

async fn tags(api: Api, Id(reference): Id) -> Result<Json<Vec<Value>>> {
    Ok(Json(view::tags(&api.get_template(&reference).await?)))
}

#[derive(Deserialize)]
struct Tagging {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

async fn tag(api: Api, Options(tagging): Options<Tagging>) -> Created {
    let tags = plain_tags(tagging.tags);
    let request = TagRequest { target: api.template(&tagging.target)?, tags: tags.clone() };
    let build = api.templates().tag(request).await?.into_inner();
    Ok((StatusCode::CREATED, Json(json!({ "tags": tags, "buildID": build.id }))))
}

async fn untag(api: Api, Options(tagging): Options<Tagging>) -> Result<StatusCode> {
    let request =
        UntagRequest { name: api.whole(&tagging.target)?, tags: plain_tags(tagging.tags) };
    api.templates().untag(request).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// E2B takes `name:tag` for a tag too, and ignores case.
fn plain_tags(tags: Vec<String>) -> Vec<String> {
    let plain = |tag: String| match tag.split_once(':') {
        Some((name, tag)) if !name.is_empty() => tag.to_ascii_lowercase(),
        _ => tag.to_ascii_lowercase(),
    };
    tags.into_iter().map(plain).collect()
}
