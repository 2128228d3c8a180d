//! Flows: their data, their ends, their limits, and what a change of policy does to them.

use std::io::{
    self,
    ErrorKind::{ConnectionRefused, ConnectionReset},
};

use coppice_proto::guest::HOST_ADDRESS;
use coppice_tests::eventually;
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use simple_dns::TYPE;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::world::{servers::*, *};

async fn echo(stream: &mut TcpStream) -> io::Result<()> {
    stream.write_all(b"x").await?;
    assert_eq!(soon(stream.read_u8()).await?, b'x');
    Ok(())
}

#[tokio::test]
async fn a_long_stream_arrives_intact_and_each_half_closes_alone() {
    let world = World::enter();
    let guest = world.guest(&[], &[]).await;
    let (mut from, mut to) = guest.greet(A).await.unwrap().into_split();
    let sent = rand::random::<[u8; 4099]>().repeat(4096);
    let mut received = Vec::new();
    let send = async { to.write_all(&sent).await.and(to.shutdown().await) };
    soon(futures::future::try_join(send, from.read_to_end(&mut received))).await.unwrap();
    assert!(received.strip_suffix(b"bye") == Some(&sent));
}

#[tokio::test]
async fn a_port_that_nobody_serves_resets_the_connection() {
    let world = World::enter();
    let guest = world.guest(&[], &[]).await;
    let attempt = async { guest.connect(A, 81).await?.read_u8().await };
    assert_eq!(soon(attempt).await.unwrap_err().kind(), ConnectionReset);
}

#[tokio::test]
async fn datagrams_of_any_size_come_back_from_where_they_went() {
    let world = World::enter();
    let guest = world.guest(&[], &[]).await;
    for size in [0, 1, 1472, 60_000] {
        assert_eq!(guest.exchange(A, ECHO, &vec![7; size]).await.unwrap(), vec![7; size]);
    }
    let socket = guest.udp(B, 443).await;
    for round in 0..3 {
        for index in 0..20 {
            socket.send(&[round, index]).await.unwrap();
        }
        for index in 0..20 {
            let mut reply = [0; 2];
            soon(socket.recv(&mut reply)).await.unwrap();
            assert_eq!(reply, [round, index]);
        }
    }
}

#[tokio::test]
async fn allow_beats_deny() {
    let world = World::enter();
    let guest = world.guest(&["11.0.0.1", "one.cdn.test"], &["11.0.0.0/24"]).await;
    guest.greet(A).await.unwrap();
    guest.greet(SHARED).await.unwrap();
    assert_eq!(guest.get(B, "b.test").await, None);
}

#[tokio::test]
async fn a_new_policy_cuts_the_flows_that_it_forbids_and_no_others() {
    let world = World::enter();
    for (allow, deny) in [(&[][..], "11.0.0.2"), (&[], "b.test"), (&["a.test"], ALL)] {
        let guest = world.guest(&[], &[]).await;
        let (mut kept, mut cut) = (guest.greet(A).await.unwrap(), guest.greet(B).await.unwrap());
        let datagrams = guest.udp(B, ECHO).await;
        assert!(guest.echoes(&datagrams).await);
        guest.set_policy(allow, &[deny]);
        assert_eq!(soon(cut.read_u8()).await.unwrap_err().kind(), ConnectionReset);
        assert!(!guest.echoes(&datagrams).await);
        echo(&mut kept).await.unwrap();
    }
}

#[tokio::test]
async fn off_refuses_everything_until_it_is_switched_on_again() {
    let world = World::enter();
    let guest = StandIn::wired_to(world.egress(&[]).namespace(0).await.unwrap());
    for _ in 0..2 {
        assert_eq!(guest.connect(A, 80).await.unwrap_err().kind(), ConnectionRefused);
        let lookup = guest.exchange(HOST_ADDRESS, 53, &StandIn::query("b.test", TYPE::A)).await;
        assert_eq!(lookup.unwrap_err().kind(), ConnectionRefused);

        guest.set_policy(&[], &[]);
        guest.set_policy(&[], &[ALL]);
        guest.set_policy(&[], &[]);
        assert_eq!(guest.resolve("a.test").await, Ok(vec![A]));
        let mut stream = guest.greet(A).await.unwrap();
        guest.set_policy(&[], &[ALL]);
        assert_eq!(echo(&mut stream).await.unwrap_err().kind(), ConnectionReset);
    }
    assert!(!world.zone.was_asked("b.test"));
}

#[tokio::test]
async fn a_sandbox_at_its_limit_of_connections_hinders_no_other() {
    let (_, most) = getrlimit(RLIMIT_NOFILE).unwrap();
    setrlimit(RLIMIT_NOFILE, most, most).unwrap();
    let world = World::enter();
    let egress = world.egress(&[]);
    let greedy = StandIn::new(&egress, &[], &[]).await;
    let mut held = Vec::new();
    while let Ok(stream) = greedy.greet(A).await {
        held.push(stream);
        assert!(held.len() <= 512);
    }
    assert_eq!(held.len(), 512);
    assert_eq!(greedy.resolve("a.test").await, Ok(vec![A]));
    StandIn::new(&egress, &[], &[]).await.greet(A).await.unwrap();
    held.pop();
    eventually("the slot is free", async || greedy.greet(A).await.is_ok()).await;
}
