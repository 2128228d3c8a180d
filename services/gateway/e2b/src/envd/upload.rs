//! `POST /files`: one raw file or several in a form, either of them perhaps gzipped.

use std::pin::pin;

use async_compression::tokio::bufread::GzipDecoder;
use axum::{Extension, Json, body::Body};
use bytes::Bytes;
use coppice_proto::{CHUNK_BYTES, v1::WriteFileRequest};
use futures::{SinkExt, Stream, TryStreamExt, channel::mpsc};
use http::{HeaderMap, StatusCode, header};
use serde_json::Value;
use tokio::io::{self, AsyncRead};
use tokio_util::io::ReaderStream;

use super::{
    Guest,
    access::FileQuery,
    entry::{self, METADATA_PREFIX},
    multipart::Form,
};
use crate::{
    error::{HttpError, Result},
    wire::{self, Query, Strings},
};

const MAX_FILES: usize = 10_000;
const MAX_METADATA_BYTES: usize = 4096;

pub async fn upload(
    Extension(guest): Extension<Guest>,
    Query(query): Query<FileQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<Value>>> {
    let body = wire::reader(body);
    let file = WriteFileRequest {
        sandbox_id: guest.id(),
        path: query.path,
        user: query.username,
        attributes: metadata(&headers)?,
        ..Default::default()
    };
    let body: Box<dyn AsyncRead + Send + Unpin> =
        match wire::header(&headers, header::CONTENT_ENCODING) {
            None | Some("identity") => Box::new(body),
            Some("gzip") => {
                let mut decoder = GzipDecoder::new(body);
                decoder.multiple_members(true);
                Box::new(decoder)
            }
            Some(other) => {
                return Err(HttpError::unsupported(&format!("Content-Encoding: {other}")));
            }
        };
    let written = match wire::media_type(&headers).as_str() {
        "multipart/form-data" => {
            let content_type = wire::header(&headers, header::CONTENT_TYPE).unwrap_or_default();
            write_form(&guest, file, Form::new(body, content_type).map_err(wire::unreadable)?).await
        }
        "application/octet-stream" | "" => {
            Ok(vec![write(&guest, file, ReaderStream::with_capacity(body, CHUNK_BYTES)).await?])
        }
        other => Err(HttpError::unsupported(&format!("Content-Type: {other}"))),
    };
    written.map(Json)
}

async fn write_form(
    guest: &Guest,
    each: WriteFileRequest,
    mut form: Form<impl AsyncRead + Unpin>,
) -> Result<Vec<Value>> {
    let mut written = Vec::new();
    while let Some(part) = form.next_part().await.map_err(wire::unreadable)? {
        if part.name != "file" {
            return Err(HttpError::unsupported(&format!("a form field named {}", part.name)));
        }
        if written.len() == MAX_FILES {
            let message = format!("an upload has at most {MAX_FILES} files");
            return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let mut file = each.clone();
        if file.path.is_empty() {
            file.path = part.filename;
        } else if !written.is_empty() {
            return Err(HttpError::invalid("an upload to one `path` has one file"));
        }
        written.push(write(guest, file, form.contents()).await?);
    }
    if written.is_empty() {
        return Err(HttpError::invalid("the form has no file"));
    }
    Ok(written)
}

/// If `contents` fails, `finish` is never sent, and an existing file stays as it was.
async fn write(
    guest: &Guest,
    first: WriteFileRequest,
    contents: impl Stream<Item = io::Result<Bytes>>,
) -> Result<Value> {
    if first.path.is_empty() {
        return Err(HttpError::invalid("the upload has no `path`"));
    }
    let (mut sender, messages) = mpsc::channel(1);
    let feed = async move {
        // Each message waits for the next chunk, so that a small file goes in just one.
        let (mut contents, mut held) = (pin!(contents), first);
        while let Some(data) = contents.try_next().await? {
            if held.data.is_empty() {
                held.data = data;
                continue;
            }
            let full =
                std::mem::replace(&mut held, WriteFileRequest { data, ..Default::default() });
            if sender.feed(full).await.is_err() {
                return Ok(());
            }
        }
        let _ = sender.feed(WriteFileRequest { finish: true, ..held }).await;
        io::Result::Ok(())
    };
    let mut files = guest.files();
    let mut call = pin!(files.write(messages));
    let reply = tokio::select! {
        reply = &mut call => reply,
        fed = feed => {
            fed.map_err(wire::unreadable)?;
            call.await
        }
    };
    Ok(entry::written(reply.map_err(HttpError::from_guest)?.get_ref()))
}

fn metadata(headers: &HeaderMap) -> Result<Strings> {
    let mut attributes = Strings::new();
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix("x-metadata-") {
            let value =
                value.to_str().map_err(|_| HttpError::invalid(format!("`{name}` is not ASCII")))?;
            attributes.insert(format!("{METADATA_PREFIX}{key}"), value.into());
        }
    }
    if attributes.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
        > MAX_METADATA_BYTES
    {
        return Err(HttpError::invalid(format!("metadata is over {MAX_METADATA_BYTES} bytes")));
    }
    Ok(attributes)
}
