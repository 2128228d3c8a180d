//! Directories in and out of a sandbox, as tar streams. The guest needs no `tar`.

use std::{
    io, mem,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use coppice_proto::CHUNK_BYTES;
use futures::{TryFutureExt, stream};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex},
    task::spawn_blocking,
};
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::Streaming;

use crate::{
    Error, Result, Sandbox, Unpacking,
    retry::{Repeat, rpc},
    upload, v1,
};

impl Sandbox {
    /// Merges a local directory's contents into `path`, with their modes and links.
    pub async fn upload_directory(&self, local: impl AsRef<Path>, path: &str) -> Result<()> {
        let header = v1::WriteArchiveRequest { path: path.into(), ..<_>::default() };
        self.upload_directory_with(local, header).await
    }

    /// `header` gives the path and the owner.
    pub async fn upload_directory_with(
        &self,
        local: impl AsRef<Path>,
        header: v1::WriteArchiveRequest,
    ) -> Result<()> {
        let local = local.as_ref();
        let attempt = || self.write_archive(header.clone(), Box::pin(pack(local.into())));
        self.client.retry(Repeat::Safe, attempt).await
    }

    /// Unpacks a tar, plain or gzipped, into the directory that `header` names.
    pub async fn write_archive(
        &self,
        mut header: v1::WriteArchiveRequest,
        tar: impl AsyncRead + Unpin,
    ) -> Result<()> {
        header.sandbox_id = self.id.clone();
        let message =
            |data, finish| v1::WriteArchiveRequest { data, finish, ..mem::take(&mut header) };
        upload::send(&self.client, tar, message, rpc!(files.write_archive)).await.map(drop)
    }

    /// Makes `local` a copy of a file, or merges a directory's contents into it. Nothing is written
    /// outside `local`. Returns the links that were left out because they lead outside it.
    pub async fn download_path(&self, path: &str, local: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let request = v1::PathRequest { path: path.into(), ..<_>::default() };
        self.download_path_with(request, local, Unpacking::default()).await
    }

    pub async fn download_path_with(
        &self,
        request: v1::PathRequest,
        local: impl AsRef<Path>,
        rules: Unpacking,
    ) -> Result<Vec<PathBuf>> {
        let local = local.as_ref();
        let attempt = || async {
            let (first, rest) = self.open_archive(request.clone()).await?;
            let (writer, reader) = duplex(CHUNK_BYTES);
            let (tar, local) = (SyncIoBridge::new(reader), local.to_owned());
            let unpacking = spawn_blocking(move || match first.directory {
                true => rules.directory(tar, &local),
                false => rules.file(tar, &local),
            });
            let received = pass_on(first.data, rest, writer).await;
            let unpacked = unpacking.await.map_err(io::Error::from)?;
            match received {
                // The pipe closes when unpacking ends, well or badly.
                Ok(()) | Err(Error::Io(_)) => unpacked,
                Err(error) => Err(error),
            }
        };
        self.client.retry(Repeat::Safe, attempt).await
    }

    /// Streams a tar of a directory's contents, or of one file. The guest makes it, and can put
    /// anything in it.
    pub async fn read_archive(
        &self,
        request: v1::PathRequest,
        tar: impl AsyncWrite + Unpin,
    ) -> Result<()> {
        let open = || self.open_archive(request.clone());
        let (first, rest) = self.client.retry(Repeat::Safe, open).await?;
        pass_on(first.data, rest, tar).await
    }

    async fn open_archive(
        &self,
        request: v1::PathRequest,
    ) -> Result<(v1::ArchiveChunk, Streaming<v1::ArchiveChunk>)> {
        let request = v1::PathRequest { sandbox_id: self.id.clone(), ..request };
        let mut chunks = self.client.raw().files().read_archive(request).await?.into_inner();
        Ok((chunks.message().await?.ok_or_else(|| Error::missing("archive"))?, chunks))
    }
}

async fn pass_on(
    first: Bytes,
    mut rest: Streaming<v1::ArchiveChunk>,
    mut writer: impl AsyncWrite + Unpin,
) -> Result<()> {
    writer.write_all(&first).await?;
    while let Some(chunk) = rest.message().await? {
        writer.write_all(&chunk.data).await?;
    }
    Ok(writer.flush().await?)
}

/// A tar of a directory. A failure to pack is a failure to read, never an early end.
fn pack(directory: PathBuf) -> impl AsyncRead + Send {
    let (writer, reader) = duplex(CHUNK_BYTES);
    let mut tar = tar::Builder::new(SyncIoBridge::new(writer));
    tar.follow_symlinks(false);
    tar.sparse(false);
    let packing = spawn_blocking(move || {
        // The last `.` makes a link to a directory, and only a directory, acceptable.
        tar.append_dir_all("", directory.join("."))?;
        tar.finish().map(|()| Bytes::new())
    });
    let outcome = packing.unwrap_or_else(|panic| Err(panic.into()));
    reader.chain(StreamReader::new(stream::once(outcome)))
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[tokio::test]
    async fn only_a_directory_or_a_link_to_one_is_packed_and_it_unpacks_the_same() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        fs::create_dir_all(at("source/empty")).unwrap();
        fs::write(at("source/file"), vec![7; CHUNK_BYTES + 1]).unwrap();
        symlink("file", at("source/link")).unwrap();
        symlink("source", at("alias")).unwrap();
        let packed = async |name: &str| {
            let mut tar = Vec::new();
            Box::pin(pack(at(name))).read_to_end(&mut tar).await.map(|_| tar)
        };

        Unpacking::default().directory(&packed("alias").await.unwrap()[..], &at("copy")).unwrap();
        assert!(at("copy/empty").is_dir() && at("copy/link").is_symlink());
        assert!(fs::read(at("copy/link")).unwrap() == fs::read(at("source/file")).unwrap());
        assert!(packed("missing").await.is_err() && packed("source/file").await.is_err());
    }
}
