//! The API of envd, E2B's guest agent. The gateway answers for it, so no token enters the guest.

mod access;
mod connect;
mod download;
mod entry;
mod events;
mod filesystem;
mod frames;
mod multipart;
mod process;
mod upload;
mod watch;

use std::sync::Arc;

pub use access::Credential;
use axum::{
    Extension, Json, Router,
    routing::{get, post},
};
use coppice_proto::{
    Link,
    v1::{
        GetEnvironmentRequest, PathRequest, Sandbox, commands_client::CommandsClient,
        files_client::FilesClient, monitor_client::MonitorClient,
    },
};
use http::StatusCode;

use crate::{
    control::unserved,
    error::{HttpError, Result},
    wire::Strings,
};

/// The one path that needs no token.
pub const HEALTH: &str = "/health";

/// Expects a `Guest` in each request's extensions, put there once its credential is checked.
pub fn router() -> Router {
    Router::new()
        .route(HEALTH, get(health))
        .route("/envs", get(environment))
        .route("/files", get(download::download).post(upload::upload))
        .route("/process.Process/Start", post(process::start))
        .route("/process.Process/Connect", post(process::connect))
        .route("/process.Process/List", post(process::list))
        .route("/process.Process/Update", post(process::update))
        .route("/process.Process/SendInput", post(process::send_input))
        .route("/process.Process/StreamInput", post(process::stream_input))
        .route("/process.Process/SendSignal", post(process::send_signal))
        .route("/process.Process/CloseStdin", post(process::close_stdin))
        .route("/filesystem.Filesystem/Stat", post(filesystem::stat))
        .route("/filesystem.Filesystem/MakeDir", post(filesystem::make_directory))
        .route("/filesystem.Filesystem/Move", post(filesystem::rename))
        .route("/filesystem.Filesystem/ListDir", post(filesystem::list))
        .route("/filesystem.Filesystem/Remove", post(filesystem::remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch::follow))
        .route("/filesystem.Filesystem/CreateWatcher", post(watch::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watch::read))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watch::remove))
        .fallback(unserved)
        .method_not_allowed_fallback(unserved)
}

/// One sandbox, and the native API acting as its tenant.
#[derive(Clone)]
pub struct Guest {
    link: Link,
    sandbox: Arc<Sandbox>,
}

impl Guest {
    pub fn new(link: Link, sandbox: Sandbox) -> Self {
        Self { link, sandbox: Arc::new(sandbox) }
    }

    fn id(&self) -> String {
        self.sandbox.id.clone()
    }

    fn commands(&self) -> CommandsClient<Link> {
        CommandsClient::new(self.link.clone())
    }

    fn files(&self) -> FilesClient<Link> {
        FilesClient::new(self.link.clone())
    }

    /// E2B's own variables. They go with each command, so that a fork sees its own id.
    fn variables(&self) -> Strings {
        Strings::from([
            ("E2B_SANDBOX".into(), "true".into()),
            ("E2B_SANDBOX_ID".into(), self.id()),
            ("E2B_TEMPLATE_ID".into(), self.sandbox.template.clone()),
        ])
    }
}

/// Asks the guest itself, which like any traffic wakes a sandbox that auto-resumes.
async fn health(Extension(guest): Extension<Guest>) -> Result<StatusCode> {
    let request = PathRequest { sandbox_id: guest.id(), path: "/".into(), user: "0".into() };
    guest.files().stat(request).await.map_err(HttpError::from_guest)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn environment(Extension(guest): Extension<Guest>) -> Result<Json<Strings>> {
    let request = GetEnvironmentRequest { sandbox_id: guest.id() };
    let reply = MonitorClient::new(guest.link.clone()).get_environment(request).await;
    let mut variables = reply.map_err(HttpError::from_guest)?.into_inner().env;
    variables.extend(guest.variables());
    Ok(Json(variables))
}
