use std::time::{Duration, Instant, SystemTime};

use coppice_client::{Reason, Sandbox, v1};
use coppice_tests::{SandboxExt, assert_fails, sandbox};

use crate::support::{Memory, boot_marker};

#[tokio::test]
async fn a_paused_sandbox_refuses_commands_until_it_is_resumed() {
    let sandbox = sandbox().await;
    let memory = Memory::start(&sandbox).await;
    memory.add(&sandbox, "before").await;
    assert!(!sandbox.resume().await.unwrap().changed);
    assert!(sandbox.pause().await.unwrap().changed);
    assert!(!sandbox.pause().await.unwrap().changed);
    assert_fails(sandbox.exec("true").await, Reason::SandboxPaused);
    assert!(sandbox.resume().await.unwrap().changed);
    assert_eq!(memory.add(&sandbox, "after").await, "before after");
}

#[tokio::test]
async fn deleting_a_paused_sandbox_is_final() {
    let sandbox = sandbox().await;
    sandbox.pause().await.unwrap();
    sandbox.delete().await.unwrap();
    assert_fails(sandbox.resume().await, Reason::SandboxNotFound);
    assert_fails(sandbox.info().await, Reason::SandboxNotFound);
    assert_eq!(sandbox.tenant.list().await.unwrap(), []);
}

#[tokio::test]
async fn a_disk_only_pause_keeps_unsynced_files_and_drops_processes() {
    let sandbox = sandbox().await;
    let boot = boot_marker(&sandbox).await;
    sandbox.sh("sleep 600 & echo unsynced > note").await;
    let paused = sandbox.pause_with(v1::PauseRequest { disk_only: true, ..<_>::default() }).await;
    assert!(paused.unwrap().sandbox.unwrap().disk_only);
    sandbox.resume().await.unwrap();
    assert_eq!(sandbox.sh("cat note; ! pgrep -x sleep").await, "unsynced");
    assert_ne!(boot_marker(&sandbox).await, boot);
}

#[tokio::test]
async fn a_disk_only_resume_boots_from_what_was_synced() {
    let sandbox = sandbox().await;
    let boot = boot_marker(&sandbox).await;
    sandbox.sh("echo synced > note; sync; echo unsynced > other").await;
    sandbox.pause().await.unwrap();
    sandbox.resume_with(v1::ResumeRequest { disk_only: true, ..<_>::default() }).await.unwrap();
    assert_eq!(sandbox.sh("echo more >> note; cat note").await, "synced\nmore");
    assert_ne!(boot_marker(&sandbox).await, boot);
}

#[tokio::test]
async fn after_a_pause_the_wall_clock_is_right_and_the_monotonic_clock_has_skipped_it() {
    const PAUSE: Duration = Duration::from_secs(8);
    let sandbox = sandbox().await;
    assert_wall_clock_is_right(&sandbox).await;
    let began = Instant::now();
    let before = uptime(&sandbox).await;
    sandbox.pause().await.unwrap();
    tokio::time::sleep(PAUSE).await;
    sandbox.resume().await.unwrap();
    let counted = uptime(&sandbox).await - before;
    let running = (began.elapsed() - PAUSE).as_secs_f64();
    assert!((0.0..running + 1.0).contains(&counted), "{counted} s passed in {running} s");
    assert_wall_clock_is_right(&sandbox).await;
}

async fn uptime(sandbox: &Sandbox) -> f64 {
    sandbox.sh("read -r up _ < /proc/uptime; echo $up").await.parse().unwrap()
}

async fn assert_wall_clock_is_right(sandbox: &Sandbox) {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    // The guest lags by however long the time took to reach it.
    let earliest = now() - 4.0;
    let guest: f64 = sandbox.sh("echo $EPOCHREALTIME").await.parse().unwrap();
    assert!((earliest..now() + 1.0).contains(&guest), "{guest} in the guest, {} here", now());
}
