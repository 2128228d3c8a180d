//! Creating and finding sandboxes.

use coppice_client::{Reason, v1};
use coppice_tests::{SandboxExt, Server, assert_fails, sandbox, tenant};

use crate::support::pairs;

#[tokio::test]
async fn base_has_its_tools_and_a_user_with_sudo() {
    let sandbox = sandbox().await;
    assert_eq!(sandbox.sh("id -un; pwd; sudo id -un 2>&1").await, "user\n/home/user\nroot");
    sandbox.sh("hash python3 pip git curl ps ip apt-get && tput -T xterm-256color colors").await;
    sandbox.sh("test -s /etc/ssl/certs/ca-certificates.crt").await;
    // Python says so when a module's bytecode is stale, which makes every start slow.
    sandbox.sh("python -v -c 'import json' 2> log && ! grep 'is stale' log").await;
}

#[tokio::test]
async fn a_repeated_idempotency_key_returns_the_same_sandbox() {
    let (tenant, other) = (tenant().await, tenant().await);
    let request = v1::CreateRequest { idempotency_key: "once".into(), ..<_>::default() };
    let create = async || tenant.create_with(request.clone()).await.unwrap().id().to_owned();
    let (first, raced) = tokio::join!(create(), create());
    assert_eq!((&raced, &create().await), (&first, &first));
    assert_eq!(tenant.list().await.unwrap().len(), 1);
    assert_ne!(other.create_with(request.clone()).await.unwrap().id(), first);

    let options = Some(v1::SandboxOptions { labels: pairs(&[("a", "b")]), ..<_>::default() });
    let changed = v1::CreateRequest { options, ..request };
    assert_fails(tenant.create_with(changed).await, Reason::IdempotencyConflict);
}

#[tokio::test]
async fn a_listing_is_filtered_ordered_and_paged() {
    type Filter = v1::ListSandboxesRequest;
    let tenant = tenant().await;
    let mut made = Vec::new();
    for (run, step) in [("a", "1"), ("a", "2"), ("b", "2")] {
        let labels = pairs(&[("run", run), ("step", step)]);
        made.push(tenant.sandbox_with(v1::SandboxOptions { labels, ..<_>::default() }).await);
    }
    made[1].pause().await.unwrap();
    let list = async |filter| -> Vec<usize> {
        let place = |listed: &v1::Sandbox| made.iter().position(|made| made.id() == listed.id);
        tenant
            .list_with(filter)
            .await
            .unwrap()
            .iter()
            .map(|listed| place(listed).unwrap())
            .collect()
    };
    let labelled = |labels| Filter { labels: pairs(labels), ..<_>::default() };
    let paused = v1::SandboxState::Paused.into();
    let started_after = made[1].info().await.unwrap().stopped_at;

    assert_eq!(list(Filter::default()).await, [2, 1, 0]);
    assert_eq!(
        list(Filter { oldest_first: true, page_size: 1, ..<_>::default() }).await,
        [0, 1, 2]
    );
    assert_eq!(list(Filter { page_size: 1, ..labelled(&[("run", "a")]) }).await, [1, 0]);
    assert_eq!(list(labelled(&[("run", "a"), ("step", "2")])).await, [1]);
    assert_eq!(list(Filter { state: paused, ..<_>::default() }).await, [1]);
    assert_eq!(list(Filter { template: "base".into(), ..<_>::default() }).await.len(), 3);
    assert!(list(Filter { template: "other".into(), ..<_>::default() }).await.is_empty());
    made[1].resume().await.unwrap();
    assert_eq!(list(Filter { started_after, ..<_>::default() }).await, [1]);

    // A page's token stays good when the sandbox that it ended on is gone.
    let page = tenant.raw().sandboxes().list(Filter { page_size: 2, ..<_>::default() }).await;
    let page_token = page.unwrap().into_inner().next_page_token;
    made[2].delete().await.unwrap();
    assert_eq!(list(Filter { page_token, ..<_>::default() }).await, [0]);
}

#[tokio::test]
async fn a_sandboxs_id_does_not_follow_from_its_tenant_and_idempotency_key() {
    let request = v1::CreateRequest { idempotency_key: "rollout-17".into(), ..<_>::default() };
    let create = async |server: &Server| {
        server.client().await.create_with(request.clone()).await.unwrap().id().to_owned()
    };
    let (mut server, other) = (Server::start(&[]), Server::start(&[]));
    let id = create(&server).await;
    assert_ne!(create(&other).await, id);
    server.restart();
    assert_eq!(create(&server).await, id);
}
