//! Templates and their tags. What needs a build to run is in `heavy`.

mod heavy;

use coppice_client::{Build, Client, Reason, v1};
use coppice_tests::{Server, assert_fails, tenant};

async fn waiting(client: &Client, name: &str, tags: &[&str]) -> coppice_client::Result<Build> {
    let tags = tags.iter().map(|&tag| tag.into()).collect();
    client.create_build(v1::CreateBuildRequest { name: name.into(), tags, ..<_>::default() }).await
}

#[tokio::test]
async fn one_build_at_a_time_can_want_a_tag() {
    let (owner, other) = (tenant().await, tenant().await);
    let first = waiting(&owner, "app", &["a", "b"]).await.unwrap();
    assert!(
        assert_fails(waiting(&owner, "app", &["b"]).await, Reason::BuildInProgress)
            .contains(first.id())
    );
    let beside = waiting(&owner, "app", &["c"]).await.unwrap();

    assert_fails(other.get_template("app").await, Reason::SnapshotNotFound);
    assert_fails(other.build("app", first.id()).cancel().await, Reason::SnapshotNotFound);
    first.cancel().await.unwrap();
    assert!(assert_fails(first.follow(drop).await, Reason::BuildFailed).contains("cancelled"));
    waiting(&owner, "app", &["b"]).await.unwrap();

    owner.delete_template("app").await.unwrap();
    assert_fails(beside.start(<_>::default()).await, Reason::SnapshotNotFound);
}

#[tokio::test]
async fn bad_names_tags_and_recipes_are_refused_before_anything_runs() {
    let tenant = tenant().await;
    for (name, tag) in
        [("a/b", "t"), ("", "t"), ("a", "x:"), ("a", "00000000-0000-4000-8000-000000000000")]
    {
        assert_fails(waiting(&tenant, name, &[tag]).await, Reason::InvalidArgument);
    }
    let step = |path: &str| v1::Step {
        action: Some(v1::step::Action::Directory(path.into())),
        force: false,
    };
    for (steps, cause) in
        [(vec![step("/"), step("${A")], "step 2"), (vec![step("/"); 257], "256 steps")]
    {
        let build = waiting(&tenant, "app", &[]).await.unwrap();
        let refusal = build.start(v1::Recipe { steps, ..<_>::default() }).await;
        assert!(assert_fails(refusal, Reason::InvalidArgument).contains(cause));
    }
    assert_fails(tenant.upload_tar("short", 5, &b"abc"[..]).await, Reason::InvalidArgument);
    assert_fails(tenant.upload_tar("huge", 9 << 30, &b"abc"[..]).await, Reason::InvalidArgument);
    let found = tenant.raw().templates().find_upload(v1::UploadRef { key: "short".into() }).await;
    assert!(!found.unwrap().get_ref().present);
}

#[tokio::test]
async fn a_named_snapshot_is_a_template_that_can_be_tagged_and_shared() {
    let (admin, other) = (Server::shared().client().await, tenant().await);
    let sandbox = admin.create("base").await.unwrap();
    let named = v1::CreateSnapshotRequest { name: other.name.clone(), ..<_>::default() };
    let (name, tagged) = (&other.name, &format!("{}:v1", other.name));
    let first = sandbox.snapshot_with(named.clone()).await.unwrap();
    let build = admin.tag(name, &["v1"]).await.unwrap();
    let second = sandbox.snapshot_with(named).await.unwrap();
    sandbox.delete().await.unwrap();
    assert_eq!(admin.get_snapshot(name).await.unwrap().id, second.id);
    assert_eq!(admin.get_snapshot(&format!("{name}:{}", build.id)).await.unwrap().id, first.id);
    assert_fails(other.get_snapshot(tagged).await, Reason::SnapshotNotFound);

    let share = |shared| v1::ShareRequest { name: name.clone(), shared };
    admin.raw().templates().share(share(true)).await.unwrap();
    assert_eq!(other.get_snapshot(tagged).await.unwrap().id, first.id);
    assert!(other.list_templates().await.unwrap().iter().any(|it| it.name == *name && it.shared));
    assert_fails(other.tag(tagged, &["mine"]).await, Reason::Forbidden);
    assert_fails(other.delete_template(name).await, Reason::Forbidden);
    admin.raw().templates().share(share(false)).await.unwrap();
    assert_fails(other.get_snapshot(&first.id).await, Reason::SnapshotNotFound);

    admin.delete_template(name).await.unwrap();
    for snapshot in [first, second] {
        assert_fails(admin.get_snapshot(&snapshot.id).await, Reason::SnapshotNotFound);
    }
}
