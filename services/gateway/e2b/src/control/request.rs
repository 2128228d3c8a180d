//! What control-plane handlers take from a request.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use coppice_proto::{
    Link, Reason,
    templates::DEFAULT_TAG,
    time::{self, Span},
    v1::{Sandbox, SandboxRef, SandboxState, sandboxes_client::SandboxesClient},
};
use http::request::Parts;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::Plane;
use crate::{
    MAX_WAIT,
    error::{HttpError, Result},
    wire,
};

const MAX_BODY_BYTES: usize = 1 << 20;

/// The native API, acting as the holder of the request's key.
pub struct Api {
    pub link: Link,
    pub tenant: String,
    pub domain: Arc<str>,
}

impl FromRequestParts<Plane> for Api {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, plane: &Plane) -> Result<Self> {
        let missing = || HttpError::unauthorized("the `X-API-Key` header is missing");
        let key = wire::header(&parts.headers, "x-api-key").ok_or_else(missing)?;
        let caller = plane.gateway.authenticate(key).await?;
        let tenant = caller.tenant.clone();
        Ok(Self {
            link: plane.gateway.api_waiting(caller, MAX_WAIT),
            tenant,
            domain: plane.domain.clone(),
        })
    }
}

impl Api {
    pub fn sandboxes(&self) -> SandboxesClient<Link> {
        SandboxesClient::new(self.link.clone())
    }

    /// A running or paused sandbox. E2B knows no other kind.
    pub async fn sandbox(&self, id: &str) -> Result<Sandbox> {
        let sandbox =
            self.sandboxes().get(SandboxRef { sandbox_id: id.into() }).await?.into_inner();
        if sandbox.state() == SandboxState::Ended {
            let cause = sandbox.end_cause().as_str_name().trim_start_matches("END_CAUSE_");
            let cause = cause.to_lowercase().replace('_', " ");
            return Err(Reason::SandboxEnded
                .error(format!("sandbox {id} has ended: {cause}"))
                .into());
        }
        Ok(sandbox)
    }

    /// From E2B's `[namespace/]name[:tag]` to `name[:tag]` or a snapshot id.
    pub fn template(&self, reference: &str) -> Result<String> {
        let (name, tag) = reference.rsplit_once(':').unwrap_or((reference, DEFAULT_TAG));
        let (namespace, name) = name.split_once('/').unwrap_or((&self.tenant, name));
        if namespace != self.tenant || name.is_empty() {
            let message = format!("there is no template `{reference}`");
            return Err(Reason::SnapshotNotFound.error(message).into());
        }
        let native = if tag == DEFAULT_TAG { name.into() } else { format!("{name}:{tag}") };
        Ok(native.to_ascii_lowercase())
    }

    /// The reverse of `template`.
    pub fn reference(name: &str) -> String {
        format!("{name}:{DEFAULT_TAG}")
    }
}

/// The route's `{id}`, or a tuple of its parameters.
pub struct Id<T = String>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Id<T> {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(id)| Self(id)).map_err(|error| HttpError::invalid(error.body_text()))
    }
}

/// A JSON body, which may be absent.
pub struct Options<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Options<T> {
    type Rejection = HttpError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        wire::parse_json(&wire::read_body(request.into_body(), MAX_BODY_BYTES).await?).map(Self)
    }
}

/// Flattened into a request, this gathers the options that no field took.
#[derive(Default, Deserialize)]
pub struct Others(BTreeMap<String, Value>);

impl Others {
    /// Refuses the first that asks for anything, by its name after `prefix`.
    pub fn refuse(&self, prefix: &str) -> Result<()> {
        let asks_nothing = |value: &Value| match value {
            Value::Array(items) => items.is_empty(),
            Value::Object(members) => members.is_empty(),
            other => other.is_null(),
        };
        match self.0.iter().find(|(_, value)| !asks_nothing(value)) {
            Some((name, _)) => Err(HttpError::unsupported(&format!("{prefix}{name}"))),
            None => Ok(()),
        }
    }
}

pub fn seconds(count: u32) -> Option<Span> {
    Some(time::span(Duration::from_secs(count.into())))
}
