//! Work that lives in one gateway, reached through the other and outliving neither.

use coppice_client::{Client, Reason, v1};
use coppice_tests::{Cluster, Party, SandboxExt, assert_fails, eventually};
use futures::TryStreamExt;

#[tokio::test]
async fn builds_and_grafts_go_through_any_gateway_and_a_dead_ones_are_failed_or_finished() {
    let mut cluster = Cluster::start();
    let [doomed, survivor] = Party::GATEWAYS;
    let (maker, other) = (cluster.client_of(doomed).await, cluster.client_of(survivor).await);
    let cancelled = endless_build("cancelled", &maker, &other).await;
    let ended = other.raw().templates().cancel_build(cancelled).await.unwrap().into_inner();
    assert!(ended.failure.unwrap().message.contains("cancelled"));

    let orphan = endless_build("orphan", &maker, &other).await;
    cluster.restart(survivor);
    let other = cluster.client_of(survivor).await;
    assert_eq!(
        read(&other, &orphan).await.unwrap().build.unwrap().state(),
        v1::BuildState::Building
    );

    let episode = other.create("base").await.unwrap();
    episode.sh("mkdir work; head -c 16M /dev/urandom > work/a; echo whole > work/z").await;
    let paths = vec!["/home/user/work".into()];
    let fork = v1::ForkRequest {
        source: Some(v1::fork_request::Source::Snapshot("base".into())),
        count: 1,
        idempotency_key: "grade".into(),
        graft: Some(v1::Graft { sandbox_id: episode.id().into(), paths }),
        ..<_>::default()
    };
    let _cut_short = maker.raw().sandboxes().fork(fork.clone()).await.unwrap();
    eventually("the child is recorded", async || other.list().await.unwrap().len() == 2).await;
    cluster.kill(doomed);

    let grader = other.fork(fork).await.unwrap().try_next().await.unwrap().unwrap();
    assert_eq!(grader.sh("cat work/z").await, "whole");
    assert_eq!(other.list().await.unwrap().len(), 2);
    let failed = async || {
        read(&other, &orphan)
            .await
            .is_ok_and(|it| it.build.unwrap().state() == v1::BuildState::Failed)
    };
    eventually("the dead gateway's build fails", failed).await;
    assert_fails(other.create("orphan").await, Reason::SnapshotNotFound);
}

/// Made by one gateway, and started and followed through the other until its command runs.
async fn endless_build(name: &str, maker: &Client, other: &Client) -> v1::BuildRef {
    let request = v1::CreateBuildRequest { name: name.into(), ..<_>::default() };
    let build_id = maker.raw().templates().create_build(request).await.unwrap().into_inner().id;
    let build = v1::BuildRef { name: name.into(), build_id };
    let run = v1::RunStep { script: "echo begun; sleep 600".into(), ..<_>::default() };
    let step = v1::Step { action: Some(v1::step::Action::Run(run)), force: false };
    let recipe = Some(v1::Recipe { steps: vec![step], ..<_>::default() });
    let start = v1::StartBuildRequest { build: Some(build.clone()), recipe };
    other.raw().templates().start_build(start).await.unwrap();
    let begun =
        async || read(other, &build).await.unwrap().entries.iter().any(|it| it.text == "begun");
    eventually("the build's command runs", begun).await;
    build
}

async fn read(client: &Client, build: &v1::BuildRef) -> tonic::Result<v1::ReadBuildResponse> {
    let request = v1::ReadBuildRequest { build: Some(build.clone()), ..<_>::default() };
    Ok(client.raw().templates().read_build(request).await?.into_inner())
}
