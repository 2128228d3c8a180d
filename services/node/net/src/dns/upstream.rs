//! Asks the node's name servers. The query is made afresh, so that nothing of the guest's leaves
//! the node but a checked name and a type.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use simple_dns::rdata::OPT;
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::{MAX_DATAGRAM_BYTES, read_message, write_message};
use crate::rules::Domain;

const PATIENCE: Duration = Duration::from_secs(2);
const ROUNDS: usize = 2;

pub struct Reply {
    pub code: RCODE,
    pub answers: Vec<ResourceRecord<'static>>,
}

impl Reply {
    pub fn empty(code: RCODE) -> Self {
        Self { code, answers: Vec::new() }
    }
}

pub async fn ask(servers: &[SocketAddr], name: &Domain, kind: QTYPE) -> Reply {
    for server in servers.iter().cycle().take(ROUNDS * servers.len()) {
        match timeout(PATIENCE, ask_one(*server, name, kind))
            .await
            .unwrap_or_else(|e| Err(e.into()))
        {
            Ok(reply) if matches!(reply.code, RCODE::NoError | RCODE::NameError) => return reply,
            Ok(reply) => tracing::debug!(%server, code = ?reply.code, "a name server declined"),
            Err(error) => tracing::debug!(%server, %error, "a name server did not answer"),
        }
    }
    Reply::empty(RCODE::ServerFailure)
}

async fn ask_one(server: SocketAddr, name: &Domain, kind: QTYPE) -> io::Result<Reply> {
    let mut query = Packet::new_query(rand::random());
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new_unchecked(name.as_str());
    query.questions.push(Question::new(name, kind, CLASS::IN.into(), false));
    *query.opt_mut() =
        Some(OPT { opt_codes: vec![], udp_packet_size: MAX_DATAGRAM_BYTES, version: 0, flags: 0 });
    let bytes = query.build_bytes_vec().map_err(io::Error::other)?;

    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&bytes).await?;
    let mut datagram = vec![0; MAX_DATAGRAM_BYTES.into()];
    let length = socket.recv(&mut datagram).await?;
    if let Some(reply) = whole_reply(&query, &datagram[..length]) {
        return Ok(reply);
    }

    let mut stream = TcpStream::connect(server).await?;
    write_message(&mut stream, &bytes).await?;
    let message = read_message(&mut stream, u16::MAX).await?;
    whole_reply(&query, &message).ok_or(io::ErrorKind::InvalidData.into())
}

fn whole_reply(query: &Packet, message: &[u8]) -> Option<Reply> {
    let reply = Packet::parse(message).ok()?;
    let subject = |packet: &Packet| {
        let question = packet.questions.first()?;
        Some((packet.id(), Domain::from_labels(question.qname.as_bytes())?, question.qtype))
    };
    let whole = reply.has_flags(PacketFlag::RESPONSE) && !reply.has_flags(PacketFlag::TRUNCATION);
    (whole && subject(&reply) == subject(query)).then(|| Reply {
        code: reply.rcode(),
        answers: reply.answers.into_iter().map(ResourceRecord::into_owned).collect(),
    })
}
