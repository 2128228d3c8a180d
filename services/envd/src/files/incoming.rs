//! Tars that arrive as a stream, and are unpacked on a pool thread as they come.

use std::{fs, io, mem};

use bytes::Bytes;
use coppice_proto::v1::{CopyRequest, WriteArchiveRequest};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::{Result, Streaming};

use super::{FileService, copy, paths::Caller};
use crate::{
    errors::{Explain, invalid},
    unpack::{Kind, unpack},
};

/// Each holds a pool thread, so slow senders must not get them all.
pub const MAX_TARS: usize = 8;

impl FileService {
    pub(super) async fn copy_in(&self, mut messages: Streaming<CopyRequest>) -> Result<()> {
        let mut first = messages.message().await?.ok_or_else(|| invalid("the stream is empty"))?;
        let rest = messages.map_ok(|message| message.data).map_err(io::Error::other);
        let tar = reader(mem::take(&mut first.data), rest);
        let _turn = self.tars.acquire().await;
        self.as_user(first.user.clone(), move |caller| copy::copy(caller, &first, tar)).await
    }

    pub(super) async fn unpack_in(
        &self,
        mut messages: Streaming<WriteArchiveRequest>,
    ) -> Result<()> {
        let first = messages.message().await?.ok_or_else(|| invalid("the stream is empty"))?;
        let WriteArchiveRequest { path, user, keep_owners, data, mut finish, .. } = first;
        let rest = async_stream::try_stream! {
            while !finish {
                let message = messages.message().await.map_err(io::Error::other)?;
                let message = message.ok_or(io::Error::other("it ended without `finish`"))?;
                finish = message.finish;
                yield message.data;
            }
        };
        let tar = reader(data, rest);
        let work = move |caller: Caller| {
            let directory = caller.resolve(&path)?;
            caller.make_parents(&directory)?;
            caller.make_directory(&directory)?;
            let kind = Kind::Files { user: (caller.user.uid, caller.user.gid), keep_owners };
            unpack(tar, &fs::canonicalize(&directory).at(&directory)?, kind)
        };
        let _turn = self.tars.acquire().await;
        self.as_user(user, work).await
    }
}

fn reader(
    first: Bytes,
    rest: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> impl io::Read + Send + 'static {
    SyncIoBridge::new(StreamReader::new(stream::iter([Ok(first)]).chain(rest).fuse().boxed()))
}
