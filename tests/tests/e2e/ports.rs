//! Tunnels into a guest, and the connections that it has of its own.

use coppice_client::{Command, Reason, Sandbox, Tunnel};
use coppice_proto::guest::{ENVD_PORT, GUEST_ADDRESS, HOST_ADDRESS};
use coppice_tests::{SandboxExt, assert_fails, sandbox};

use crate::commands::read_until;

/// Echoes on each of its arguments in turn, from port 7001 up.
const ECHO: &str = "
import _socket as s, sys
servers = []
for port, host in enumerate(sys.argv[1:], 7001):
    server = s.socket(s.AF_INET6 if ':' in host else s.AF_INET)
    server.bind((host, port)); server.listen(); servers.append(server)
print('listening', flush=True)
for server in servers:
    with open(server._accept()[0], 'r+b', 0) as peer:
        while data := peer.read(65536): peer.write(data)
        peer.write(b'bye')
";

async fn serve_echo(sandbox: &Sandbox, hosts: &[&str]) {
    let command = Command::argv(["python", "-Sc", ECHO].iter().chain(hosts).copied());
    read_until(&mut sandbox.spawn(command).await.unwrap(), "listening").await;
}

async fn read_to_end(tunnel: &mut Tunnel) -> Vec<u8> {
    let mut received = Vec::new();
    while let Some(data) = tunnel.receive().await.unwrap() {
        received.extend_from_slice(&data);
    }
    received
}

#[tokio::test]
async fn a_tunnel_reaches_any_local_address_and_closes_one_half_at_a_time() {
    let sandbox = sandbox().await;
    serve_echo(&sandbox, &["127.0.0.1", "::1", &GUEST_ADDRESS.to_string()]).await;
    let sent: Vec<u8> = (0..300_000).map(|index| (index % 251) as u8).collect();
    for port in 7001..=7003 {
        let mut tunnel = sandbox.tunnel(port).await.unwrap();
        tunnel.send(sent.clone()).await.unwrap();
        tunnel.finish();
        assert!(read_to_end(&mut tunnel).await == [&sent[..], b"bye"].concat());
    }
    assert!(assert_fails(sandbox.tunnel(7004).await, Reason::PortClosed).contains("7004"));
    assert_fails(sandbox.tunnel(0).await, Reason::InvalidArgument);
}

#[tokio::test]
async fn tunnels_go_past_envd_up_to_a_limit_and_a_pause_ends_both_kinds() {
    const NAME_THE_PEER: &str = "
import _socket as s, os
server = s.socket(); server.bind(('', 7001)); server.listen(); print('listening', flush=True)
while True:
    peer, (host, _) = server._accept(); os.write(peer, host.encode())
";
    let sandbox = sandbox().await;
    let server = Command::argv(["python", "-Sc", NAME_THE_PEER]);
    read_until(&mut sandbox.spawn(server).await.unwrap(), "listening").await;
    let mut tunnels = Vec::new();
    for number in 0..=64 {
        let mut tunnel = sandbox.tunnel(7001).await.unwrap();
        let peer = if number < 64 { HOST_ADDRESS.to_string() } else { "127.0.0.1".into() };
        assert_eq!(tunnel.receive().await.unwrap().unwrap(), peer);
        tunnels.push(tunnel);
    }
    sandbox.pause().await.unwrap();
    for tunnel in &mut tunnels[63..] {
        assert_fails(tunnel.receive().await, Reason::SandboxPaused);
    }
}

#[tokio::test]
async fn envd_answers_neither_a_tunnel_nor_a_process_of_its_own_guest() {
    let sandbox = sandbox().await;
    assert_fails(sandbox.tunnel(ENVD_PORT).await, Reason::PortClosed);
    for host in ["127.0.0.1", &GUEST_ADDRESS.to_string()] {
        // An HTTP/2 server speaks first, so an answer would be at least one byte.
        let output = sandbox.exec(format!("head -c 1 </dev/tcp/{host}/{ENVD_PORT}")).await.unwrap();
        assert!(output.stdout.is_empty(), "{host} answered");
    }
    // Any user may bind the host's address with IP_FREEBIND, but not send from it.
    let pose = format!(
        "import _socket as s; c = s.socket(); c.setsockopt(s.SOL_IP, 15, 1); c.settimeout(5)\n\
         c.bind(('{HOST_ADDRESS}', 0)); print(c.connect_ex(('{GUEST_ADDRESS}', {ENVD_PORT})))"
    );
    assert_eq!(
        sandbox.sh(Command::argv(["python", "-Sc", &pose])).await,
        libc::ENETUNREACH.to_string()
    );
}

#[tokio::test]
async fn a_child_loses_its_parents_outside_connections_and_keeps_those_inside_the_guest() {
    let parent = sandbox().await;
    serve_echo(&parent, &["127.0.0.1"]).await;
    let script = format!(
        "exec 3<>/dev/tcp/127.0.0.1/7001 4<>/dev/tcp/{HOST_ADDRESS}/53 && echo open
        read; echo alive >&3; head -1 <&3"
    );
    let mut client = parent.spawn(Command::script(script).keep_stdin_open()).await.unwrap();
    read_until(&mut client, "open\n").await;
    let child = parent.child().await;
    let outside = child.sh(format!("ss -Htn state established dst {HOST_ADDRESS}")).await;
    assert_eq!(outside.lines().count(), 1, "only the node's own is left: {outside}");
    let inherited = child.attach(client.id());
    inherited.stdin().write("\n").await.unwrap();
    assert_eq!(inherited.output().await.unwrap().stdout, "open\nalive\n");
}
