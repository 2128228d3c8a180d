//! Answers the guest's queries, as far as its policy lets it ask.

use std::io;
use std::time::Duration;

use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, RCODE, TYPE};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::resolver::address_in;
use super::upstream::Reply;
use super::{MAX_DATAGRAM_BYTES, read_message, write_message};
use crate::gate::Gate;
use crate::rules::Domain;

/// Room for the longest name, with options and padding.
pub const MAX_QUERY_BYTES: u16 = 1024;
const PLAIN_DATAGRAM_BYTES: u16 = 512;
const IDLE: Duration = Duration::from_secs(10);

pub async fn serve_stream(gate: &Gate, stream: &mut TcpStream) -> io::Result<()> {
    loop {
        let query = timeout(IDLE, read_message(stream, MAX_QUERY_BYTES)).await??;
        let reply = answer(gate, &query, |_| u16::MAX).await.ok_or(io::ErrorKind::InvalidData)?;
        timeout(IDLE, write_message(stream, &reply)).await??;
    }
}

pub async fn answer_datagram(gate: &Gate, query: &[u8]) -> Option<Vec<u8>> {
    answer(gate, query, |offered| offered.clamp(PLAIN_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES)).await
}

/// `limit` gives the largest reply, from the size that the query offers to take.
async fn answer(gate: &Gate, query: &[u8], limit: fn(u16) -> u16) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let limit = limit(query.opt().map_or(0, |options| options.udp_packet_size));
    let Reply { code, answers } = look_up(gate, &query).await;

    let mut reply = query.into_reply();
    reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
    *reply.rcode_mut() = code;
    (reply.answers, reply.name_servers, reply.additional_records) = (answers, vec![], vec![]);
    let whole = reply.build_bytes_vec_compressed().ok()?;
    if whole.len() <= limit.into() {
        return Some(whole);
    }
    reply.answers.clear();
    reply.set_flags(PacketFlag::TRUNCATION);
    reply.build_bytes_vec().ok()
}

async fn look_up(gate: &Gate, query: &Packet<'_>) -> Reply {
    let ([question], OPCODE::StandardQuery) = (&query.questions[..], query.opcode()) else {
        return Reply::empty(RCODE::NotImplemented);
    };
    let name = Domain::from_labels(question.qname.as_bytes());
    // Unlike "no such name", a refusal is not cached, so a change of policy shows at once.
    let Some(name) = name.filter(|name| gate.policy().resolves(name)) else {
        return Reply::empty(RCODE::Refused);
    };
    match question.qtype {
        // Guests have no IPv6.
        QTYPE::TYPE(TYPE::AAAA) => Reply::empty(RCODE::NoError),
        QTYPE::TYPE(_) if question.qclass == CLASS::IN.into() => {
            let mut reply = gate.resolver.ask(&name, question.qtype).await;
            let revealed = |address| gate.node.perimeter.reveals(&name, address);
            reply.answers.retain(|record| address_in(record).is_none_or(revealed));
            reply
        }
        _ => Reply::empty(RCODE::NotImplemented),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz::{mangled, seeded};
    use crate::{Egress, EgressConfig};

    const PLAIN: &[u8] = b"id\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01";
    /// With an answer whose name is a pointer, and with options.
    const FULL: &[u8] = b"id\x01\0\0\x01\0\x01\0\0\0\x01\x01a\x04test\0\0\x01\0\x01\
        \xc0\x0c\0\x05\0\x01\0\0\0\x09\0\x04\x01b\xc0\x0e\0\0\x29\x10\0\0\0\0\0\0\x06\0\x0a\0\x02ab";

    #[test]
    fn a_mangled_query_gets_silence_or_a_short_answer_of_its_own() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let _inside = runtime.enter();
        // A closed gate asks no server.
        let dns_server = vec![([127, 0, 0, 1], 0).into()];
        let gate = Gate::closed(
            Egress::new(EgressConfig { allow_private: vec![], dns_server }).unwrap().0,
        );
        let ask = |query: &[u8]| futures::executor::block_on(answer_datagram(&gate, query));
        assert!(ask(PLAIN).is_some() && ask(FULL).is_some());
        proptest!(seeded(), |(query in mangled(vec![PLAIN.into(), FULL.into()]))| {
            if let Some(reply) = ask(&query) {
                prop_assert!(reply.len() <= PLAIN_DATAGRAM_BYTES.into() && reply[..2] == query[..2]);
                prop_assert!(Packet::parse(&reply).is_ok_and(|it| it.answers.is_empty()));
            }
        });
    }
}
