use bytes::Bytes;
use coppice_proto::CHUNK_BYTES;
use futures::{SinkExt, StreamExt, channel::mpsc, stream};
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;
use tonic::Streaming;

use crate::{Error, Result, Sandbox, retry::Repeat, v1};

/// A connection to a TCP port of the guest.
#[derive(Debug)]
pub struct Tunnel {
    outgoing: mpsc::Sender<v1::TunnelRequest>,
    incoming: Streaming<v1::TunnelResponse>,
}

impl Sandbox {
    /// Returns once the port has accepted. It may be bound to the guest's loopback.
    pub async fn tunnel(&self, port: u16) -> Result<Tunnel> {
        let open = || async {
            let (sandbox_id, port) = (self.id.clone(), port.into());
            let (outgoing, rest) = mpsc::channel(1);
            let first = v1::TunnelRequest { sandbox_id, port, data: Bytes::new() };
            let requests = stream::iter([first]).chain(rest);
            let mut incoming = self.client.raw().ports().tunnel(requests).await?.into_inner();
            incoming.message().await?.ok_or_else(|| Error::missing("acceptance"))?;
            Ok(Tunnel { outgoing, incoming })
        };
        self.client.retry(Repeat::Safe, open).await
    }
}

impl Tunnel {
    pub async fn send(&mut self, data: impl Into<Bytes>) -> Result<()> {
        let mut rest = data.into();
        while !rest.is_empty() {
            let data = rest.split_to(rest.len().min(CHUNK_BYTES));
            let sent = self.outgoing.send(v1::TunnelRequest { data, ..<_>::default() }).await;
            sent.map_err(|_| Error::Interrupted("the tunnel is closed".into()))?;
        }
        Ok(())
    }

    /// Closes the sending half.
    pub fn finish(&mut self) {
        self.outgoing.close_channel();
    }

    /// `None` once the guest has closed its sending half.
    pub async fn receive(&mut self) -> Result<Option<Bytes>> {
        Ok(self.incoming.message().await?.map(|reply| reply.data))
    }

    /// Carries bytes between the guest's port and `local`, until both have closed.
    pub async fn join(self, local: impl AsyncRead + AsyncWrite) -> Result<()> {
        let Self { mut outgoing, mut incoming } = self;
        let (reader, mut writer) = io::split(local);
        let up = async move {
            let mut chunks = ReaderStream::with_capacity(reader, CHUNK_BYTES);
            while let Some(data) = chunks.next().await.transpose()? {
                // A guest that stops reading may still have something to say.
                if outgoing.send(v1::TunnelRequest { data, ..<_>::default() }).await.is_err() {
                    break;
                }
            }
            Ok::<_, Error>(())
        };
        let down = async {
            while let Some(reply) = incoming.message().await? {
                writer.write_all(&reply.data).await?;
            }
            Ok(writer.shutdown().await?)
        };
        tokio::try_join!(up, down).map(drop)
    }
}
