//! Real VMs under `coppiced`, with the programs that `base` comes with.

use coppice_client::{Command, Reason, Sandbox, v1};
use coppice_proto::guest::{GUEST_ADDRESS, HOST_ADDRESS};
use coppice_tests::{SandboxExt, Server, assert_fails, eventually};

use crate::world::*;

const REFUSED: &str = "refused";

async fn sandbox(world: &World, server: &Server, allow: &[&str], deny: &[&str]) -> Sandbox {
    let options = v1::SandboxOptions { network: Some(network(allow, deny)), ..<_>::default() };
    let request = v1::CreateRequest { options: Some(options), ..<_>::default() };
    let sandbox = server.client().await.create_with(request).await.unwrap();
    sandbox.sh(Command::script("cat >/tmp/ca.pem").stdin(world.site.certificate.clone())).await;
    sandbox
}

/// The address of the server that answered, or [`REFUSED`]. A timeout fails the test.
async fn curl(sandbox: &Sandbox, arguments: &str) -> String {
    let curl = format!("curl --silent --max-time 80 --cacert /tmp/ca.pem {arguments}");
    sandbox.sh(format!("{curl} || {{ [ $? != 28 ] && echo {REFUSED}; }}")).await
}

#[tokio::test]
async fn a_guest_reaches_the_internet_and_openings_but_not_the_host_or_a_neighbour() {
    let world = World::enter();
    let server = world.coppiced(&["mirror.test:443"]);
    let guest = sandbox(&world, &server, &[], &[]).await;
    assert_eq!(curl(&guest, "https://a.test").await, A.to_string());
    assert_eq!(curl(&guest, "https://mirror.test").await, PRIVATE.to_string());
    assert_eq!(guest.sh("getent ahostsv4 big.test | grep -c STREAM").await, "100");
    let echo = "exec 3<>/dev/udp/b.test/7; echo ping >&3; head -c 5 <&3";
    assert_eq!(guest.sh(Command::argv(["bash", "-c", echo])).await, "ping");

    guest.set_network(network(&[ALL, "*"], &[])).await.unwrap();
    let api = server.url().rsplit(':').next().unwrap().to_owned();
    let closed = ["mirror.test", "secret.test", "host.test"].map(String::from).into_iter();
    for place in closed.chain([format!("{HOST_ADDRESS}:{api}"), format!("{HOST_ADDRESS}")]) {
        assert_eq!(curl(&guest, &format!("http://{place}")).await, REFUSED, "{place}");
    }
    assert!(![OTHER_PRIVATE, HOST_PUBLIC].iter().any(|&address| world.site.was_reached(address)));

    let neighbour = guest.child().await;
    neighbour.sh("python3 -m http.server 8000 >/dev/null 2>&1 &").await;
    let page = format!("http://{GUEST_ADDRESS}:8000");
    eventually("the neighbour serves", async || curl(&neighbour, &page).await != REFUSED).await;
    assert_eq!(curl(&guest, &page).await, REFUSED);
    assert_eq!(curl(&guest, &format!("http://{HOST_ADDRESS}:8000")).await, REFUSED);
}

#[tokio::test]
async fn rules_change_live_and_hold_across_fork_pause_and_restart() {
    let world = World::enter();
    let mut server = world.coppiced(&[]);
    let parent = sandbox(&world, &server, &[], &[ALL]).await;
    assert_eq!(curl(&parent, &format!("http://{A}")).await, REFUSED);
    assert_eq!(curl(&parent, "http://b.test").await, REFUSED);

    let bad = parent.set_network(network(&["a.test/path"], &[])).await;
    assert!(assert_fails(bad, Reason::InvalidArgument).contains("a.test/path"));
    parent.set_network(network(&["*.a.test", "one.cdn.test"], &[ALL])).await.unwrap();
    assert_eq!(curl(&parent, "https://www.a.test").await, A.to_string());
    // With `--resolve`, curl is a program that kept an old answer, or one that lies.
    let get = async |sandbox: &Sandbox, name: &str, address| {
        curl(sandbox, &format!("--resolve {name}:443:{address} https://{name}")).await
    };
    assert_eq!(get(&parent, "www.a.test", B).await, A.to_string());
    assert_eq!(get(&parent, "one.cdn.test", SHARED).await, SHARED.to_string());
    assert_eq!(get(&parent, "two.cdn.test", SHARED).await, REFUSED);

    let child = parent.child().await;
    assert_eq!(get(&child, "www.a.test", A).await, A.to_string());
    assert_eq!(get(&child, "b.test", B).await, REFUSED);
    child.delete().await.unwrap();

    parent.pause().await.unwrap();
    server.restart();
    let resumed = server.client().await.sandbox(parent.id());
    resumed.resume().await.unwrap();
    assert_eq!(get(&resumed, "www.a.test", A).await, A.to_string());
    assert_eq!(get(&resumed, "b.test", B).await, REFUSED);
    assert!(!world.site.was_reached(B) && !world.zone.was_asked("b.test"));
}

#[tokio::test]
async fn a_parent_keeps_its_connection_across_a_fork_until_its_policy_changes() {
    let world = World::enter();
    let server = world.coppiced(&[]);
    let parent = sandbox(&world, &server, &[], &[]).await;
    let hold = "exec 3<>/dev/tcp/a.test/22; read -r <&3; touch /tmp/held; cat <&3; touch /tmp/cut";
    parent.sh(format!("bash -c '{hold}' >/dev/null 2>&1 &")).await;
    let has = async |sandbox: &Sandbox, file| sandbox.sh("ls /tmp").await.contains::<&str>(file);
    eventually("the connection is open", async || has(&parent, "held").await).await;

    let child = parent.child().await;
    eventually("the child's copy is reset", async || has(&child, "cut").await).await;
    assert!(!has(&parent, "cut").await);
    parent.set_network(network(&[], &["a.test"])).await.unwrap();
    eventually("the parent's is reset", async || has(&parent, "cut").await).await;
}

mod heavy {
    use super::*;

    #[tokio::test]
    async fn git_apt_and_pip_work_through_an_allow_list() {
        let world = World::enter();
        packages::publish(&world);
        let server = world.coppiced(&["mirror.test"]);
        let guest = sandbox(&world, &server, &["a.test", "mirror.test"], &[ALL]).await;

        let git = "git -c http.sslCAInfo=/tmp/ca.pem clone -q https://a.test/greeting.git";
        assert_eq!(guest.sh(format!("{git} && cat greeting/greeting")).await, "from git");

        let apt = "set -e; rm -f /etc/apt/sources.list.d/*
            echo 'deb [trusted=yes] http://mirror.test/apt /' >/etc/apt/sources.list
            { apt-get update && apt-get install -y greeting; } >&2; cat /usr/share/greeting";
        assert_eq!(guest.sh(Command::script(apt).user("root")).await, "from apt");

        let pip =
            "pip install -q --cert /tmp/ca.pem --index-url https://mirror.test/simple greeting";
        assert_eq!(guest.sh(format!("{pip} && python3 -m greeting")).await, "from pip");
    }
}
