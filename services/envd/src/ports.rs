//! Tunnels to the guest's TCP ports, dialled from inside so that loopback is in reach.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::AsRawFd,
};

use bytes::Bytes;
use coppice_proto::{
    Reason, Replies,
    guest::{ENVD_PORT, GUEST_ADDRESS},
    v1::{TunnelRequest, TunnelResponse, ports_server::Ports},
};
use nix::sys::socket::{Shutdown, shutdown};
use tokio::{
    io::AsyncWriteExt,
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Result, Streaming};

use crate::errors::{Explain, invalid};

const READ_BYTES: usize = 128 << 10;
const ADDRESSES: [IpAddr; 3] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST), IpAddr::V4(GUEST_ADDRESS)];

pub struct PortService;

#[tonic::async_trait]
impl Ports for PortService {
    type TunnelStream = Replies<TunnelResponse>;

    async fn tunnel(
        &self,
        request: Request<Streaming<TunnelRequest>>,
    ) -> Result<Response<Self::TunnelStream>> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.ok_or_else(|| invalid("the tunnel names no port"))?;
        let port = first.port;
        let (reader, writer) = connect(port).await?.into_split();
        // A task of its own, so that each direction flows while the other is held up.
        let upload = AbortOnDropHandle::new(tokio::spawn(upload(first.data, requests, writer)));
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            let _upload = upload;
            yield TunnelResponse::default();
            while let Some(data) = read(&reader).await.or_status(port)? {
                yield TunnelResponse { data };
            }
        })))
    }
}

async fn connect(port: u32) -> Result<TcpStream> {
    let port = u16::try_from(port)
        .ok()
        .filter(|&port| port != 0)
        .ok_or_else(|| invalid(format!("port {port} is not between 1 and 65535")))?;
    if port == ENVD_PORT {
        return Err(Reason::PortClosed.error(format!("port {port} is the guest agent's own")));
    }
    for address in ADDRESSES {
        match TcpStream::connect((address, port)).await {
            // TCP lets a socket that was given the very port it dials connect to itself.
            Ok(stream) if stream.local_addr().is_ok_and(|local| local.port() == port) => {}
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream).or_status(port),
            Err(error) if crate::errors::reason(&error) == Reason::GuestFull => {
                return Err(error).or_status(format_args!("connecting to port {port}"));
            }
            Err(_) => {}
        }
    }
    Err(Reason::PortClosed.error(format!("nothing listens on port {port}")))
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
        let mut data = Vec::with_capacity(READ_BYTES);
        match reader.try_read_buf(&mut data) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            length => return Ok((length? > 0).then(|| data.into())),
        }
    }
}
