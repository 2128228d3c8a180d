//! Making sandboxes: create and fork.

use axum::Json;
use coppice_proto::{
    Reason,
    v1::{
        CreateRequest, ForkRequest, Lifecycle, Resources, SandboxOptions, fork_request, fork_result,
    },
};
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use tonic::Status;

use super::{
    lifecycle::DEFAULT_TIMEOUT,
    network::NewNetwork,
    request::{Api, Id, Options, Others, seconds},
    view,
};
use crate::{
    error::{HttpError, Result},
    wire::{self, Strings},
};

const DEFAULT_TIMEOUT_V1: u32 = 15;

pub type Created = Result<(StatusCode, Json<Value>)>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    metadata: Option<Strings>,
    env_vars: Option<Strings>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<NewNetwork>,
    secure: Option<bool>,
    /// The SDK itself acts on this, by running the template's `mcp-gateway`.
    #[serde(rename = "mcp")]
    _mcp: Option<IgnoredAny>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

pub async fn create_v1(api: Api, headers: HeaderMap, Options(new): Options<NewSandbox>) -> Created {
    create(api, &headers, new, DEFAULT_TIMEOUT_V1).await
}

pub async fn create_v2(api: Api, headers: HeaderMap, Options(new): Options<NewSandbox>) -> Created {
    create(api, &headers, new, DEFAULT_TIMEOUT).await
}

async fn create(api: Api, headers: &HeaderMap, new: NewSandbox, default_timeout: u32) -> Created {
    new.others.refuse("")?;
    if new.secure == Some(false) {
        return Err(HttpError::unsupported("secure: false"));
    }
    let pause_on_timeout = new.auto_pause == Some(true);
    let lifecycle = Lifecycle {
        pause_on_timeout,
        pause_disk_only: pause_on_timeout && new.auto_pause_memory == Some(false),
        auto_resume: new.auto_resume.is_some_and(|resume| resume.enabled),
        paused_retention: new.paused_retention_seconds.and_then(seconds),
        idle_pause: None,
    };
    if lifecycle.pause_disk_only && lifecycle.auto_resume {
        return Err(HttpError::invalid("`autoResume` cannot go with `autoPauseMemory: false`"));
    }
    let request = CreateRequest {
        template: api.template(&new.template)?,
        image: None,
        resources: Some(Resources {
            cpus: new.cpu_count.unwrap_or(0),
            memory_mib: new.memory_mib.unwrap_or(0),
            disk_mib: 0,
        }),
        options: Some(SandboxOptions {
            timeout: seconds(new.timeout.unwrap_or(default_timeout)),
            labels: new.metadata.unwrap_or_default(),
            env: new.env_vars.unwrap_or_default(),
            lifecycle: Some(lifecycle),
            network: Some(new.network.unwrap_or_default().native(new.allow_internet_access)?),
            ..SandboxOptions::default()
        }),
        idempotency_key: wire::header(headers, "idempotency-key").unwrap_or_default().into(),
    };
    let sandbox = api.sandboxes().create(request).await?.into_inner();
    Ok((StatusCode::CREATED, Json(view::handle(&sandbox, &api.domain))))
}

#[derive(Deserialize)]
pub struct Fork {
    timeout: Option<u32>,
    count: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub async fn fork(api: Api, Id(id): Id, Options(fork): Options<Fork>) -> Created {
    fork.others.refuse("")?;
    let count = fork.count.unwrap_or(1);
    let timeout = seconds(fork.timeout.unwrap_or(DEFAULT_TIMEOUT));
    let request = ForkRequest {
        source: Some(fork_request::Source::SandboxId(id)),
        count,
        options: Some(SandboxOptions { timeout, ..Default::default() }),
        ..ForkRequest::default()
    };
    let mut children = api.sandboxes().fork(request).await?.into_inner();
    let failed = |error: Status| json!({ "error": HttpError::from(error).body() });
    let mut results = Vec::new();
    while results.len() < count as usize {
        match children.message().await.map(|child| child.and_then(|child| child.result)) {
            Ok(Some(fork_result::Result::Sandbox(child))) => {
                results.push(json!({ "sandbox": view::handle(&child, &api.domain) }));
            }
            Ok(Some(fork_result::Result::Failure(failure))) => results.push(failed(failure.into())),
            Err(error) if results.is_empty() => return Err(error.into()),
            // The caller must still learn of the children that did start.
            ended => {
                let error =
                    ended.err().unwrap_or_else(|| Reason::Internal.error("the fork ended early"));
                results.resize(count as usize, failed(error));
            }
        }
    }
    Ok((StatusCode::CREATED, Json(results.into())))
}
