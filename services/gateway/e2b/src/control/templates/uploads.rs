//! Uploads for `COPY`. SDKs send them without an API key, to a URL that is signed here.

use std::{future::ready, time::Duration};

use axum::{
    Extension, Json,
    extract::{Request, State},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use coppice_gateway::Caller;
use coppice_proto::{
    CHUNK_BYTES, time,
    v1::{UploadRef, UploadRequest, templates_client::TemplatesClient},
};
use futures::{StreamExt, stream};
use http::{StatusCode, header::CONTENT_LENGTH};
use ring::hmac;
use serde::Deserialize;
use serde_json::json;
use tokio_util::io::ReaderStream;

use crate::{
    control::{
        Plane,
        create::Created,
        request::{Api, Id},
    },
    error::{HttpError, Result},
    wire::{self, Query},
};

/// Until the upload begins.
const VALID_FOR: Duration = Duration::from_secs(600);

/// Of the listener that a request came to.
#[derive(Clone, Copy)]
pub struct Scheme(pub &'static str);

/// Every gateway has the same key, so an upload can go to any of them.
#[derive(Clone)]
pub struct Signer(hmac::Key);

impl Signer {
    pub fn new(key: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    fn sign(&self, tenant: &str, hash: &str, expires: i64) -> String {
        let signed = format!("{tenant}\n{hash}\n{expires}");
        BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&self.0, signed.as_bytes()))
    }
}

pub async fn offer(
    api: Api,
    State(plane): State<Plane>,
    Extension(Scheme(scheme)): Extension<Scheme>,
    Id((_, hash)): Id<(String, String)>,
    request: Request,
) -> Created {
    let found = api.templates().find_upload(UploadRef { key: hash.clone() }).await?.into_inner();
    let (tenant, expires) = (api.tenant, time::after(VALID_FOR).seconds);
    let signature = plane.signer.sign(&tenant, &hash, expires);
    let behind_tls = wire::header(request.headers(), "x-forwarded-proto") == Some("https");
    let url = format!(
        "{}://{}{}?tenant={tenant}&expires={expires}&signature={signature}",
        if behind_tls { "https" } else { scheme },
        wire::host(&request),
        request.uri().path(),
    );
    Ok((StatusCode::CREATED, Json(json!({ "present": found.present, "url": url }))))
}

#[derive(Deserialize)]
pub struct Grant {
    tenant: String,
    expires: i64,
    signature: String,
}

pub async fn accept(
    State(plane): State<Plane>,
    Id((_, key)): Id<(String, String)>,
    Query(Grant { tenant, expires, signature }): Query<Grant>,
    request: Request,
) -> Result<StatusCode> {
    let genuine = wire::is_secret(Some(&signature), &plane.signer.sign(&tenant, &key, expires));
    if !genuine || expires < time::now().seconds {
        return Err(HttpError::new(
            StatusCode::FORBIDDEN,
            "the upload URL is wrong or has expired",
        ));
    }
    let size = wire::header(request.headers(), CONTENT_LENGTH).and_then(|it| it.parse().ok());
    let size =
        size.ok_or_else(|| HttpError::new(StatusCode::LENGTH_REQUIRED, "give a Content-Length"))?;
    // A body that breaks falls short of its size, and stores nothing.
    let rest = ReaderStream::with_capacity(wire::reader(request.into_body()), CHUNK_BYTES)
        .scan((), |(), data| ready(data.ok().map(|data| UploadRequest { data, ..<_>::default() })));
    let first = UploadRequest { key, size, ..UploadRequest::default() };
    let mut templates = TemplatesClient::new(plane.gateway.api(Caller { tenant, admin: false }));
    templates.upload(stream::once(ready(first)).chain(rest)).await?;
    Ok(StatusCode::OK)
}
