use std::{collections::BTreeMap, time::Duration};

use coppice_client::{Command, Options, Reason, time, v1};
use coppice_tests::{SandboxExt, Server, assert_fails};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::{http, variable};

/// Fits in a message, and in no field.
fn long() -> String {
    "a".repeat(2 << 20)
}

fn pairs(count: usize) -> BTreeMap<String, String> {
    (0..count).map(|number| (format!("n{number}"), String::new())).collect()
}

/// Makes a raw call with a request that has only these fields, and expects this reason.
macro_rules! refused {
    ($reason:ident, $service:expr, $method:ident, $request:ident { $($fields:tt)* }) => {{
        #[allow(clippy::needless_update)]
        let request = v1::$request { $($fields)*, ..<_>::default() };
        assert_fails(Box::pin($service.$method(request)).await, Reason::$reason);
    }};
    ($service:expr, $($rest:tt)*) => { refused!(InvalidArgument, $service, $($rest)*) };
}

#[tokio::test]
async fn every_api_refuses_what_is_past_its_limits_and_keeps_none_of_it() {
    let server = Server::start(&[]);
    let sandbox = server.client().await.create("base").await.unwrap();
    let before = server.footprint().service_memory();
    Box::pin(starts(&sandbox)).await;
    Box::pin(names(&sandbox)).await;
    Box::pin(guest_calls(&sandbox)).await;
    Box::pin(e2b(&server, &sandbox)).await;

    // The connection that took all this still works, and nothing was started.
    assert_eq!(sandbox.sh("echo well").await, "well");
    assert_eq!(sandbox.client().list().await.unwrap().len(), 1);
    let grown = server.footprint().service_memory().saturating_sub(before);
    assert!(grown < 128 << 20, "the service grew by {} MiB", grown >> 20);
    assert!(server.log().len() < 1 << 20);
}

async fn starts(sandbox: &coppice_client::Sandbox) {
    let (client, id) = (sandbox.client(), || sandbox.id().to_owned());
    let mut api = client.raw().sandboxes();
    let many = |count| v1::Network { allow_out: vec!["a.test".into(); count], ..<_>::default() };
    for options in [
        Options::new().label("a", "b".repeat(64 << 10)).into(),
        Options::new().env("A", "b".repeat(128 << 10)).into(),
        Options::new().timeout(Duration::from_secs(3651 * 86_400)).into(),
        Options::new().idle_pause(Duration::from_millis(999)).into(),
        Options::new().network(many(257)).into(),
        Options::new().network(v1::Network { deny_out: vec![long()], ..many(0) }).into(),
        Options::new().network(v1::Network { proxy_host: long(), ..many(0) }).into(),
        v1::SandboxOptions { labels: pairs(257), ..<_>::default() },
        v1::SandboxOptions { env: pairs(1025), ..<_>::default() },
        v1::SandboxOptions { lease_id: long(), ..<_>::default() },
    ] {
        refused!(api, create, CreateRequest { options: Some(options) });
    }
    refused!(api, create, CreateRequest { template: "a".repeat(5 << 20) });
    refused!(api, create, CreateRequest { template: long() });
    refused!(api, create, CreateRequest { idempotency_key: long() });
    let image = Some(v1::Image { reference: long(), ..<_>::default() });
    refused!(api, create, CreateRequest { image });
    refused!(api, create_batch, CreateBatchRequest { count: 1001 });
    for paths in [vec![format!("/{}", long())], vec!["/a".into(); 257], vec!["/a/../..".into()]] {
        let source = Some(v1::fork_request::Source::SandboxId(id()));
        let graft = Some(v1::Graft { sandbox_id: id(), paths });
        refused!(api, fork, ForkRequest { source, count: 1, graft });
    }
    refused!(api, rollback, RollbackRequest { sandbox_id: id(), snapshot: long() });
    refused!(api, delete_by_label, DeleteByLabelRequest { labels: pairs(257) });
    refused!(api, list, ListSandboxesRequest { template: long() });
    refused!(api, list, ListSandboxesRequest { page_token: long() });
    refused!(api, list, ListSandboxesRequest { page_size: 1001 });
    refused!(SandboxNotFound, api, get, SandboxRef { sandbox_id: long() });
}

async fn names(sandbox: &coppice_client::Sandbox) {
    let raw = || sandbox.client().raw();
    let (mut snapshots, mut templates) = (raw().snapshots(), raw().templates());
    let (mut leases, mut admin) = (raw().leases(), raw().admin());
    refused!(snapshots, create, CreateSnapshotRequest { labels: pairs(257) });
    refused!(snapshots, promote, PromoteRequest { snapshot: long() });
    refused!(snapshots, delete, SnapshotRef { snapshot: long() });
    refused!(snapshots, list, ListSnapshotsRequest { name: long() });
    refused!(templates, get, TemplateRef { name: long() });
    refused!(templates, delete, TemplateRef { name: long() });
    refused!(templates, tag, TagRequest { target: long(), tags: vec!["a".into()] });
    refused!(templates, tag, TagRequest { target: "base".into(), tags: vec!["a".into(); 101] });
    refused!(templates, cancel_build, BuildRef { name: long() });
    refused!(templates, find_upload, UploadRef { key: long() });
    refused!(leases, acquire, AcquireLeaseRequest { name: long() });
    let ttl = Some(time::span(Duration::from_secs(86_401)));
    refused!(leases, acquire, AcquireLeaseRequest { ttl });
    refused!(leases, renew, LeaseRef { lease_id: long() });
    refused!(admin, create_key, CreateKeyRequest { tenant: long() });
    refused!(admin, drain_node, DrainNodeRequest { node_id: long() });
    refused!(KeyNotFound, admin, revoke_key, RevokeKeyRequest { key_id: long() });
    let mut events = raw().events();
    refused!(events, watch, WatchEventsRequest { sandbox_id: long() });

    let keyless = HealthCheckRequest { service: "a".repeat(5000) };
    assert_fails(HealthClient::new(raw().link()).check(keyless).await, Reason::InvalidArgument);
}

async fn guest_calls(sandbox: &coppice_client::Sandbox) {
    let run = || Command::script("true");
    let over = "a".repeat(128 << 10);
    for command in [
        Command::script(&over),
        run().env("A", &over),
        run().id(&over),
        run().user(&over),
        run().directory(&over),
        run().cap(u32::MAX, 0),
    ] {
        assert_fails(sandbox.exec(command).await, Reason::InvalidArgument);
    }
    assert_fails(sandbox.signal(&over, 9).await, Reason::CommandNotFound);
    assert_fails(sandbox.stat(&over).await, Reason::InvalidArgument);
    assert_fails(sandbox.write_file(&over, "").await, Reason::InvalidArgument);
}

async fn e2b(server: &Server, sandbox: &coppice_client::Sandbox) {
    let url = variable(server, "E2B_API_URL");
    let key = vec![format!("X-API-Key: {}", variable(server, "E2B_API_KEY"))];
    let named = format!("E2b-Sandbox-Id: {}", sandbox.id());
    let token = format!("X-Access-Token: {}", sandbox.info().await.unwrap().access_token);
    let agent = |kind: &str| vec![named.clone(), token.clone(), format!("Content-Type: {kind}")];
    let proxied = vec![named.clone(), "E2b-Sandbox-Port: 8000".into(), format!("A: {}", long())];
    let (nested, part) = (vec![b'['; 100_000], format!("--b\r\nA: {}", long()));
    for (line, headers, body, answer) in [
        ("POST /sandboxes", key.clone(), long().as_bytes(), "413"),
        ("POST /sandboxes", key, &[br#"{"a":"#, &nested[..]].concat(), "400"),
        ("GET /", proxied, b"", "431"),
        (
            "POST /filesystem.Filesystem/Stat",
            agent("application/json"),
            &vec![b' '; 17 << 20],
            "larger",
        ),
        (
            "POST /process.Process/Start",
            agent("application/connect+json"),
            b"\0\xff\0\0\0",
            "larger",
        ),
        (
            "POST /files?path=a",
            agent("multipart/form-data; boundary=b"),
            part.as_bytes(),
            "too long",
        ),
    ] {
        let response = http(&url, line, &headers, body).await;
        assert!(response.contains(answer), "{line}: {response:.500}");
    }
}
