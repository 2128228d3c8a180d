use bytes::Bytes;
use coppice_proto::CHUNK_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::{Reason, Result, Sandbox, retry::rpc, v1};

/// A command's input. Writes go by offset, so a repeat after a dropped connection adds nothing.
#[derive(Debug)]
pub struct Stdin {
    sandbox: Sandbox,
    command_id: String,
    offset: u64,
}

impl Stdin {
    pub(crate) fn new(sandbox: Sandbox, command_id: String, offset: u64) -> Self {
        Self { sandbox, command_id, offset }
    }

    /// Waits while the command is not reading.
    pub async fn write(&mut self, data: impl Into<Bytes>) -> Result<()> {
        let mut rest = data.into();
        while !rest.is_empty() {
            self.send(rest.split_to(rest.len().min(CHUNK_BYTES)), false).await?;
        }
        Ok(())
    }

    /// Passes on `reader`'s bytes as they come. Returns false if the command stopped taking input
    /// before their end, as `head` does.
    pub async fn copy_from(&mut self, mut reader: impl AsyncRead + Unpin) -> Result<bool> {
        loop {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            if reader.read_buf(&mut chunk).await? == 0 {
                return Ok(true);
            }
            match self.write(chunk).await {
                Err(error) if error.reason() == Some(Reason::GuestRefused) => return Ok(false),
                written => written?,
            }
        }
    }

    /// Ends the input. It is no error if the command already stopped taking it.
    pub async fn close(mut self) -> Result<()> {
        match self.send(Bytes::new(), true).await {
            Err(error) if error.reason() == Some(Reason::GuestRefused) => Ok(()),
            closed => closed,
        }
    }

    async fn send(&mut self, data: Bytes, close: bool) -> Result<()> {
        let length = data.len() as u64;
        let request = v1::WriteStdinRequest {
            sandbox_id: self.sandbox.id.clone(),
            command_id: self.command_id.clone(),
            offset: Some(self.offset),
            data,
            close,
        };
        self.sandbox.client.call(rpc!(commands.write_stdin), request).await?;
        self.offset += length;
        Ok(())
    }
}
