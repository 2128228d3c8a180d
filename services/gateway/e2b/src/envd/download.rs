//! `GET /files`: whole, in a range, or gzipped.

use std::{io, ops::Range};

use async_compression::{Level, tokio::bufread::GzipEncoder};
use axum::{
    Extension,
    body::Body,
    response::{AppendHeaders, IntoResponse, Response},
};
use coppice_proto::{
    CHUNK_BYTES,
    v1::{PathRequest, ReadFileRequest},
};
use futures::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, StatusCode, header};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{Guest, access::FileQuery, entry};
use crate::{
    error::{HttpError, Result},
    wire::{self, Query},
};

pub async fn download(
    Extension(guest): Extension<Guest>,
    Query(query): Query<FileQuery>,
    asked: HeaderMap,
) -> Result<Response> {
    let FileQuery { path, username: user, .. } = query;
    let name = utf8_percent_encode(entry::name(&path), NON_ALPHANUMERIC);
    let mut headers = vec![
        // All sandboxes can share this origin, so a browser must not render what a guest wrote.
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}")),
        (header::ACCEPT_RANGES, "bytes".into()),
        (header::VARY, "accept-encoding".into()),
    ];
    let mut read = ReadFileRequest { sandbox_id: guest.id(), path, user, offset: 0, length: None };

    // No validator is ever sent, so an `If-Range` cannot match, which asks for the whole file.
    let wanted =
        wire::header(&asked, header::RANGE).filter(|_| !asked.contains_key(header::IF_RANGE));
    if let Some(wanted) = wanted.and_then(Wanted::parse) {
        let stat = PathRequest {
            sandbox_id: guest.id(),
            path: read.path.clone(),
            user: read.user.clone(),
        };
        let size = guest.files().stat(stat).await.map_err(HttpError::from_guest)?.get_ref().size;
        let Range { start, end } = wanted.within(size);
        if start >= end {
            let error =
                HttpError::new(StatusCode::RANGE_NOT_SATISFIABLE, "the range is past the end");
            return Ok(
                ([(header::CONTENT_RANGE, format!("bytes */{size}"))], error).into_response()
            );
        }
        (read.offset, read.length) = (start, Some(end - start));
        headers.push((header::CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1)));
    }
    let range_length = read.length;
    let mut chunks = guest.files().read(read).await.map_err(HttpError::from_guest)?.into_inner();

    // Files of /proc and /sys misstate their size, so a small file is measured by reading it.
    let (mut head, mut stated, mut ended) = (Vec::new(), None, false);
    while !ended && head.len() < CHUNK_BYTES {
        match chunks.message().await.map_err(HttpError::from_guest)? {
            Some(chunk) => {
                stated = stated.or(chunk.info.map(|info| range_length.unwrap_or(info.size)));
                head.extend_from_slice(&chunk.data);
            }
            None => ended = true,
        }
    }
    let seen = head.len() as u64;
    let length = if ended { Some(seen) } else { stated.filter(|stated| *stated >= seen) };
    let rest = chunks.map_ok(|chunk| chunk.data).map_err(io::Error::other);
    let data = stream::iter([Ok(head.into())]).chain(rest);

    // Clients list several encodings by default, and gzip alone when their user asked for it.
    let gzip = wire::header(&asked, header::ACCEPT_ENCODING) == Some("gzip");
    let body = if gzip && range_length.is_none() {
        headers.push((header::CONTENT_ENCODING, "gzip".into()));
        let encoder = GzipEncoder::with_quality(StreamReader::new(data), Level::Fastest);
        Body::from_stream(ReaderStream::with_capacity(encoder, CHUNK_BYTES))
    } else {
        headers.extend(length.map(|length| (header::CONTENT_LENGTH, length.to_string())));
        // A file that grows meanwhile is cut at the length that was promised.
        let mut left = length.unwrap_or(u64::MAX);
        Body::from_stream(data.map_ok(move |mut data: bytes::Bytes| {
            data.truncate(left.try_into().unwrap_or(usize::MAX));
            left -= data.len() as u64;
            data
        }))
    };
    let status = if range_length.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    Ok((status, AppendHeaders(headers), body).into_response())
}

/// One range of bytes. HTTP lets a server answer any other `Range` with the whole file.
enum Wanted {
    From { first: u64, last: u64 },
    Last(u64),
}

impl Wanted {
    fn parse(header: &str) -> Option<Self> {
        match header.strip_prefix("bytes=")?.split_once('-')? {
            ("", count) => Some(Self::Last(count.parse().ok()?)),
            (first, "") => Some(Self::From { first: first.parse().ok()?, last: u64::MAX }),
            (first, last) => {
                Some(Self::From { first: first.parse().ok()?, last: last.parse().ok()? })
            }
        }
    }

    fn within(self, size: u64) -> Range<u64> {
        match self {
            Self::From { first, last } => first..last.saturating_add(1).min(size),
            Self::Last(count) => size.saturating_sub(count)..size,
        }
    }
}
