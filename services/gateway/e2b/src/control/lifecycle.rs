//! Calls on one sandbox: get, kill, pause, connect and its deadlines.

use std::time::Duration;

use axum::Json;
use coppice_proto::{
    time,
    v1::{
        GetEnvironmentRequest, PauseRequest, ResumeRequest, SandboxRef, SandboxState,
        SetPausedRetentionRequest, SetTimeoutRequest, monitor_client::MonitorClient,
    },
};
use http::StatusCode;
use serde::Deserialize;
use serde_json::Value;

use super::{
    create::Created,
    request::{Api, Id, Options, Others, seconds},
    view,
};
use crate::error::{HttpError, Result};

pub const DEFAULT_TIMEOUT: u32 = 300;
const DEFAULT_REFRESH: u32 = 15;
const HEALTH_CHECK_LIMIT: Duration = Duration::from_secs(10);

pub async fn get(api: Api, Id(id): Id) -> Result<Json<Value>> {
    Ok(Json(view::detail(&api.sandbox(&id).await?, &api.domain)))
}

pub async fn kill(api: Api, Id(id): Id) -> Result<StatusCode> {
    // `kill` must say false of a sandbox that has ended, which the native call would delete.
    api.sandbox(&id).await?;
    api.sandboxes().delete(SandboxRef { sandbox_id: id }).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn connect(api: Api, Id(id): Id, Options(connect): Options<Connect>) -> Created {
    connect.others.refuse("")?;
    let request = ResumeRequest {
        sandbox_id: id,
        timeout: seconds(connect.timeout.unwrap_or(DEFAULT_TIMEOUT)),
        disk_only: connect.memory == Some(false),
        queueing: None,
    };
    let resumed = api.sandboxes().resume(request).await?.into_inner();
    let status = if resumed.changed { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(view::handle(&resumed.sandbox.unwrap_or_default(), &api.domain))))
}

pub async fn resume(api: Api, id: Id, options: Options<Connect>) -> Created {
    match connect(api, id, options).await? {
        (StatusCode::OK, _) => Err(already("running")),
        resumed => Ok(resumed),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn pause(api: Api, Id(id): Id, Options(pause): Options<Pause>) -> Result<StatusCode> {
    pause.others.refuse("")?;
    if pause.require_healthy_guest == Some(true) {
        check_guest(&api, &id).await?;
    }
    let request = PauseRequest { sandbox_id: id, disk_only: pause.memory == Some(false) };
    match api.sandboxes().pause(request).await.map_err(HttpError::from) {
        Ok(paused) if paused.get_ref().changed => Ok(StatusCode::NO_CONTENT),
        Ok(_) => Err(already("paused")),
        // SDKs read any 409 here as "already paused".
        Err(error) if error.status == StatusCode::CONFLICT => Err(unhealthy(&error.message)),
        Err(error) => Err(error),
    }
}

async fn check_guest(api: &Api, id: &str) -> Result<()> {
    if api.sandbox(id).await?.state() == SandboxState::Paused {
        return Ok(());
    }
    let mut monitor = MonitorClient::new(api.link.clone());
    let probe = monitor.get_environment(GetEnvironmentRequest { sandbox_id: id.into() });
    match tokio::time::timeout(HEALTH_CHECK_LIMIT, probe).await {
        Ok(answer) => answer.map(drop).map_err(|error| unhealthy(error.message())),
        Err(_) => Err(unhealthy("its agent does not answer")),
    }
}

fn already(state: &str) -> HttpError {
    HttpError::new(StatusCode::CONFLICT, format!("the sandbox is already {state}"))
}

fn unhealthy(cause: &str) -> HttpError {
    HttpError::new(StatusCode::SERVICE_UNAVAILABLE, format!("the sandbox was not paused: {cause}"))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    timeout: u32,
}

pub async fn set_timeout(
    api: Api,
    Id(id): Id,
    Options(new): Options<Timeout>,
) -> Result<StatusCode> {
    let request = SetTimeoutRequest { sandbox_id: id, timeout: seconds(new.timeout) };
    api.sandboxes().set_timeout(request).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Refresh {
    duration: Option<u32>,
}

/// Like `set_timeout`, but never brings the deadline nearer.
pub async fn refresh(api: Api, id: Id, Options(new): Options<Refresh>) -> Result<StatusCode> {
    let timeout = new.duration.unwrap_or(DEFAULT_REFRESH);
    let left = api.sandbox(&id.0).await?.deadline.map(time::until).unwrap_or_default();
    if left.as_secs() >= timeout.into() {
        return Ok(StatusCode::NO_CONTENT);
    }
    set_timeout(api, id, Options(Timeout { timeout })).await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Retention {
    paused_retention_seconds: Option<u32>,
}

pub async fn set_paused_retention(
    api: Api,
    Id(id): Id,
    Options(new): Options<Retention>,
) -> Result<StatusCode> {
    let paused_retention = new.paused_retention_seconds.and_then(seconds);
    let request = SetPausedRetentionRequest { sandbox_id: id, paused_retention };
    api.sandboxes().set_paused_retention(request).await?;
    Ok(StatusCode::NO_CONTENT)
}
