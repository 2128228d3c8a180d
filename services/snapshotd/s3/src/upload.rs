//! Writes an object as its data arrives. Each part waits in memory, so that it can be sent again.

use std::{sync::Arc, time::Duration};

use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use bytes::Bytes;
use coppice_proto::{OrInternal, Reason, Replies};
use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture};
use tokio::{runtime::Handle, sync::Semaphore, task::JoinSet, time::timeout};
use tonic::Result;

use crate::{
    NOT_FOUND, S3,
    config::within,
    errors::{failure, has_status, unavailable},
};

const PART_BYTES: u64 = 8 << 20;
/// S3's limit.
const MAX_PARTS: u64 = 10_000;
const MAX_LAYER_BYTES: u64 = 1 << 40;
/// Each fills one part at a time.
const UPLOADS: usize = 64;
const TURN_WITHIN: Duration = Duration::from_secs(60);
/// For the full parts of all uploads together.
const SENDING_BYTES: usize = 128 << 20;
const PARTS_AT_ONCE: usize = 4;
const SLOWEST_BYTES_A_SECOND: u64 = 256 << 10;

pub struct Uploads {
    turns: Semaphore,
    sending: Arc<Semaphore>,
}

impl Default for Uploads {
    fn default() -> Self {
        Self { turns: Semaphore::new(UPLOADS), sending: Arc::new(Semaphore::new(SENDING_BYTES)) }
    }
}

impl S3 {
    pub(crate) async fn upload(&self, key: String, size: u64, data: Replies<Bytes>) -> Result<()> {
        if size > MAX_LAYER_BYTES {
            return Err(Reason::ImpossibleSize.error("a layer in S3 has at most 1 TiB"));
        }
        let turn = timeout(TURN_WITHIN, self.uploads.turns.acquire()).await;
        let _turn = turn.map_err(|_| unavailable("too many uploads are waiting for it"))?;
        let mut parts = Parts { data: data.fuse().boxed(), held: Bytes::new() };
        if size > PART_BYTES {
            return self.upload_parts(key, size, parts).await;
        }
        // One byte more, so that it reads through the stream's end.
        let body = parts.next(size + 1).await?;
        let request = self.client.put_object().bucket(&self.bucket).key(key).body(body.into());
        request.customize().config_override(self.time_for(size)).send().await.map_err(failure)?;
        Ok(())
    }

    async fn upload_parts(&self, key: String, size: u64, mut parts: Parts) -> Result<()> {
        let Self { client, bucket, .. } = self;
        let begun = client.create_multipart_upload().bucket(bucket).key(&key).send().await;
        let upload_id = begun.map_err(failure)?.upload_id;
        let mut unfinished = Unfinished(Some(self.abort(key.clone(), upload_id.clone())));

        let part_bytes = PART_BYTES.max(size.div_ceil(MAX_PARTS));
        let (mut sending, mut sent) = (JoinSet::new(), Vec::new());
        for number in 1.. {
            let body = parts.next(part_bytes).await?;
            let most = if body.is_empty() { 1 } else { PARTS_AT_ONCE };
            while sending.len() >= most
                && let Some(done) = sending.join_next().await
            {
                sent.push(done.or_internal("sending a part")??);
            }
            if body.is_empty() {
                break;
            }
            let room = self.uploads.sending.clone().acquire_many_owned(body.len() as u32).await;
            let request = client.upload_part().bucket(bucket).key(&key);
            let request =
                request.set_upload_id(upload_id.clone()).part_number(number).body(body.into());
            let request = request.customize().config_override(self.time_for(part_bytes));
            sending.spawn(async move {
                let _room = room;
                let tag = request.send().await.map_err(failure)?.e_tag;
                Result::<_>::Ok(CompletedPart::builder().part_number(number).set_e_tag(tag).build())
            });
        }

        sent.sort_by_key(|part| part.part_number);
        let whole = CompletedMultipartUpload::builder().set_parts(Some(sent)).build();
        let request = client.complete_multipart_upload().bucket(bucket).key(&key);
        let request = request.set_upload_id(upload_id).multipart_upload(whole).customize();
        match request.config_override(self.time_for(part_bytes * 4)).send().await {
            Ok(_) => {}
            // An earlier try went through, and its answer was lost.
            Err(error) if has_status(&error, NOT_FOUND) && self.size(&key).await? == Some(size) => {
            }
            Err(error) => return Err(failure(error)),
        }
        unfinished.0 = None;
        Ok(())
    }

    pub(crate) fn abort(&self, key: String, upload_id: Option<String>) -> Abort {
        let request = self.client.abort_multipart_upload().bucket(&self.bucket).key(key);
        async move {
            match request.set_upload_id(upload_id).send().await {
                Err(error) if !has_status(&error, NOT_FOUND) => Err(failure(error)),
                _ => Ok(()),
            }
        }
        .boxed()
    }

    fn time_for(&self, bytes: u64) -> aws_sdk_s3::config::Builder {
        let limit = self.timeout + Duration::from_secs(bytes / SLOWEST_BYTES_A_SECOND);
        aws_sdk_s3::config::Builder::default().timeout_config(within(limit))
    }
}

type Abort = BoxFuture<'static, Result<()>>;

/// Aborts an upload that fails or is cancelled. S3 would keep its parts, and charge for them.
struct Unfinished(Option<Abort>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let (Some(abort), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(abort.map(|aborted| {
                aborted
                    .inspect_err(|error| tracing::warn!("aborting an upload: {}", error.message()))
            }));
        }
    }
}

struct Parts {
    data: Replies<Bytes>,
    /// What was left of the last chunk.
    held: Bytes,
}

impl Parts {
    /// Shorter than `length` only at the end.
    async fn next(&mut self, length: u64) -> Result<Vec<u8>> {
        let length = length as usize;
        let mut part = Vec::with_capacity(length);
        loop {
            part.extend_from_slice(&self.held.split_to(self.held.len().min(length - part.len())));
            if part.len() == length {
                return Ok(part);
            }
            let Some(chunk) = self.data.try_next().await? else { return Ok(part) };
            self.held = chunk;
        }
    }
}
