//! A sandbox's files. Relative paths and `~` start at the home of the template's user.

use std::mem;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use crate::{Error, Result, Sandbox, upload, v1};

impl Sandbox {
    /// The whole file, in memory. The guest decides how large that is: where it is not trusted,
    /// use [`Self::download_with`] and a `length`.
    pub async fn read_file(&self, path: &str) -> Result<Vec<u8>> {
        let mut contents = Vec::new();
        self.download(path, &mut contents).await?;
        Ok(contents)
    }

    /// Creates or replaces a file, and creates missing parents.
    pub async fn write_file(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<v1::FileInfo> {
        self.upload(path, contents.as_ref()).await
    }

    /// Streams a file into `writer`.
    pub async fn download(
        &self,
        path: &str,
        writer: impl AsyncWrite + Unpin,
    ) -> Result<v1::FileInfo> {
        self.download_with(v1::ReadFileRequest { path: path.into(), ..<_>::default() }, writer)
            .await
    }

    pub async fn download_with(
        &self,
        request: v1::ReadFileRequest,
        mut writer: impl AsyncWrite + Unpin,
    ) -> Result<v1::FileInfo> {
        let request = v1::ReadFileRequest { sandbox_id: self.id.clone(), ..request };
        let mut chunks = self.client.raw().files().read(request).await?.into_inner();
        let mut info = None;
        while let Some(chunk) = chunks.message().await? {
            info = info.or(chunk.info);
            writer.write_all(&chunk.data).await?;
        }
        writer.flush().await?;
        info.ok_or_else(|| Error::missing("file information"))
    }

    /// Streams `reader` into a file. If that fails part way, an existing file stays as it was.
    pub async fn upload(&self, path: &str, reader: impl AsyncRead + Unpin) -> Result<v1::FileInfo> {
        self.upload_with(v1::WriteFileRequest { path: path.into(), ..<_>::default() }, reader).await
    }

    /// `header` gives the path, owner, mode and attributes.
    pub async fn upload_with(
        &self,
        mut header: v1::WriteFileRequest,
        reader: impl AsyncRead + Unpin,
    ) -> Result<v1::FileInfo> {
        header.sandbox_id = self.id.clone();
        let mut files = self.client.raw().files();
        let message =
            |data, finish| v1::WriteFileRequest { data, finish, ..mem::take(&mut header) };
        upload::send(reader, message, |messages| files.write(messages)).await
    }
}
