use coppice_client::{Client, Reason, v1};
use coppice_tests::{SandboxExt, Server, assert_fails, sandbox, tenant};

#[tokio::test]
async fn a_tenant_neither_sees_nor_reaches_anothers_sandbox() {
    let (theirs, stranger) = (sandbox().await, tenant().await);
    let wanted = Client::sandbox(&stranger, theirs.id());
    assert_eq!(stranger.list().await.unwrap(), []);
    assert_fails(wanted.info().await, Reason::SandboxNotFound);
    assert_fails(wanted.exec("true").await, Reason::SandboxNotFound);
    assert_fails(wanted.read_file("/etc/passwd").await, Reason::SandboxNotFound);
    assert_fails(wanted.write_file("note", "").await, Reason::SandboxNotFound);
    assert_fails(wanted.tunnel(8000).await, Reason::SandboxNotFound);
    assert_fails(wanted.fork(1).await, Reason::SandboxNotFound);
    assert_fails(wanted.snapshot().await, Reason::SandboxNotFound);
    assert_fails(wanted.set_timeout(<_>::default()).await, Reason::SandboxNotFound);
    assert_fails(wanted.set_network(<_>::default()).await, Reason::SandboxNotFound);
    assert_fails(wanted.pause().await, Reason::SandboxNotFound);
    assert_fails(wanted.resume().await, Reason::SandboxNotFound);
    assert_fails(wanted.delete().await, Reason::SandboxNotFound);
    theirs.sh("test ! -e note").await;
}

#[tokio::test]
async fn a_tenant_neither_sees_nor_uses_anothers_snapshot() {
    let (theirs, stranger) = (sandbox().await, tenant().await);
    let request = v1::CreateSnapshotRequest { name: "private".into(), ..<_>::default() };
    let snapshot = theirs.snapshot_with(request).await.unwrap();
    assert!(stranger.list_snapshots().await.unwrap().iter().all(|listed| listed.shared));
    for reference in [&snapshot.id, &snapshot.name] {
        assert_fails(stranger.get_snapshot(reference).await, Reason::SnapshotNotFound);
        assert_fails(stranger.create(reference).await, Reason::SnapshotNotFound);
        assert_fails(stranger.delete_snapshot(reference).await, Reason::SnapshotNotFound);
    }
    assert_eq!(theirs.tenant.get_snapshot("private").await.unwrap().id, snapshot.id);
}

#[tokio::test]
async fn only_an_administrator_manages_keys_and_shared_templates() {
    let tenant = tenant().await;
    assert_fails(tenant.create_key("default", true).await, Reason::Forbidden);
    assert_fails(tenant.list_keys().await, Reason::Forbidden);
    assert_fails(tenant.revoke_key("any").await, Reason::Forbidden);
    let shared = v1::ImportOptions { name: "common".into(), shared: true, ..<_>::default() };
    assert_fails(tenant.import(shared, &[0; 1024][..]).await, Reason::Forbidden);
    assert!(tenant.delete_snapshot("base").await.is_err());
    assert!(tenant.get_snapshot("base").await.unwrap().shared);
}

#[tokio::test]
async fn a_revoked_key_stops_working_and_the_tenants_other_key_goes_on() {
    let (tenant, server) = (tenant().await, Server::shared());
    let admin = server.client().await;
    let created = admin.create_key(&tenant.name, false).await.unwrap();
    let client = Client::connect(&server.url(), &created.secret).await.unwrap();
    assert_eq!(client.describe().await.unwrap().tenant, tenant.name);
    let key = created.key.unwrap();
    assert!(admin.list_keys().await.unwrap().contains(&key));
    admin.revoke_key(&key.id).await.unwrap();
    assert_fails(client.describe().await, Reason::Unauthenticated);
    assert_fails(admin.revoke_key(&key.id).await, Reason::KeyNotFound);
    tenant.describe().await.unwrap();
}

#[tokio::test]
async fn a_keys_secret_is_neither_stored_nor_logged() {
    let (tenant, server) = (tenant().await, Server::shared());
    tenant.describe().await.unwrap();
    let records = server.records();
    assert!(records.contains(&tenant.name) && !records.contains(&tenant.api_key));
    assert!(!server.log().contains(&tenant.api_key));
}
