//! The name server, and rules by domain.

use coppice_proto::guest::HOST_ADDRESS;
use simple_dns::{Packet, PacketFlag, RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::world::{servers::*, *};

#[tokio::test]
async fn names_resolve_over_udp_and_long_answers_over_tcp() {
    let world = World::enter();
    let guest = world.guest(&[], &[]).await;
    assert_eq!(guest.resolve("A.test").await, Ok(vec![A]));
    assert_eq!(guest.resolve("missing.test").await, Err(RCODE::NameError));
    let query = StandIn::query("big.test", TYPE::A);
    let short = guest.exchange(HOST_ADDRESS, 53, &query).await.unwrap();
    assert!(Packet::parse(&short).unwrap().has_flags(PacketFlag::TRUNCATION));

    let mut stream = guest.connect(HOST_ADDRESS, 53).await.unwrap();
    for (kind, records) in [(TYPE::A, 100), (TYPE::TXT, 1), (TYPE::AAAA, 0)] {
        let query = StandIn::query("big.test", kind);
        stream.write_u16(query.len() as u16).await.unwrap();
        stream.write_all(&query).await.unwrap();
        let mut reply = vec![0; soon(stream.read_u16()).await.unwrap().into()];
        stream.read_exact(&mut reply).await.unwrap();
        assert_eq!(Packet::parse(&reply).unwrap().answers.len(), records);
    }
}

#[tokio::test]
async fn the_name_server_outlives_damaged_queries() {
    let world = World::enter();
    let guest = world.guest(&[], &[]).await;
    let (socket, query) = (guest.udp(HOST_ADDRESS, 53).await, StandIn::query("a.test", TYPE::A));
    for index in 0..query.len() {
        let mut damaged = query.clone();
        damaged[index] ^= 0xc0;
        socket.send(&damaged).await.unwrap();
        socket.send(&query[..index]).await.unwrap();
        assert_eq!(guest.resolve("b.test").await, Ok(vec![B]));
    }
}

#[tokio::test]
async fn an_allow_list_opens_its_names_and_leaks_no_other_lookup() {
    let world = World::enter();
    let guest = world.guest(&["*.a.test"], &[ALL]).await;
    assert_eq!(guest.resolve("www.a.test").await, Ok(vec![A]));
    assert_eq!(guest.get(A, "www.a.test").await, Some(A));
    guest.greet(A).await.unwrap();
    assert_eq!(guest.exchange(A, ECHO, b"?").await.unwrap(), b"?");

    assert_eq!(guest.resolve("b.test").await, Err(RCODE::Refused));
    assert_eq!(guest.get(B, "b.test").await, None);
    assert_eq!(guest.get(A, "a.test").await, None);
    assert!(guest.greet(B).await.is_err());
    assert!(!guest.echoes(&guest.udp(B, ECHO).await).await);
    assert!(!world.zone.was_asked("b.test") && !world.site.was_reached(B));
}

#[tokio::test]
async fn a_forged_name_leads_only_to_that_names_own_address() {
    let world = World::enter();
    let guest = world.guest(&["a.test"], &[ALL]).await;
    assert_eq!(guest.get(B, "a.test").await, Some(A));
    assert!(!world.site.was_reached(B));
}

#[tokio::test]
async fn names_that_share_an_address_are_told_apart() {
    let world = World::enter();
    for (allow, deny) in [(&["one.cdn.test"][..], ALL), (&[], "two.cdn.test")] {
        let guest = world.guest(allow, &[deny]).await;
        assert_eq!(guest.get(SHARED, "one.cdn.test").await, Some(SHARED));
        assert_eq!(guest.get(SHARED, "two.cdn.test").await, None);
        assert!(!guest.echoes(&guest.udp(SHARED, 443).await).await);
    }
}

#[tokio::test]
async fn a_denied_name_is_closed_by_its_address_too() {
    let world = World::enter();
    let guest = world.guest(&[], &["b.test"]).await;
    assert_eq!(guest.resolve("b.test").await, Err(RCODE::Refused));
    for host in ["b.test", "11.0.0.2", "a.test"] {
        assert_eq!(guest.get(B, host).await, None, "{host}");
    }
    assert!(!world.site.was_reached(B));
    assert_eq!(guest.get(A, "a.test").await, Some(A));
}

#[tokio::test]
async fn an_answer_from_another_namespace_holds_even_after_the_name_has_moved() {
    let world = World::enter();
    let egress = world.egress(&[]);
    let parent = StandIn::new(&egress, &["*.a.test"], &[ALL]).await;
    assert_eq!(parent.resolve("www.a.test").await, Ok(vec![A]));
    drop(parent);
    world.zone.set("www.a.test", &[B]);
    StandIn::new(&egress, &["*.a.test"], &[ALL]).await.greet(A).await.unwrap();
}

#[tokio::test]
async fn an_answer_from_another_node_is_checked_by_asking_again() {
    let world = World::enter();
    world.guest(&["b.test"], &[ALL]).await.greet(B).await.unwrap();
    assert_eq!(world.guest(&["*.a.test"], &[ALL]).await.get(A, "www.a.test").await, Some(A));
}
