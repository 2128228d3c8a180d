//! Layer storage in an S3 bucket: `PREFIX/layers/ID` for each layer, and the marker beside `layers/`.

mod config;
mod errors;
mod upload;

use std::time::{Duration, SystemTime};

use aws_sdk_s3::{Client, operation::get_object::GetObjectError, primitives::ByteStream};
use bytes::Bytes;
use coppice_proto::{Replies, ids};
use coppice_snapshotd::{Bucket, MARKER};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tonic::Result;

pub use crate::config::Config;
use crate::{
    errors::{broken, failure, has_status, unavailable},
    upload::Uploads,
};

const NOT_FOUND: u16 = 404;
const PRECONDITION_FAILED: u16 = 412;
const RANGE_NOT_SATISFIABLE: u16 = 416;
const MAX_MARKER_BYTES: u64 = 1024;

pub struct S3 {
    client: Client,
    bucket: String,
    /// Empty, or ends in a slash.
    prefix: String,
    timeout: Duration,
    uploads: Uploads,
}

/// Checks the configuration. The server is first called by `coppice_snapshotd::start`.
pub async fn connect(config: &Config) -> Result<S3> {
    let folders = config.prefix.split('/').filter(|it| !it.is_empty());
    Ok(S3 {
        client: config.client()?,
        bucket: config.bucket.clone(),
        prefix: folders.flat_map(|folder| [folder, "/"]).collect(),
        timeout: config.timeout(),
        uploads: Uploads::default(),
    })
}

impl S3 {
    fn key(&self, id: &str) -> String {
        format!("{}layers/{id}", self.prefix)
    }

    fn id_in<'a>(&self, key: Option<&'a str>) -> Option<&'a str> {
        key?.strip_prefix(&self.key("")).filter(|id| ids::is_layer(id))
    }

    async fn size(&self, key: &str) -> Result<Option<u64>> {
        match self.client.head_object().bucket(&self.bucket).key(key).send().await {
            Ok(head) => Ok(Some(head.content_length.unwrap_or(0) as u64)),
            Err(error) if has_status(&error, NOT_FOUND) => Ok(None),
            Err(error) => Err(failure(error)),
        }
    }

    async fn get(
        &self,
        key: &str,
        offset: u64,
        length: u64,
    ) -> Result<Option<(u64, Replies<Bytes>)>> {
        let nothing =
            async || Ok(self.size(key).await?.map(|size| (size, stream::empty().boxed())));
        let end = offset.saturating_add(length).min(i64::MAX as u64);
        if offset >= end {
            return nothing().await;
        }
        let request = self.client.get_object().bucket(&self.bucket).key(key);
        let object = match request.range(format!("bytes={offset}-{}", end - 1)).send().await {
            Ok(object) => object,
            // Not any 404: a missing bucket, or a proxy's, is an outage and no lost layer.
            Err(error) if error.as_service_error().is_some_and(GetObjectError::is_no_such_key) => {
                return Ok(None);
            }
            Err(error) if has_status(&error, RANGE_NOT_SATISFIABLE) => return nothing().await,
            Err(error) => return Err(failure(error)),
        };
        let size = match (&object.content_range, object.content_length) {
            (Some(range), _) => range
                .strip_prefix(&format!("bytes {offset}-"))
                .and_then(|rest| rest.split_once('/')?.1.parse().ok()),
            (None, whole) => whole.map(|it| it as u64).filter(|&it| offset == 0 && it <= length),
        };
        let size = size.ok_or_else(|| unavailable("it sent another range than was asked for"))?;
        let data = stream::try_unfold(object.body, |mut body| async move {
            Ok(body.try_next().await.map_err(|error| broken(&error))?.map(|data| (data, body)))
        });
        Ok(Some((size, data.boxed())))
    }
}

#[tonic::async_trait]
impl Bucket for S3 {
    async fn write(&self, id: &str, size: u64, data: Replies<Bytes>) -> Result<()> {
        self.upload(self.key(id), size, data).await
    }

    async fn read(
        &self,
        id: &str,
        offset: u64,
        length: u64,
    ) -> Result<Option<(u64, Replies<Bytes>)>> {
        self.get(&self.key(id), offset, length).await
    }

    async fn contains(&self, id: &str) -> Result<bool> {
        Ok(self.size(&self.key(id)).await?.is_some())
    }

    async fn remove(&self, id: &str) -> Result<()> {
        match self.client.delete_object().bucket(&self.bucket).key(self.key(id)).send().await {
            Err(error) if !has_status(&error, NOT_FOUND) => Err(failure(error)),
            _ => Ok(()),
        }
    }

    fn list(&self) -> BoxStream<'_, Result<String>> {
        let request = self.client.list_objects_v2().bucket(&self.bucket).prefix(self.key(""));
        let mut pages = request.into_paginator().send();
        Box::pin(async_stream::try_stream! {
            while let Some(page) = pages.try_next().await.map_err(failure)? {
                for id in page.contents().iter().filter_map(|object| self.id_in(object.key())) {
                    yield id.to_owned();
                }
            }
        })
    }

    async fn drop_abandoned(&self, age: Duration) -> Result<()> {
        // With no prefix, since MinIO takes one for a whole key.
        let mut request = self.client.list_multipart_uploads().bucket(&self.bucket);
        loop {
            let page = request.clone().send().await.map_err(failure)?;
            for upload in page.uploads() {
                let began = upload.initiated.and_then(|it| SystemTime::try_from(it).ok());
                let is_old = began.is_some_and(|at| at.elapsed().is_ok_and(|since| since >= age));
                if let Some(id) = self.id_in(upload.key()).filter(|_| is_old) {
                    self.abort(self.key(id), upload.upload_id.clone()).await?;
                }
            }
            if page.is_truncated != Some(true) || page.uploads().is_empty() {
                return Ok(());
            }
            request = request
                .set_key_marker(page.next_key_marker)
                .set_upload_id_marker(page.next_upload_id_marker);
        }
    }

    async fn marker(&self) -> Result<Option<String>> {
        let key = format!("{}{MARKER}", self.prefix);
        let Some((_, data)) = self.get(&key, 0, MAX_MARKER_BYTES).await? else { return Ok(None) };
        let whole = tokio::time::timeout(self.timeout, data.try_collect::<Vec<_>>()).await;
        Ok(Some(String::from_utf8_lossy(&whole.map_err(|late| broken(&late))??.concat()).into()))
    }

    async fn mark(&self, marker: &str) -> Result<()> {
        let request = self.client.put_object().bucket(&self.bucket).if_none_match("*");
        let body = ByteStream::from(marker.as_bytes().to_vec());
        match request.key(format!("{}{MARKER}", self.prefix)).body(body).send().await {
            Err(error) if !has_status(&error, PRECONDITION_FAILED) => Err(failure(error)),
            _ => Ok(()),
        }
    }
}
