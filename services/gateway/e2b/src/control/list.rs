//! Listing sandboxes, with filters and paging.

use axum::{
    Json,
    response::{AppendHeaders, IntoResponse, Response},
};
use coppice_proto::v1::{ListSandboxesRequest, SandboxState};
use http::Uri;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::{request::Api, view};
use crate::{
    error::{HttpError, Result},
    wire::{self, Strings},
};

pub async fn page(api: Api, uri: Uri) -> Result<Response> {
    let page = api.sandboxes().list(filters(&api, &uri)?).await?.into_inner();
    Ok(paged(page.sandboxes.iter().map(view::listed).collect(), &page.next_page_token))
}

/// The first generation's list has only running sandboxes, and no pages.
pub async fn running(api: Api, uri: Uri) -> Result<Json<Vec<Value>>> {
    let mut request = filters(&api, &uri)?;
    request.set_state(SandboxState::Running);
    let mut all = Vec::new();
    loop {
        let page = api.sandboxes().list(request.clone()).await?.into_inner();
        all.extend(page.sandboxes.iter().map(view::listed));
        if page.next_page_token.is_empty() {
            return Ok(Json(all));
        }
        request.page_token = page.next_page_token;
    }
}

pub fn paged(items: Vec<Value>, next_token: &str) -> Response {
    let next = wire::non_empty(next_token).map(|token| ("x-next-token", token));
    (AppendHeaders(next), Json(items)).into_response()
}

fn filters(api: &Api, uri: &Uri) -> Result<ListSandboxesRequest> {
    let mut request = ListSandboxesRequest::default();
    let (mut running, mut paused) = (false, false);
    for (name, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
        let invalid = || HttpError::invalid(format!("`{name}` cannot be `{value}`"));
        match &*name {
            _ if value.is_empty() => {}
            "metadata" => request.labels = labels(&value),
            "template" => request.template = api.template(&value)?,
            "startedAfter" => request.started_after = Some(value.parse().map_err(|_| invalid())?),
            "limit" => request.page_size = value.parse().map_err(|_| invalid())?,
            "nextToken" => request.page_token = value.into(),
            "order" if value == "asc" || value == "desc" => request.oldest_first = value == "asc",
            "order" => return Err(invalid()),
            "state" => {
                for state in value.split(',') {
                    match state {
                        "running" => running = true,
                        "paused" => paused = true,
                        _ => return Err(invalid()),
                    }
                }
            }
            _ => return Err(HttpError::unsupported(&name)),
        }
    }
    request.set_state(match (running, paused) {
        (true, false) => SandboxState::Running,
        (false, true) => SandboxState::Paused,
        _ => SandboxState::Unspecified,
    });
    Ok(request)
}

/// SDKs percent-encode each key and value, then encode the pairs as a query within the query.
fn labels(filter: &str) -> Strings {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = form_urlencoded::parse(filter.as_bytes());
    pairs.map(|(key, value)| (decode(&key), decode(&value))).collect()
}
