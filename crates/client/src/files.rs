//! A sandbox's files. Relative paths and `~` start at the home of the template's user.

use std::mem;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use crate::{
    Error, Result, Sandbox,
    retry::{Repeat, rpc},
    upload, v1,
};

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
        let contents = contents.as_ref();
        self.client.retry(Repeat::Safe, || self.upload(path, contents)).await
    }

    /// Streams a file into `writer`. After a dropped connection it goes on where it stopped, unless
    /// the file has changed.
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
        let mut rest = v1::ReadFileRequest { sandbox_id: self.id.clone(), ..request };
        let (mut info, mut backoff) = (None::<v1::FileInfo>, self.client.backoff(Repeat::Safe));
        let version = |info: &v1::FileInfo| (info.size, info.modified_at);
        loop {
            let attempt = async {
                let mut chunks = self.client.raw().files().read(rest.clone()).await?.into_inner();
                while let Some(v1::FileChunk { data, info: now }) = chunks.message().await? {
                    if let Some(now) = now
                        && version(&now) != version(info.get_or_insert(now))
                    {
                        return Ok(false);
                    }
                    let length = data.len() as u64;
                    if rest.length.is_some_and(|wanted| length > wanted) {
                        return Err(Error::Protocol("it sent more than was asked for".into()));
                    }
                    writer.write_all(&data).await?;
                    rest.offset = rest.offset.saturating_add(length);
                    rest.length = rest.length.map(|wanted| wanted - length);
                    if length > 0 {
                        backoff.progress();
                    }
                }
                Ok(true)
            };
            match attempt.await {
                Ok(true) => break,
                Ok(false) => return Err(Error::Interrupted("the file changed meanwhile".into())),
                Err(error) => backoff.after(error).await?,
            }
        }
        writer.flush().await?;
        info.ok_or_else(|| Error::missing("file information"))
    }

    /// Streams `reader` into a file. If that fails part way, an existing file stays as it was.
    /// A reader cannot be read twice, so a dropped connection is an error here.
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
        let message =
            |data, finish| v1::WriteFileRequest { data, finish, ..mem::take(&mut header) };
        upload::send(&self.client, reader, message, rpc!(files.write)).await
    }

    pub async fn stat(&self, path: &str) -> Result<v1::FileInfo> {
        let request = v1::PathRequest { path: path.into(), ..<_>::default() };
        self.stat_with(request).await
    }

    pub async fn stat_with(&self, request: v1::PathRequest) -> Result<v1::FileInfo> {
        let request = v1::PathRequest { sandbox_id: self.id.clone(), ..request };
        self.client.call(rpc!(files.stat), request).await
    }
}
