//! What no sandbox reaches unless the operator says so.

use std::io::ErrorKind::ConnectionRefused;

use coppice_proto::guest::HOST_ADDRESS;

use crate::world::{servers::*, *};

#[tokio::test]
async fn only_public_addresses_of_other_machines_are_open_whatever_a_sandbox_allows() {
    let world = World::enter();
    for allow in [&[][..], &[ALL, "10.9.0.1", "mirror.test", "host.test", "*"]] {
        let guest = world.guest(allow, &[]).await;
        assert_eq!(guest.get(A, "a.test").await, Some(A));
        for address in [PRIVATE, LINK_LOCAL, CARRIER_NAT, HOST_PRIVATE, HOST_ADDRESS] {
            assert_eq!(guest.connect(address, 80).await.unwrap_err().kind(), ConnectionRefused);
        }
        assert_eq!(guest.get(HOST_PUBLIC, "host.test").await, None);
        assert_eq!(
            guest.exchange(PRIVATE, ECHO, b"?").await.unwrap_err().kind(),
            ConnectionRefused
        );
    }
    assert!(![PRIVATE, HOST_PUBLIC].iter().any(|&address| world.site.was_reached(address)));
}

#[tokio::test]
async fn an_address_that_the_host_gains_is_closed_at_once() {
    let world = World::enter();
    let guest = world.guest(&[], &[]).await;
    assert_eq!(guest.get(B, "b.test").await, Some(B));
    run(&format!("ip address add {B}/32 dev lo"));
    assert_eq!(guest.get(B, "b.test").await, None);
}

#[tokio::test]
async fn the_clusters_machines_are_closed_even_if_public_or_in_an_opened_block() {
    let world = World::enter();
    let egress = world.egress(&["10.9.0.0/24", "10.9.0.1:22"]);
    let guest = StandIn::new(&egress, &[ALL, "*"], &[]).await;
    egress.close([B, PRIVATE].into());
    for (address, name) in [(B, "b.test"), (PRIVATE, "mirror.test")] {
        assert_eq!(guest.get(address, name).await, None, "{name}");
        assert!(!guest.echoes(&guest.udp(address, ECHO).await).await);
        assert!(!world.site.was_reached(address));
    }
    // Only an exact opening leads to one, and their neighbours stay open.
    for address in [PRIVATE, OTHER_PRIVATE, A] {
        guest.greet(address).await.unwrap();
    }
    egress.close([PRIVATE].into());
    assert_eq!(guest.get(B, "b.test").await, Some(B));
}

#[tokio::test]
async fn an_allowed_name_leads_to_no_private_address() {
    let world = World::enter();
    world.zone.set("loopback.test", &[[127, 0, 0, 1].into()]);
    let guest = world.guest(&["*.test"], &[ALL]).await;
    assert_eq!(guest.resolve("secret.test").await, Ok(vec![]));
    for name in ["secret.test", "host.test", "loopback.test"] {
        assert_eq!(guest.get(B, name).await, None, "{name}");
    }
}

#[tokio::test]
async fn the_operator_opens_an_address_at_one_port() {
    let world = World::enter();
    let guest = StandIn::new(&world.egress(&["10.9.0.1:80"]), &[], &[]).await;
    assert_eq!(guest.resolve("mirror.test").await, Ok(vec![PRIVATE]));
    assert_eq!(guest.get(PRIVATE, "mirror.test").await, Some(PRIVATE));
    assert!(guest.greet(PRIVATE).await.is_err());
    assert_eq!(guest.get(OTHER_PRIVATE, "mirror.test").await, None);
    guest.set_policy(&["a.test"], &[ALL]);
    assert_eq!(guest.get(PRIVATE, "mirror.test").await, None);
}

#[tokio::test]
async fn the_operator_opens_a_block_but_not_the_host_in_it() {
    let world = World::enter();
    let guest = StandIn::new(&world.egress(&["10.9.0.0/24,169.254.77.0/24"]), &[], &[]).await;
    guest.greet(OTHER_PRIVATE).await.unwrap();
    assert_eq!(guest.exchange(PRIVATE, ECHO, b"?").await.unwrap(), b"?");
    assert!(guest.greet(HOST_PRIVATE).await.is_err());
    assert!(guest.greet(LINK_LOCAL).await.is_err());
}

#[tokio::test]
async fn the_operator_opens_a_name() {
    let world = World::enter();
    let guest = StandIn::new(&world.egress(&["mirror.test:22", "host.test"]), &[], &[]).await;
    guest.greet(PRIVATE).await.unwrap();
    guest.greet(HOST_PUBLIC).await.unwrap();
    assert_eq!(guest.resolve("mirror.test").await, Ok(vec![PRIVATE]));
    assert_eq!(guest.get(PRIVATE, "mirror.test").await, None);
    for address in [OTHER_PRIVATE, HOST_PRIVATE, HOST_ADDRESS, LINK_LOCAL] {
        assert_eq!(guest.get(address, "host.test").await, None);
    }
}

#[tokio::test]
async fn an_opened_loopback_port_appears_at_the_gateways_address() {
    let world = World::enter();
    let guest = StandIn::new(&world.egress(&["127.0.0.1:80"]), &[], &[]).await;
    assert_eq!(guest.get(HOST_ADDRESS, "localhost").await, Some([127, 0, 0, 1].into()));
    assert!(guest.connect(HOST_ADDRESS, GREETER).await.is_err());
}
