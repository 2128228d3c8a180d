//! `Ports.Tunnel` as the connection of an HTTP client.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use coppice_gateway::Gateway;
use coppice_proto::{
    CHUNK_BYTES,
    v1::{TunnelRequest, ports_client::PortsClient},
};
use futures::{
    StreamExt, TryStreamExt,
    channel::mpsc,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use http::Uri;
use hyper_util::{
    client::legacy::connect::{Connected, Connection},
    rt::TokioIo,
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::StreamReader;
use tonic::Status;

use crate::MAX_WAIT;

/// Dials `http://<sandbox id>:<port>`.
#[derive(Clone)]
pub struct Connector(pub Gateway);

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<Tunnel>;
    type Error = Status;
    type Future = BoxFuture<'static, tonic::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<tonic::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let gateway = self.0.clone();
        Box::pin(async move {
            let (caller, sandbox) = gateway.lookup(uri.host().unwrap_or_default()).await?;
            let port = uri.port_u16().unwrap_or(80).into();
            let first = TunnelRequest { sandbox_id: sandbox.id, port, data: Bytes::new() };
            let (outgoing, sent) = mpsc::channel(1);
            let rest = sent.map(|data| TunnelRequest { data, ..Default::default() });
            let mut ports = PortsClient::new(gateway.api_waiting(caller, MAX_WAIT));
            let mut replies = ports.tunnel(stream::iter([first]).chain(rest)).await?.into_inner();
            replies.message().await?;
            let incoming = replies.map_ok(|reply| reply.data).map_err(io::Error::other).boxed();
            Ok(TokioIo::new(Tunnel { incoming: StreamReader::new(incoming), outgoing }))
        })
    }
}

pub struct Tunnel {
    incoming: StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>,
    outgoing: mpsc::Sender<Bytes>,
}

impl Connection for Tunnel {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.incoming).poll_read(context, buffer)
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let data = &data[..data.len().min(CHUNK_BYTES)];
        let sent = ready!(self.outgoing.poll_ready(context))
            .and_then(|()| self.outgoing.start_send(Bytes::copy_from_slice(data)));
        Poll::Ready(sent.map(|()| data.len()).map_err(|_| io::ErrorKind::BrokenPipe.into()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.outgoing.close_channel();
        Poll::Ready(Ok(()))
    }
}
