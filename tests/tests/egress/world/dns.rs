use std::{
    collections::HashMap,
    net::Ipv4Addr,
    sync::{Arc, Mutex},
};

use simple_dns::{CLASS, Packet, PacketFlag, RCODE, ResourceRecord, TYPE, rdata::RData};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, UdpSocket},
};

use super::{A, B, HOST_PUBLIC, OTHER_PRIVATE, PRIVATE, SHARED};

pub const ADDRESS: &str = "127.0.0.1:5353";

/// The host's name server.
#[derive(Default)]
pub struct Zone {
    records: Mutex<HashMap<String, Vec<Ipv4Addr>>>,
    asked: Mutex<Vec<String>>,
}

impl Zone {
    pub(super) fn serve() -> Arc<Self> {
        let zone = Arc::new(Self::default());
        for (name, address) in [
            ("a.test", A),
            ("www.a.test", A),
            ("b.test", B),
            ("one.cdn.test", SHARED),
            ("two.cdn.test", SHARED),
            ("mirror.test", PRIVATE),
            ("secret.test", OTHER_PRIVATE),
            ("host.test", HOST_PUBLIC),
        ] {
            zone.set(name, &[address]);
        }
        zone.set("big.test", &[A; 100]);

        let (datagrams, streams) = (super::servers::udp(ADDRESS), super::servers::tcp(ADDRESS));
        tokio::spawn(zone.clone().serve_datagrams(datagrams));
        tokio::spawn(zone.clone().serve_streams(streams));
        zone
    }

    pub fn set(&self, name: &str, addresses: &[Ipv4Addr]) {
        self.records.lock().unwrap().insert(name.into(), addresses.into());
    }

    pub fn was_asked(&self, name: &str) -> bool {
        self.asked.lock().unwrap().iter().any(|asked| asked == name)
    }

    async fn serve_datagrams(self: Arc<Self>, socket: UdpSocket) {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query).await {
            socket.send_to(&self.answer(&query[..length], 20), client).await.unwrap();
        }
    }

    async fn serve_streams(self: Arc<Self>, listener: TcpListener) {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut query = vec![0; stream.read_u16().await.unwrap().into()];
            stream.read_exact(&mut query).await.unwrap();
            let reply = self.answer(&query, usize::MAX);
            stream.write_u16(reply.len() as u16).await.unwrap();
            stream.write_all(&reply).await.unwrap();
        }
    }

    fn answer(&self, query: &[u8], max_records: usize) -> Vec<u8> {
        let mut reply = Packet::parse(query).unwrap().into_reply();
        let question = reply.questions[0].clone();
        let name = question.qname.to_string();
        let record = |data| ResourceRecord::new(question.qname.clone(), CLASS::IN, 60, data);
        match self.records.lock().unwrap().get(&name) {
            None => *reply.rcode_mut() = RCODE::NameError,
            Some(_) if question.qtype == TYPE::TXT.into() => {
                reply.answers.push(record(RData::TXT("hello".try_into().unwrap())));
            }
            Some(all) if all.len() > max_records => reply.set_flags(PacketFlag::TRUNCATION),
            Some(all) => reply.answers.extend(all.iter().map(|&a| record(RData::A(a.into())))),
        }
        self.asked.lock().unwrap().push(name);
        reply.build_bytes_vec_compressed().unwrap()
    }
}
