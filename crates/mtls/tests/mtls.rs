//! Real connections on loopback, to a scheduler whose every answer is `LEASE_NOT_FOUND`.

use std::{
    fs,
    future::pending,
    os::unix::fs::PermissionsExt,
    path::Path,
    pin::pin,
    process::Command,
    time::{Duration, Instant},
};

use coppice_mtls::{Authority, Identity};
use coppice_proto::{
    Link, Reason, Role,
    internal::{PulseRequest, scheduler_client::SchedulerClient},
};
use futures::future::join_all;
use http::Response;
use nix::{
    sched::{CloneFlags, unshare},
    sys::resource::{Resource, getrlimit, setrlimit},
};
use tempfile::TempDir;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::oneshot,
    time::{sleep, timeout},
};
use tonic::{
    Status,
    body::Body,
    transport::{Certificate, ClientTlsConfig, Endpoint},
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const SERVED: Option<Reason> = Some(Reason::LeaseNotFound);

fn certificates() -> TempDir {
    let directory = TempDir::new().unwrap();
    let authority = Authority::open(directory.path()).unwrap();
    Role::ALL.into_iter().for_each(|role| authority.issue(role, DAY).unwrap());
    directory
}

fn identity(directory: &TempDir, role: Role) -> Identity {
    Identity::load(directory.path(), role).unwrap()
}

fn gateway_link(directory: &TempDir, address: &str) -> Link {
    identity(directory, Role::Gateway).link(Role::Scheduler, address)
}

fn read(directory: &TempDir, name: &str) -> String {
    fs::read_to_string(directory.path().join(name)).unwrap()
}

fn write(directory: &TempDir, name: &str, text: &str) {
    fs::write(directory.path().join(name), text).unwrap();
}

fn answers() -> Link {
    Link::new(tower::service_fn(async |_| {
        Err::<Response<Body>, _>(Reason::LeaseNotFound.error("served"))
    }))
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

async fn serve(identity: Identity) -> String {
    let (listener, address) = listen().await;
    tokio::spawn(identity.serve(listener, answers(), pending::<()>()));
    address
}

async fn call(link: &Link) -> Status {
    SchedulerClient::new(link.clone()).pulse(PulseRequest {}).await.unwrap_err()
}

async fn outcome(link: &Link) -> Option<Reason> {
    Reason::of(&call(link).await)
}

async fn until(link: &Link, expected: Option<Reason>) {
    let began = Instant::now();
    while outcome(link).await != expected {
        assert!(began.elapsed() < Duration::from_secs(60), "never {expected:?}");
        sleep(Duration::from_millis(50)).await;
    }
}

async fn assert_unavailable(link: &Link, cause: &str) {
    let status = call(link).await;
    assert_eq!(Reason::of(&status), Some(Reason::Unavailable), "{status}");
    assert!(status.message().contains(cause), "{status}");
}

#[tokio::test]
async fn a_call_is_served_only_for_the_roles_that_it_allows() {
    let own = certificates();
    let address = serve(identity(&own, Role::Scheduler)).await;
    assert_eq!(outcome(&gateway_link(&own, &address)).await, SERVED);
    for role in [Role::Node, Role::Scheduler, Role::Snapshotd] {
        let link = identity(&own, role).link(Role::Scheduler, &address);
        assert_eq!(outcome(&link).await, Some(Reason::Forbidden));
    }
}

#[tokio::test]
async fn a_client_refuses_a_server_of_another_role_or_authority() {
    let (own, foreign) = (certificates(), certificates());
    let node = serve(identity(&own, Role::Node)).await;
    assert_unavailable(&gateway_link(&own, &node), "not valid for name").await;
    let stranger = serve(identity(&foreign, Role::Scheduler)).await;
    assert_unavailable(&gateway_link(&own, &stranger), "invalid peer certificate").await;
}

#[tokio::test]
async fn a_server_refuses_plaintext_no_certificate_and_another_authoritys() {
    let (own, foreign) = (certificates(), certificates());
    let address = serve(identity(&own, Role::Scheduler)).await;
    let plain = Endpoint::new(format!("http://{address}")).unwrap();
    assert_eq!(outcome(&Link::new(plain.connect_lazy())).await, None);

    let anonymous = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(read(&own, "ca.pem")))
        .domain_name("scheduler.coppice.internal");
    let certified = anonymous.clone().identity(tonic::transport::Identity::from_pem(
        read(&own, "gateway.pem"),
        read(&own, "gateway.key"),
    ));
    for (tls, expected) in [(anonymous, None), (certified, SERVED)] {
        let endpoint = Endpoint::from_shared(format!("https://{address}")).unwrap();
        let link = Link::new(endpoint.tls_config(tls).unwrap().connect_lazy());
        assert_eq!(outcome(&link).await, expected);
    }

    write(&foreign, "ca.pem", &(read(&foreign, "ca.pem") + &read(&own, "ca.pem")));
    assert_unavailable(&gateway_link(&foreign, &address), "fatal alert").await;
}

#[tokio::test]
async fn an_expired_certificate_is_refused_until_it_is_renewed_without_a_restart() {
    let own = certificates();
    let lasting = identity(&own, Role::Gateway);
    let lasting_server = serve(identity(&own, Role::Scheduler)).await;
    // Only the short-lived ones see their files change.
    let brief = TempDir::new().unwrap();
    ["ca.pem", "ca.key"].iter().for_each(|name| write(&brief, name, &read(&own, name)));
    let authority = Authority::open(brief.path()).unwrap();
    let [client, server] = [Role::Gateway, Role::Scheduler].map(|role| {
        authority.issue(role, Duration::from_secs(3)).unwrap();
        identity(&brief, role)
    });
    let brief_server = serve(server).await;
    sleep(Duration::from_secs(4)).await;

    let from_brief = client.link(Role::Scheduler, &lasting_server);
    let to_brief = lasting.link(Role::Scheduler, &brief_server);
    assert_unavailable(&from_brief, "CertificateExpired").await;
    assert_unavailable(&to_brief, "expired").await;
    let at_start = Identity::load(brief.path(), Role::Gateway).err().unwrap().to_string();
    assert!(at_start.contains("gateway.pem") && at_start.contains("expired"), "{at_start}");

    Role::ALL.into_iter().for_each(|role| authority.issue(role, DAY).unwrap());
    until(&from_brief, SERVED).await;
    until(&to_brief, SERVED).await;
}

#[tokio::test]
async fn a_new_authority_is_taken_up_and_the_old_ones_connections_are_closed() {
    let (server, old, new) = (certificates(), TempDir::new().unwrap(), certificates());
    let both = read(&server, "ca.pem") + &read(&new, "ca.pem");
    ["gateway.pem", "gateway.key"].iter().for_each(|it| write(&old, it, &read(&server, it)));
    [&old, &new].iter().for_each(|directory| write(directory, "ca.pem", &both));
    let address = serve(identity(&server, Role::Scheduler)).await;
    let (from_old, from_new) = (gateway_link(&old, &address), gateway_link(&new, &address));
    assert_eq!(outcome(&from_old).await, SERVED);
    assert_eq!(outcome(&from_new).await, Some(Reason::Unavailable));

    let only_new = both.strip_prefix(&read(&server, "ca.pem")).unwrap();
    write(&server, "ca.pem", only_new);
    ["scheduler.pem", "scheduler.key"].iter().for_each(|it| write(&server, it, &read(&new, it)));
    until(&from_new, SERVED).await;
    until(&from_old, Some(Reason::Unavailable)).await;
}

#[tokio::test]
async fn bad_files_are_named_at_the_start_and_leave_the_old_ones_in_use_later() {
    let (own, foreign) = (certificates(), certificates());
    let half = |name| read(&own, name)[..200].to_owned();
    let damages = [
        ("scheduler.pem", half("scheduler.pem")),
        ("scheduler.key", half("scheduler.key")),
        ("scheduler.key", read(&own, "node.key")),
        ("ca.pem", String::new()),
        ("ca.pem", read(&own, "ca.pem") + &half("ca.pem")),
    ];
    let damages = damages.into_iter().map(|(name, text)| (name, text, name));
    let foreign_bundle = ("ca.pem", read(&foreign, "ca.pem"), "scheduler.pem");
    join_all(damages.chain([foreign_bundle]).map(async |(name, text, blamed)| {
        let copy = TempDir::new().unwrap();
        for name in ["ca.pem", "scheduler.pem", "scheduler.key"] {
            write(&copy, name, &format!("\u{feff}{}", read(&own, name).replace('\n', "\r\n")));
        }
        let address = serve(identity(&copy, Role::Scheduler)).await;
        write(&copy, name, &text);
        let error = Identity::load(copy.path(), Role::Scheduler).err().unwrap().to_string();
        assert!(error.contains(blamed), "{error}");
        sleep(Duration::from_millis(2500)).await;
        assert_eq!(outcome(&gateway_link(&own, &address)).await, SERVED);
    }))
    .await;
}

#[tokio::test]
async fn an_unsent_call_is_unavailable_and_a_broken_one_has_no_reason() {
    let own = certificates();
    let (listener, address) = listen().await;
    let link = gateway_link(&own, &address);
    let (arrived, mut arrivals) = tokio::sync::mpsc::channel(1);
    let silent = Link::new(tower::service_fn(move |_| {
        arrived.try_send(()).unwrap();
        pending::<tonic::Result<Response<Body>>>()
    }));
    let (stop, stopped) = oneshot::channel::<()>();
    let server = tokio::spawn(identity(&own, Role::Scheduler).serve(listener, silent, stopped));
    let stopping = async {
        arrivals.recv().await;
        drop(stop);
        server.await.unwrap();
    };
    assert_eq!(tokio::join!(outcome(&link), stopping).0, None);
    assert_unavailable(&link, "refused").await;

    let listener = TcpListener::bind(&address).await.unwrap();
    tokio::spawn(identity(&own, Role::Scheduler).serve(listener, answers(), pending::<()>()));
    assert_eq!(outcome(&link).await, SERVED);
}

#[tokio::test]
async fn a_call_behind_too_many_unfinished_handshakes_waits_for_its_turn() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let own = certificates();
    let address = serve(identity(&own, Role::Scheduler)).await;
    let link = gateway_link(&own, &address);
    let mut silent = Vec::new();
    for _ in 0..1100 {
        silent.push(TcpStream::connect(&address).await.unwrap());
    }
    let mut call = pin!(outcome(&link));
    assert!(timeout(Duration::from_millis(100), &mut call).await.is_err());
    drop(silent);
    assert_eq!(call.await, SERVED);
}

/// Needs root, for a network namespace that only this test's thread is in.
#[tokio::test]
async fn a_partition_breaks_calls_long_before_pings_would() {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    let set_network = |state| {
        assert!(Command::new("ip").args(["link", "set", "lo", state]).status().unwrap().success());
    };
    set_network("up");
    let own = certificates();
    let link = gateway_link(&own, &serve(identity(&own, Role::Scheduler)).await);
    assert_eq!(outcome(&link).await, SERVED);

    set_network("down");
    let broken = timeout(Duration::from_secs(20), join_all((0..100).map(|_| outcome(&link)))).await;
    assert_eq!(broken.unwrap(), [None; 100]);
    assert_eq!(outcome(&link).await, Some(Reason::Unavailable));
    set_network("up");
    assert_eq!(outcome(&link).await, SERVED);
}

#[test]
fn renewal_keeps_the_authority_and_needs_its_own_key() {
    let (own, foreign) = (certificates(), certificates());
    let [authority, node] = ["ca.pem", "node.pem"].map(|name| read(&own, name));
    let renew = |directory: &Path| Authority::open(directory)?.issue(Role::Node, DAY);
    renew(own.path()).unwrap();
    assert_eq!(read(&own, "ca.pem"), authority);
    assert_ne!(read(&own, "node.pem"), node);
    for key in ["ca.key", "node.key"] {
        assert_eq!(own.path().join(key).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    let node = read(&own, "node.pem");
    write(&own, "ca.key", &read(&foreign, "ca.key"));
    assert!(renew(own.path()).unwrap_err().to_string().contains("ca.key"));
    fs::remove_file(own.path().join("ca.key")).unwrap();
    assert!(renew(own.path()).unwrap_err().to_string().contains("ca.key"));
    assert_eq!([read(&own, "ca.pem"), read(&own, "node.pem")], [authority, node]);
}
