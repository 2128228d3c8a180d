use bytes::Bytes;
use coppice_proto::CHUNK_BYTES;
use futures::{SinkExt, StreamExt, channel::mpsc, stream};
use tonic::Streaming;

use crate::{Error, Result, Sandbox, v1};

/// A connection to a TCP port of the guest.
#[derive(Debug)]
pub struct Tunnel {
    outgoing: mpsc::Sender<v1::TunnelRequest>,
    incoming: Streaming<v1::TunnelResponse>,
}

impl Sandbox {
    /// Returns once the port has accepted. It may be bound to the guest's loopback.
    pub async fn tunnel(&self, port: u16) -> Result<Tunnel> {
        let open = v1::TunnelRequest {
            sandbox_id: self.id.clone(),
            port: port.into(),
            data: Bytes::new(),
        };
        let (outgoing, rest) = mpsc::channel(1);
        let requests = stream::iter([open]).chain(rest);
        let mut incoming = self.client.raw().ports().tunnel(requests).await?.into_inner();
        incoming.message().await?.ok_or_else(|| Error::missing("acceptance"))?;
        Ok(Tunnel { outgoing, incoming })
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
}
