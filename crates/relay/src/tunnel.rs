//! The far end of a tunnel: a TCP connection, held by envd or by the node.

use std::{io, os::fd::AsRawFd};

use bytes::Bytes;
use coppice_proto::{
    CHUNK_BYTES, Reason,
    v1::{TunnelRequest, TunnelResponse},
};
use futures::Stream;
use nix::sys::socket::{Shutdown, shutdown};
use tokio::{
    io::AsyncWriteExt,
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Result, Streaming};

/// Copies both ways, until the port has no more to say or the replies are dropped.
pub fn tunnel(
    socket: TcpStream,
    first: TunnelRequest,
    rest: Streaming<TunnelRequest>,
) -> impl Stream<Item = Result<TunnelResponse>> {
    let ((reader, writer), port) = (socket.into_split(), first.port);
    // A task of its own, so that each direction flows while the other is held up.
    let upload = AbortOnDropHandle::new(tokio::spawn(upload(first.data, rest, writer)));
    let broken = move |error| Reason::GuestRefused.error(format!("port {port}: {error}"));
    async_stream::try_stream! {
        let _upload = upload;
        yield TunnelResponse::default();
        while let Some(data) = read(&reader).await.map_err(broken)? {
            yield TunnelResponse { data };
        }
    }
}

/// Dropping `writer` closes the sending half. The reading side reports a broken connection.
async fn upload(
    mut data: Bytes,
    mut requests: Streaming<TunnelRequest>,
    mut writer: OwnedWriteHalf,
) {
    while writer.write_all(&data).await.is_ok() {
        match requests.message().await {
            Ok(Some(next)) => data = next.data,
            Ok(None) => break,
            // The guest's program must not take half an upload for a whole one: it gets a reset.
            Err(_) => {
                let _ = writer.as_ref().set_zero_linger();
                let _ = shutdown(writer.as_ref().as_raw_fd(), Shutdown::Read);
                return writer.forget();
            }
        }
    }
}

/// An idle tunnel holds no buffer.
async fn read(reader: &OwnedReadHalf) -> io::Result<Option<Bytes>> {
    loop {
        reader.readable().await?;
        let mut data = Vec::with_capacity(CHUNK_BYTES);
        match reader.try_read_buf(&mut data) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            length => return Ok((length? > 0).then(|| data.into())),
        }
    }
}
