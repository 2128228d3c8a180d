//! Checkpoint trees, rollback, disk-only forks, and sleep.

use std::time::Duration;

use coppice_client::{
    Command, Options, Reason,
    v1::{EndCause, SandboxState},
};
use coppice_tests::{Memory, SandboxExt, assert_fails, eventually, sandbox, tenant};

use crate::support::{boot_marker, until_state};

#[tokio::test]
async fn a_rollback_keeps_the_id_and_goes_to_any_checkpoint() {
    let sandbox = sandbox().await;
    let (memory, before) = (Memory::start(&sandbox).await, sandbox.info().await.unwrap());
    memory.add(&sandbox, "root").await;
    let root = sandbox.checkpoint().await.unwrap();
    memory.add(&sandbox, "left").await;
    sandbox.sh("touch left").await;
    let left = sandbox.checkpoint().await.unwrap();

    let after = sandbox.rollback(&root.id).await.unwrap();
    assert_eq!((after.id, after.access_token), (before.id, before.access_token));
    assert_eq!((after.deadline, &after.snapshot_id), (before.deadline, &root.id));
    assert_eq!(memory.add(&sandbox, "right").await, "root right");
    assert_eq!(sandbox.sh("ls; hostname").await, sandbox.id());
    let right = sandbox.checkpoint().await.unwrap();
    assert_eq!([&left.parent_id, &right.parent_id], [&root.id; 2]);

    // A deleted checkpoint takes nothing from its children, and a failed rollback changes nothing.
    sandbox.client().delete_snapshot(&root.id).await.unwrap();
    assert_fails(sandbox.rollback(&root.id).await, Reason::SnapshotNotFound);
    assert_eq!(memory.add(&sandbox, "on").await, "root right on");

    assert!(!sandbox.client().promote(&left.id, Some("best")).await.unwrap().node_local);
    sandbox.pause().await.unwrap();
    assert_eq!(sandbox.rollback("best").await.unwrap().state(), SandboxState::Running);
    assert_eq!(memory.add(&sandbox, "again").await, "root left again");
    assert_eq!(sandbox.sh("ls").await, "left");
}

#[tokio::test]
async fn a_rollback_ends_the_calls_in_flight() {
    let sandbox = sandbox().await;
    let checkpoint = sandbox.checkpoint().await.unwrap();
    let rolling_back = async {
        eventually("it runs", async || sandbox.exec("[ -e begun ]").await.unwrap().success()).await;
        sandbox.rollback(&checkpoint.id).await.unwrap();
    };
    let (cut_short, ()) = tokio::join!(sandbox.exec("touch begun; sleep 600"), rolling_back);
    assert!(assert_fails(cut_short, Reason::GuestRefused).contains("rolled back"));
    assert_eq!(sandbox.sh("ls").await, "");
}

#[tokio::test]
async fn no_process_survives_a_disk_only_fork() {
    let parent = sandbox().await;
    parent.sh("echo unsynced > note; sleep 600 >/dev/null 2>&1 &").await;
    let marker = boot_marker(&parent).await;
    let child = parent.fork_disk(Options::new()).await.unwrap();
    let sleepers = "cat note; grep -lx sleep /proc/[0-9]*/comm 2>/dev/null | wc -l";
    assert_eq!(child.sh(sleepers).await, "unsynced\n0");
    assert_ne!(boot_marker(&child).await, marker);
    assert_eq!(child.info().await.unwrap().parent_id, parent.id());
    assert_eq!(parent.sh(sleepers).await, "unsynced\n1");
}

#[tokio::test]
async fn an_idle_sandbox_sleeps_until_its_next_call_but_never_during_a_command() {
    let tenant = tenant().await;
    let sandbox = tenant.start("base", Options::new().idle_pause(Duration::from_secs(1))).await;
    let sandbox = sandbox.unwrap();
    let memory = Memory::start(&sandbox).await;
    memory.add(&sandbox, "before").await;
    let asleep = until_state(&sandbox, SandboxState::Paused).await;
    assert!(asleep.asleep);

    // Nobody follows this command, so only the guest knows that it runs.
    drop(sandbox.spawn(Command::script("sleep 4; touch done")).await.unwrap());
    let awake = sandbox.info().await.unwrap();
    assert_eq!((awake.state(), awake.deadline), (SandboxState::Running, asleep.deadline));
    until_state(&sandbox, SandboxState::Paused).await;
    let woken = sandbox.exec("ls").await.unwrap();
    assert_eq!(woken.stdout_text(), "done\n");
    assert!(!woken.queued().is_zero());
    assert_eq!(memory.add(&sandbox, "after").await, "before after");

    until_state(&sandbox, SandboxState::Paused).await;
    sandbox.set_timeout(Duration::from_secs(1)).await.unwrap();
    assert_eq!(until_state(&sandbox, SandboxState::Ended).await.end_cause(), EndCause::TimedOut);
}
