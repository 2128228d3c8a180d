//! E2B's control plane, in both generations of its routes.

mod create;
mod lifecycle;
mod list;
mod monitor;
mod network;
mod request;
mod snapshots;
mod templates;
mod view;

use std::sync::Arc;

use axum::{
    Router,
    routing::{get, post, put},
};
use coppice_gateway::Gateway;
use http::{Method, StatusCode, Uri};

pub use self::templates::Scheme;
use crate::error::HttpError;

#[derive(Clone)]
pub struct Plane {
    gateway: Gateway,
    domain: Arc<str>,
    signer: templates::Signer,
}

pub fn router(gateway: Gateway, domain: &str, upload_key: &[u8]) -> Router {
    let signer = templates::Signer::new(upload_key);
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/sandboxes", post(create::create_v1).get(list::running))
        .route("/v2/sandboxes", post(create::create_v2).get(list::page))
        .route("/sandboxes/metrics", get(unserved))
        .route("/sandboxes/{id}", get(lifecycle::get).delete(lifecycle::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/resume", post(lifecycle::resume))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(lifecycle::refresh))
        .route("/sandboxes/{id}/paused-retention", put(lifecycle::set_paused_retention))
        .route("/sandboxes/{id}/fork", post(create::fork))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/metrics", get(monitor::metrics))
        .route("/sandboxes/{id}/logs", get(monitor::logs))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .merge(templates::routes())
        .fallback(unserved)
        .method_not_allowed_fallback(unserved)
        .with_state(Plane { gateway, domain: domain.into(), signer })
}

/// Not 404, which SDKs would take to mean that the volume, secret or template does not exist.
pub async fn unserved(method: Method, uri: Uri) -> HttpError {
    let message = format!("Coppice does not support `{method} {}`", uri.path());
    HttpError::new(StatusCode::NOT_IMPLEMENTED, message)
}
