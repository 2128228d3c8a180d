//! Layer storage in a directory, which several machines may share: one file a layer, written under
//! a random name in `partial/`, synced, and renamed.

use std::{
    fs,
    io::{self, ErrorKind, SeekFrom, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use coppice_proto::{CHUNK_BYTES, Reason, Replies, ids};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tempfile::NamedTempFile;
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt},
};
use tokio_util::io::ReaderStream;
use tonic::{Result, Status};

use crate::bucket::{Bucket, MARKER};

const PARTIAL: &str = "partial";

#[derive(Clone)]
pub struct Directory(PathBuf);

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path.join(PARTIAL))?;
        Ok(Self(path.into()))
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let directory = self.clone();
        let done = tokio::task::spawn_blocking(move || work(directory)).await;
        done.unwrap_or_else(|error| Err(error.into())).map_err(failure)
    }

    /// A file that vanishes unless it is persisted.
    fn begin(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().rand_bytes(20).tempfile_in(self.0.join(PARTIAL))
    }

    fn sync(&self) -> io::Result<()> {
        fs::File::open(&self.0)?.sync_all()
    }

    /// A filesystem that is not mounted has no files either, and that is an outage.
    fn found<T>(&self, result: io::Result<T>) -> io::Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::metadata(self.0.join(PARTIAL)).map(|_| None)
            }
            result => result.map(Some),
        }
    }
}

#[tonic::async_trait]
impl Bucket for Directory {
    async fn write(&self, id: &str, _: u64, mut data: Replies<Bytes>) -> Result<()> {
        let (file, partial) = self.blocking(|it| it.begin()).await?.into_parts();
        let mut file = File::from_std(file);
        while let Some(data) = data.try_next().await? {
            file.write_all(&data).await.map_err(failure)?;
        }
        // Only a flush reports that the last write failed.
        file.flush().await.map_err(failure)?;
        file.sync_all().await.map_err(failure)?;
        let path = self.0.join(id);
        self.blocking(move |it| partial.persist(path).map_err(Into::into).and_then(|()| it.sync()))
            .await
    }

    async fn read(
        &self,
        id: &str,
        offset: u64,
        length: u64,
    ) -> Result<Option<(u64, Replies<Bytes>)>> {
        let path = self.0.join(id);
        let opened = self.blocking(move |it| it.found(fs::File::open(path))).await?;
        let Some(mut file) = opened.map(File::from_std) else { return Ok(None) };
        let size = file.metadata().await.map_err(failure)?.len();
        file.seek(SeekFrom::Start(offset.min(size))).await.map_err(failure)?;
        let chunks = ReaderStream::with_capacity(file.take(length), CHUNK_BYTES);
        Ok(Some((size, chunks.map_err(failure).boxed())))
    }

    async fn contains(&self, id: &str) -> Result<bool> {
        let path = self.0.join(id);
        // Its writer may have died between the rename and the sync.
        self.blocking(move |it| match it.found(fs::metadata(path))? {
            Some(_) => it.sync().map(|()| true),
            None => Ok(false),
        })
        .await
    }

    async fn remove(&self, id: &str) -> Result<()> {
        let path = self.0.join(id);
        self.blocking(move |it| it.found(fs::remove_file(path))).await.map(drop)
    }

    fn list(&self) -> BoxStream<'_, Result<String>> {
        Box::pin(async_stream::try_stream! {
            let mut entries = tokio::fs::read_dir(&self.0).await.map_err(failure)?;
            while let Some(entry) = entries.next_entry().await.map_err(failure)? {
                if let Some(id) = entry.file_name().into_string().ok().filter(|it| ids::is_layer(it)) {
                    yield id;
                }
            }
        })
    }

    async fn drop_abandoned(&self, age: Duration) -> Result<()> {
        self.blocking(move |it| {
            for entry in fs::read_dir(it.0.join(PARTIAL))? {
                let path = entry?.path();
                let written = it.found(fs::metadata(&path).and_then(|file| file.modified()))?;
                if written.is_some_and(|at| at.elapsed().is_ok_and(|since| since >= age)) {
                    it.found(fs::remove_file(path))?;
                }
            }
            Ok(())
        })
        .await
    }

    async fn marker(&self) -> Result<Option<String>> {
        self.blocking(|it| it.found(fs::read_to_string(it.0.join(MARKER)))).await
    }

    async fn mark(&self, marker: &str) -> Result<()> {
        let marker = marker.to_owned();
        self.blocking(move |it| {
            let mut file = it.begin()?;
            file.write_all(marker.as_bytes())?;
            file.as_file().sync_all()?;
            match file.persist_noclobber(it.0.join(MARKER)) {
                Err(refused) if refused.error.kind() != ErrorKind::AlreadyExists => {
                    Err(refused.error)
                }
                _ => it.sync(),
            }
        })
        .await
    }
}

fn failure(error: io::Error) -> Status {
    Reason::Unavailable.error(format!("layer storage's directory: {error}"))
}
