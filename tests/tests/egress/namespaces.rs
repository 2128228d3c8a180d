//! The namespace itself: the way in, its owner, and its end.

use std::{
    io::{
        ErrorKind::{ConnectionRefused, PermissionDenied},
        Read,
    },
    os::fd::{AsFd, AsRawFd},
    pin::pin,
    thread,
};

use coppice_proto::guest::{ENVD_PORT, HOST_ADDRESS};
use coppice_tests::eventually;
use tokio::net::TcpListener;

use crate::world::{servers::ECHO, *};

fn listen(guest: &StandIn) -> TcpListener {
    inside(&guest.stack, || servers::tcp(&format!("0.0.0.0:{ENVD_PORT}")))
}

/// Runs `work` on a thread that has lost root. Unlike libc's wrapper, the bare call spares the rest.
fn as_user<T: Send>(uid: u32, work: impl FnOnce() -> T + Send) -> T {
    let unprivileged = || {
        // SAFETY: the call takes plain integers.
        assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, uid, uid, uid) }, 0);
        work()
    };
    thread::scope(|scope| scope.spawn(unprivileged).join().unwrap())
}

#[tokio::test]
async fn the_node_reaches_its_guest_under_any_policy() {
    let world = World::enter();
    let egress = world.egress(&["host.test"]);
    for deny in [&[][..], &[ALL]] {
        let guest = StandIn::new(&egress, &[], deny).await;
        let listener = listen(&guest);
        assert!(soon(guest.namespace.connect(ENVD_PORT)).await.unwrap().nodelay().unwrap());
        assert_eq!(listener.accept().await.unwrap().1.ip(), HOST_ADDRESS);
        assert_eq!(soon(guest.namespace.connect(1)).await.unwrap_err().kind(), ConnectionRefused);
    }
}

#[tokio::test]
async fn a_hundred_namespaces_are_made_at_once_and_leave_the_host_as_it_was() {
    let world = World::enter();
    let (egress, survey) = (world.egress(&[]), "ip -4 route show table all; ip -4 address");
    let before = run(survey);
    let all = futures::future::try_join_all((0..100).map(|_| egress.namespace(0))).await.unwrap();
    assert_eq!(run(survey), before);
    let link = inside(&all[99], || run("ip address show tap0; ip neighbour"));
    assert!(link.contains("PERMANENT") && !link.contains("inet6"), "{link}");
}

#[tokio::test]
async fn the_first_syn_after_the_tap_is_opened_is_not_lost() {
    let egress = World::enter().egress(&[]);
    for _ in 0..20 {
        let namespace = egress.namespace(0).await.unwrap();
        let mut tap = attach(inside(&namespace, tun_device)).unwrap();
        let mut connecting = pin!(namespace.connect(ENVD_PORT));
        eventually("the node has sent a SYN", async || {
            assert!(futures::poll!(&mut connecting).is_pending());
            inside(&namespace, || run("ss --no-header --tcp state syn-sent")).contains("49983")
        })
        .await;
        tap.read_exact(&mut [0; 54]).expect("the SYN is on the link");
    }
}

#[tokio::test]
async fn only_its_owner_opens_the_tap() {
    let namespace = World::enter().egress(&[]).namespace(4000).await.unwrap();
    let [first, second] = [(); 2].map(|()| inside(&namespace, tun_device));
    assert_eq!(as_user(4001, || attach(first)).unwrap_err().kind(), PermissionDenied);
    as_user(4000, || attach(second)).unwrap();
}

#[tokio::test]
async fn a_missing_privilege_is_named() {
    let world = World::enter();
    let error = as_user(4000, || {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async { world.egress(&[]).namespace(0).await.err() })
    });
    assert!(error.unwrap().to_string().contains("CAP_SYS_ADMIN"));
}

#[tokio::test]
async fn a_dropped_namespace_vanishes_with_all_its_flows() {
    let world = World::enter();
    let guest = world.guest(&[], &[]).await;
    // The kernel removes both ends of a veth when it frees the namespace of one.
    let path = format!("/proc/{}/fd/{}", std::process::id(), guest.namespace.as_fd().as_raw_fd());
    run(&format!("ip link add canary type veth peer name canary netns {path}"));
    let (_listener, _outbound) = (listen(&guest), guest.greet(A).await.unwrap());
    let inbound = guest.namespace.connect(ENVD_PORT).await.unwrap();
    guest.exchange(A, ECHO, b"?").await.unwrap();
    guest.resolve("a.test").await.unwrap();

    drop(guest);
    drop(inbound);
    eventually("the namespace is gone", async || !run("ip link").contains("canary")).await;
    assert_eq!(run("ss --no-header --tcp --udp state established"), "");
}
