use coppice_client::{Client, Reason, Sandbox, v1};
use coppice_tests::{SandboxExt, assert_fails, eventually, tenant};

use super::{listed, outcomes, sorted};

fn onto(snapshot: &str, episode: &Sandbox, paths: &[&str]) -> v1::ForkRequest {
    let paths = paths.iter().map(|&path| path.into()).collect();
    v1::ForkRequest {
        source: Some(v1::fork_request::Source::Snapshot(snapshot.into())),
        count: 1,
        graft: Some(v1::Graft { sandbox_id: episode.id().into(), paths }),
        ..<_>::default()
    }
}

#[tokio::test]
async fn a_graft_replaces_its_paths_and_no_link_leads_it_elsewhere() {
    let (tenant, stranger) = (tenant().await, tenant().await);
    let episode = tenant.sandbox().await;
    episode
        .sh("mkdir -p src tests work/out; ln -s work alias
            echo clean | tee src/stale answer gone tests/check work/out/check")
        .await;
    let clean = episode.checkpoint().await.unwrap().id;
    episode
        .sh("rm -r src/stale gone work/out answer; echo cheat | tee tests/check
            echo new > src/a; ln src/a src/b; chmod 750 src src/a; mkdir new; echo 42 > new/file
            ln -s /nowhere answer; ln -s ~/tests work/out; sleep 600 >/dev/null &")
        .await;

    // The last two lie within `work/out`, one of them through the clean snapshot's own link.
    let names =
        ["src", "answer", "gone", "new/file", "work/out", "work/out/check", "alias/out/check"];
    let paths = names.map(|name| format!("/home/user/{name}"));
    let request = onto(&clean, &episode, &paths.each_ref().map(String::as_str));
    let fork = async |request| outcomes(tenant.raw().sandboxes().fork(request).await).await;
    for grader in fork(v1::ForkRequest { count: 2, ..request }).await.unwrap() {
        let seen = Client::sandbox(&tenant, grader)
            .sh("cat tests/check new/file; ls -A new src; readlink answer work/out; ls -d gone .graft*
                stat -c '%U %a %h' src src/a; grep -lx sleep /proc/*/comm; true")
            .await;
        let expected =
            "clean 42 new: file src: a b /nowhere /home/user/tests user 750 2 user 750 2";
        assert_eq!(seen.split_whitespace().collect::<Vec<_>>().join(" "), expected);
    }

    let before = listed(&tenant, <_>::default()).await;
    for bad in [&[][..], &["src"], &["/"], &["/home/../etc"]] {
        assert_fails(fork(onto(&clean, &episode, bad)).await, Reason::InvalidArgument);
    }
    let theft = stranger.raw().sandboxes().fork(onto("base", &episode, &["/etc/hostname"])).await;
    assert_fails(theft, Reason::SandboxNotFound);
    // No file can be put in `/proc`.
    let failed = fork(onto(&clean, &episode, &["/proc/version"])).await.unwrap();
    assert_eq!(failed, ["GUEST_REFUSED"]);
    assert_eq!(listed(&tenant, <_>::default()).await, before);
}

#[tokio::test]
async fn a_repeat_that_overtakes_a_graft_gets_only_whole_children() {
    let tenant = tenant().await;
    let episode = tenant.sandbox().await;
    episode.sh("mkdir work; head -c 6M /dev/urandom > work/a; echo whole > work/z").await;
    let request = v1::ForkRequest {
        count: 2,
        idempotency_key: "grade".into(),
        ..onto("base", &episode, &["/home/user/work"])
    };
    let cut_short = tenant.raw().sandboxes().fork(request.clone()).await.unwrap();
    eventually("a child is recorded", async || tenant.list().await.unwrap().len() > 1).await;
    drop(cut_short);

    let fork = async || outcomes(tenant.raw().sandboxes().fork(request.clone()).await).await;
    let graders = fork().await.unwrap();
    for grader in &graders {
        let grader = Client::sandbox(&tenant, grader);
        assert_eq!(grader.sh("cat work/z; echo graded > work/z").await, "whole");
    }
    episode.delete().await.unwrap();
    assert_eq!(fork().await.unwrap(), graders);
    assert_eq!(Client::sandbox(&tenant, &graders[0]).sh("cat work/z").await, "graded");
    assert_eq!(listed(&tenant, <_>::default()).await, sorted(&graders));
}
