//! The guest's files. Calls act as root, and their user only owns what they create.

mod archive;
mod collector;
mod copy;
mod incoming;
mod info;
mod list;
pub mod paths;
mod read;
mod watch;
mod write;

use std::{fs, mem, sync::Arc};

use coppice_proto::{
    Reason, Replies,
    v1::{
        self, ArchiveChunk, CopyRequest, CopyResponse, CreateWatchRequest, FileChunk, FileInfo,
        ListFilesRequest, ListFilesResponse, MoveRequest, PathRequest, ReadFileRequest,
        ReadWatchRequest, ReadWatchResponse, RemoveResponse, RemoveWatchRequest,
        WriteArchiveRequest, WriteFileRequest, files_server::Files,
    },
};
use tokio::sync::Semaphore;
use tonic::{Request, Response, Result, Streaming};

use self::{
    archive::Packer,
    list::Listing,
    paths::Caller,
    read::Download,
    watch::{Watch, Watches},
    write::Upload,
};
use crate::{
    blocking,
    errors::{Explain, invalid},
    server::Guest,
};

/// How much of an upload gathers in memory before it goes to the disk.
const GATHER_BYTES: usize = 512 << 10;
const GATHER_CHUNKS: usize = 1024;

pub struct FileService {
    guest: Arc<Guest>,
    watches: Watches,
    tars: Semaphore,
}

/// The source of a streamed reply. Each batch may wait for the disk.
trait Batches: Send + 'static {
    type Batch: Send + 'static;

    /// Also says whether more may follow.
    fn next_batch(&mut self) -> Result<(Self::Batch, bool)>;
}

impl FileService {
    pub fn new(guest: Arc<Guest>) -> Self {
        Self { guest, watches: Watches::default(), tars: Semaphore::new(incoming::MAX_TARS) }
    }

    async fn as_user<T: Send + 'static>(
        &self,
        user: String,
        work: impl FnOnce(Caller) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let identity = self.guest.identity.get();
        blocking(move || work(Caller::new(&identity, &user)?)).await
    }

    /// A reply that nobody reads holds no thread.
    async fn stream<B: Batches>(
        &self,
        user: String,
        open: impl FnOnce(Caller) -> Result<B> + Send + 'static,
    ) -> Result<Response<Replies<B::Batch>>> {
        let step = |mut source: B| Ok((source.next_batch()?, source));
        let mut next = self.as_user(user, move |caller| step(open(caller)?)).await?;
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            loop {
                let ((batch, more), source) = next;
                yield batch;
                if !more {
                    break;
                }
                next = blocking(move || step(source)).await?;
            }
        })))
    }
}

#[tonic::async_trait]
impl Files for FileService {
    type ReadStream = Replies<FileChunk>;
    type ReadArchiveStream = Replies<ArchiveChunk>;
    type ListStream = Replies<ListFilesResponse>;

    async fn read(&self, request: Request<ReadFileRequest>) -> Result<Response<Self::ReadStream>> {
        let request = request.into_inner();
        self.stream(request.user.clone(), move |caller| Download::open(&caller, &request)).await
    }

    async fn write(
        &self,
        request: Request<Streaming<WriteFileRequest>>,
    ) -> Result<Response<FileInfo>> {
        let mut messages = request.into_inner();
        let unfinished = || invalid("the upload ended without `finish`, so nothing was written");
        let mut first = messages.message().await?.ok_or_else(unfinished)?;
        let (mut chunks, mut finish) = (vec![mem::take(&mut first.data)], first.finish);
        let mut gathered = chunks[0].len();
        let mut upload =
            self.as_user(first.user.clone(), |caller| Upload::new(caller, first)).await?;
        while !finish {
            if gathered >= GATHER_BYTES || chunks.len() >= GATHER_CHUNKS {
                let full = mem::take(&mut chunks);
                upload = blocking(move || upload.stage(&full).map(|()| upload)).await?;
                gathered = 0;
            }
            let message = messages.message().await?.ok_or_else(unfinished)?;
            gathered += message.data.len();
            finish = message.finish;
            chunks.push(message.data);
        }
        blocking(move || upload.finish(&chunks)).await.map(Response::new)
    }

    async fn copy(
        &self,
        request: Request<Streaming<CopyRequest>>,
    ) -> Result<Response<CopyResponse>> {
        self.copy_in(request.into_inner()).await?;
        Ok(Response::new(CopyResponse {}))
    }

    async fn read_archive(
        &self,
        request: Request<PathRequest>,
    ) -> Result<Response<Self::ReadArchiveStream>> {
        let PathRequest { path, user, .. } = request.into_inner();
        self.stream(user, move |caller| Packer::open(caller.resolve(&path)?)).await
    }

    async fn write_archive(
        &self,
        request: Request<Streaming<WriteArchiveRequest>>,
    ) -> Result<Response<CopyResponse>> {
        self.unpack_in(request.into_inner()).await?;
        Ok(Response::new(CopyResponse {}))
    }

    async fn stat(&self, request: Request<PathRequest>) -> Result<Response<FileInfo>> {
        let PathRequest { path, user, .. } = request.into_inner();
        let stat = move |caller: Caller| info::describe(&caller.resolve(&path)?, &caller.accounts);
        self.as_user(user, stat).await.map(Response::new)
    }

    async fn make_directory(&self, request: Request<PathRequest>) -> Result<Response<FileInfo>> {
        let PathRequest { path, user, .. } = request.into_inner();
        self.as_user(user, move |caller| make_directory(&caller, &path)).await.map(Response::new)
    }

    async fn list(&self, request: Request<ListFilesRequest>) -> Result<Response<Self::ListStream>> {
        let request = request.into_inner();
        self.stream(request.user.clone(), move |caller| Listing::open(caller, &request)).await
    }

    async fn r#move(&self, request: Request<MoveRequest>) -> Result<Response<FileInfo>> {
        let MoveRequest { source, destination, user, .. } = request.into_inner();
        self.as_user(user, move |caller| rename(&caller, &source, &destination))
            .await
            .map(Response::new)
    }

    async fn remove(&self, request: Request<PathRequest>) -> Result<Response<RemoveResponse>> {
        let PathRequest { path, user, .. } = request.into_inner();
        self.as_user(user, move |caller| remove(&caller, &path)).await?;
        Ok(Response::new(RemoveResponse {}))
    }

    async fn create_watch(
        &self,
        request: Request<CreateWatchRequest>,
    ) -> Result<Response<v1::Watch>> {
        let request = request.into_inner();
        let watch =
            self.as_user(request.user.clone(), move |caller| Watch::new(caller, &request)).await?;
        Ok(Response::new(v1::Watch { id: self.watches.add(watch)? }))
    }

    async fn read_watch(
        &self,
        request: Request<ReadWatchRequest>,
    ) -> Result<Response<ReadWatchResponse>> {
        let request = request.into_inner();
        self.watches.read(&request.watch_id, request.wait).await.map(Response::new)
    }

    async fn remove_watch(
        &self,
        request: Request<RemoveWatchRequest>,
    ) -> Result<Response<RemoveResponse>> {
        self.watches.remove(&request.get_ref().watch_id)?;
        Ok(Response::new(RemoveResponse {}))
    }
}

fn make_directory(caller: &Caller, path: &str) -> Result<FileInfo> {
    let path = caller.resolve(path)?;
    caller.make_parents(&path)?;
    if !caller.make_directory(&path)? {
        return Err(Reason::FileExists.error(format!("the directory {} exists", path.display())));
    }
    info::describe(&path, &caller.accounts)
}

fn rename(caller: &Caller, source: &str, destination: &str) -> Result<FileInfo> {
    let (source, destination) = (caller.resolve_named(source)?, caller.resolve_named(destination)?);
    info::found(fs::symlink_metadata(&source), &source)?;
    caller.make_parents(&destination)?;
    fs::rename(&source, &destination).or_status(format_args!(
        "moving {} to {}",
        source.display(),
        destination.display()
    ))?;
    info::describe(&destination, &caller.accounts)
}

fn remove(caller: &Caller, path: &str) -> Result<()> {
    let path = caller.resolve_named(path)?;
    if path.parent().is_none() {
        return Err(Reason::GuestRefused.error("the root directory cannot be removed"));
    }
    let removed = fs::symlink_metadata(&path).and_then(|old| {
        if old.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }
    });
    match info::found(removed, &path) {
        Err(error) if Reason::of(&error) == Some(Reason::FileNotFound) => Ok(()),
        result => result,
    }
}
