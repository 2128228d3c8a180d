//! Small pieces of HTTP and JSON that more than one plane needs.

use std::{collections::BTreeMap, io};

use axum::{
    Json,
    body::{Body, BodyDataStream},
    extract::{FromRequestParts, Request},
};
use bytes::{Bytes, BytesMut};
use coppice_proto::time::Timestamp;
use futures::{TryStreamExt, stream::MapErr};
use http::{HeaderMap, StatusCode, Uri, header::AsHeaderName, request::Parts};
use serde::de::DeserializeOwned;
use subtle::ConstantTimeEq;
use tokio_util::io::StreamReader;

use crate::error::{HttpError, Result};

/// Clients unlock features by this number. It is the version whose protocol is served.
pub const ENVD_VERSION: &str = "0.6.13";
pub const ACCESS_TOKEN: &str = "x-access-token";

pub type Strings = BTreeMap<String, String>;
pub type BodyReader = StreamReader<MapErr<BodyDataStream, fn(axum::Error) -> io::Error>, Bytes>;

pub fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// The content type without its parameters.
pub fn media_type(headers: &HeaderMap) -> String {
    let content_type = header(headers, http::header::CONTENT_TYPE).unwrap_or_default();
    content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

/// HTTP/2 names the host in the URI, and HTTP/1 in a header.
pub fn host(request: &Request) -> &str {
    let authority = request.uri().authority().map(|authority| authority.as_str());
    authority.or_else(|| header(request.headers(), http::header::HOST)).unwrap_or_default()
}

pub fn is_secret(given: Option<&str>, secret: &str) -> bool {
    !secret.is_empty()
        && given.is_some_and(|given| given.as_bytes().ct_eq(secret.as_bytes()).into())
}

/// RFC 3339. A guest can report any time, so it is held to the years that clients parse.
pub fn rfc3339(time: Option<Timestamp>) -> String {
    const END_OF_9999: i64 = 253_402_300_799;
    let Timestamp { seconds, nanos } = time.unwrap_or_default();
    Timestamp { seconds: seconds.clamp(0, END_OF_9999), nanos: nanos.clamp(0, 999_999_999) }
        .to_string()
}

pub fn reader(body: Body) -> BodyReader {
    StreamReader::new(body.into_data_stream().map_err(io::Error::other as _))
}

pub async fn read_body(body: Body, limit: usize) -> Result<Bytes> {
    let mut chunks = body.into_data_stream();
    let mut whole = BytesMut::new();
    while let Some(chunk) = chunks.try_next().await.map_err(unreadable)? {
        if whole.len() + chunk.len() > limit {
            let message = format!("the request is larger than {limit} bytes");
            return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        whole.extend_from_slice(&chunk);
    }
    Ok(whole.freeze())
}

pub fn unreadable(error: impl std::fmt::Display) -> HttpError {
    HttpError::invalid(format!("reading the request: {error}"))
}

/// No bytes count as `{}`. An error names the field at fault.
pub fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let parsed = Json::from_bytes(if bytes.is_empty() { b"{}" } else { bytes });
    parsed.map(|Json(value)| value).map_err(|error| HttpError::invalid(error.body_text()))
}

/// axum's extractor of this name, with E2B's form of error.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned> Query<T> {
    pub fn parse(uri: &Uri) -> Result<T> {
        let parsed = axum::extract::Query::try_from_uri(uri);
        parsed.map(|query| query.0).map_err(|error| HttpError::invalid(error.body_text()))
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Self::parse(&parts.uri).map(Self)
    }
}

/// Drops an object's null members: Python's SDK wants what is optional left out.
pub fn without_nulls(mut value: serde_json::Value) -> serde_json::Value {
    if let Some(object) = value.as_object_mut() {
        object.retain(|_, member| !member.is_null());
    }
    value
}

pub fn non_empty(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}
