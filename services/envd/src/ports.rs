//! Tunnels to the ports that the node cannot reach by itself, such as those on loopback.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use coppice_proto::{
    Reason, Replies,
    guest::{ENVD_PORT, GUEST_ADDRESS},
    v1::{TunnelRequest, TunnelResponse, ports_server::Ports},
};
use tokio::net::TcpStream;
use tonic::{Request, Response, Result, Streaming};

use crate::errors::{Explain, invalid};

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
        let socket = connect(first.port).await?;
        Ok(Response::new(Box::pin(coppice_relay::tunnel(socket, first, requests))))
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
