//! One path of a graft: read from one guest, and replaced in another.

use std::{future::ready, ops::Range};

use bytes::Bytes;
use coppice_proto::{
    Link, OrInternal, Reason, Replies, ids,
    v1::{FileInfo, MoveRequest, PathRequest, WriteArchiveRequest, files_client::FilesClient},
};
use futures::{FutureExt, StreamExt, stream};
use tonic::Result;

use super::{paths, spool::Spool};
use crate::limits::MAX_NAME_BYTES;

const ROOT: &str = "0";

/// One sandbox's files, as root.
pub struct Files {
    client: FilesClient<Link>,
    sandbox_id: String,
}

pub struct Archive {
    /// In the spool.
    bytes: Range<u64>,
    /// Set if it holds a directory's contents, which say nothing of the directory itself.
    directory: Option<Directory>,
}

struct Directory {
    /// `user:group`.
    owner: String,
    mode: u32,
    modified: u64,
}

impl Files {
    pub fn new(link: Link, sandbox_id: &str) -> Self {
        Self { client: FilesClient::new(link), sandbox_id: sandbox_id.into() }
    }

    pub async fn stat(&mut self, path: &str) -> Result<FileInfo> {
        Ok(self.client.stat(self.at(path)).await?.into_inner())
    }

    pub async fn read(&mut self, path: &str, spool: &mut Spool) -> Result<Archive> {
        let mut chunks = self.client.read_archive(self.at(path)).await?.into_inner();
        let (start, mut is_directory) = (spool.len(), None);
        while let Some(chunk) = chunks.message().await? {
            is_directory.get_or_insert(chunk.directory);
            spool.append(chunk.data).await?;
        }
        let info = if is_directory == Some(true) { Some(self.stat(path).await?) } else { None };
        let directory = info.map(|FileInfo { owner, group, mode, modified_at, .. }| Directory {
            owner: format!("{owner:.MAX_NAME_BYTES$}:{group:.MAX_NAME_BYTES$}"),
            mode: mode & 0o7777,
            modified: modified_at.and_then(|it| it.seconds.try_into().ok()).unwrap_or(0),
        });
        Ok(Archive { bytes: start..spool.len(), directory })
    }

    pub async fn replace(
        &mut self,
        path: &str,
        new: Option<&Archive>,
        spool: &Spool,
    ) -> Result<()> {
        self.client.remove(self.at(path)).await?;
        let Some(archive) = new else { return Ok(()) };
        let tar = spool.read(archive.bytes.clone()).boxed();
        if let Some(directory) = &archive.directory {
            self.make_directory(path, directory).await?;
            return self.unpack(path, None, tar).await;
        }
        // Unpacked beside its neighbours, a reply that holds other names would replace them.
        let (parent, name) = paths::split(path);
        let staging = format!("{parent}/.graft-{}", ids::random());
        self.unpack(&staging, None, tar).await?;
        let PathRequest { sandbox_id, path: source, user } = self.at(&format!("{staging}/{name}"));
        self.client
            .r#move(MoveRequest { sandbox_id, source, destination: path.into(), user })
            .await?;
        self.client.remove(self.at(&staging)).await.map(drop)
    }

    /// Through a tar of our own, with one entry.
    async fn make_directory(&mut self, path: &str, directory: &Directory) -> Result<()> {
        let (parent, name) = paths::split(path);
        let parent = format!("{parent}/");
        // Missing parents are root's, whoever the other guest says owns the directory.
        match self.client.make_directory(self.at(&parent)).await {
            Err(error) if Reason::of(&error) != Some(Reason::FileExists) => return Err(error),
            _ => {}
        }
        let tar = directory.tar(name).or_internal("describing a directory")?;
        let tar = || stream::iter([Ok(tar.clone())]).boxed();
        match self.unpack(&parent, Some(&directory.owner), tar()).await {
            Err(error) if Reason::of(&error) == Some(Reason::UserNotFound) => {
                self.unpack(&parent, Some(ROOT), tar()).await
            }
            made => made,
        }
    }

    /// Without an `owner`, the tar's own are kept.
    async fn unpack(
        &mut self,
        directory: &str,
        owner: Option<&str>,
        tar: Replies<Bytes>,
    ) -> Result<()> {
        let first = WriteArchiveRequest {
            sandbox_id: self.sandbox_id.clone(),
            path: directory.into(),
            user: owner.unwrap_or(ROOT).into(),
            keep_owners: owner.is_none(),
            ..WriteArchiveRequest::default()
        };
        let data = tar.map(|data| data.map(|data| WriteArchiveRequest { data, ..<_>::default() }));
        let last = WriteArchiveRequest { finish: true, ..<_>::default() };
        // After a read error there is no `finish`, which the guest refuses.
        let parts = stream::iter([Ok(first)]).chain(data).chain(stream::iter([Ok(last)]));
        let parts = parts.scan((), |(), part| ready(part.ok())).boxed();
        // Boxed, as the compiler cannot otherwise see that this call is `Send`.
        self.client.write_archive(parts).boxed().await.map(drop)
    }

    fn at(&self, path: &str) -> PathRequest {
        PathRequest { sandbox_id: self.sandbox_id.clone(), path: path.into(), user: ROOT.into() }
    }
}

impl Directory {
    fn tar(&self, name: &str) -> std::io::Result<Bytes> {
        let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_entry_type(tar::EntryType::Directory);
        header.set_mode(self.mode);
        header.set_mtime(self.modified);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        tar.append_data(&mut header, name, std::io::empty())?;
        tar.into_inner().map(Bytes::from)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use http_body_util::{BodyExt, Full};
    use parking_lot::Mutex;
    use prost::Message;
    use tonic::body::Body;

    use super::*;
    use crate::graft::SpoolBudget;

    #[tokio::test]
    async fn a_reply_that_claims_to_be_a_file_is_unpacked_apart_and_only_its_name_is_kept() {
        let heard = Arc::new(Mutex::new(Vec::new()));
        let calls = heard.clone();
        let child = tower::service_fn(move |request: http::Request<Body>| {
            let calls = calls.clone();
            async move {
                let method = request.uri().path().rsplit('/').next().unwrap().to_owned();
                let sent = request.into_body().collect().await?.to_bytes();
                // Each request has this shape, in which a move's `user` is its destination.
                let length = u32::from_be_bytes(sent[1..5].try_into().unwrap()) as usize;
                let first = PathRequest::decode(&sent[5..5 + length]).unwrap();
                let destination = if method == "Move" { first.user.as_str() } else { "" };
                let call = format!("{method} {} {destination}", first.path);
                calls.lock().push(call.trim_end().to_owned());
                let empty_message = Full::new(Bytes::from_static(&[0; 5]));
                let ok = http::HeaderMap::from_iter([(tonic::Status::GRPC_STATUS, 0.into())]);
                let body = Body::new(empty_message.with_trailers(ready(Some(Ok(ok)))));
                Result::<_>::Ok(http::Response::new(body))
            }
        });
        let mut spool = Spool::new(&SpoolBudget::default()).await.unwrap();
        spool.append("any names at all".into()).await.unwrap();
        let archive = Archive { bytes: 0..spool.len(), directory: None };
        let mut files = Files::new(Link::new(child), "child");
        files.replace("/task/answer", Some(&archive), &spool).await.unwrap();

        let heard = heard.lock();
        let staging = heard[1].strip_prefix("WriteArchive ").unwrap();
        assert!(staging.starts_with("/task/.graft-"), "{staging}");
        let rest = [format!("Move {staging}/answer /task/answer"), format!("Remove {staging}")];
        assert_eq!((heard[0].as_str(), &heard[2..]), ("Remove /task/answer", &rest[..]));
    }
}
