//! Deadlines, and the other ways in which a sandbox ends without being deleted.

use std::time::Duration;

use coppice_client::{
    Reason, Sandbox, time,
    v1::{self, EndCause, SandboxState},
};
use coppice_tests::{SandboxExt, Tenant, assert_fails, eventually, sandbox, tenant};

use crate::support::{boot_marker, seconds, until_state};

async fn sandbox_that(tenant: &Tenant, lifecycle: v1::Lifecycle) -> Sandbox {
    tenant.sandbox_with(v1::SandboxOptions { lifecycle: Some(lifecycle), ..<_>::default() }).await
}

#[tokio::test]
async fn a_sandbox_ends_at_its_deadline() {
    let tenant = tenant().await;
    let sandbox =
        tenant.sandbox_with(v1::SandboxOptions { timeout: seconds(2), ..<_>::default() }).await;
    assert_eq!(until_state(&sandbox, SandboxState::Ended).await.end_cause(), EndCause::TimedOut);
    assert_fails(sandbox.exec("true").await, Reason::SandboxEnded);
    assert_fails(sandbox.resume().await, Reason::SandboxEnded);
    assert_eq!(tenant.list().await.unwrap(), []);
}

#[tokio::test]
async fn a_deadline_moves_either_way() {
    let sandbox = sandbox().await;
    let early = sandbox.set_timeout(Duration::from_secs(5)).await.unwrap().deadline.unwrap();
    sandbox.set_timeout(Duration::from_secs(600)).await.unwrap();
    tokio::time::sleep(time::until(early) + Duration::from_secs(1)).await;
    sandbox.sh("true").await;
    sandbox.set_timeout(Duration::ZERO).await.unwrap();
    assert_eq!(until_state(&sandbox, SandboxState::Ended).await.end_cause(), EndCause::TimedOut);
}

#[tokio::test]
async fn resuming_a_running_sandbox_only_extends_its_deadline() {
    let sandbox = sandbox().await;
    let resume = async |timeout| {
        let request = v1::ResumeRequest { timeout: seconds(timeout), ..<_>::default() };
        let resumed = sandbox.resume_with(request).await.unwrap().sandbox.unwrap();
        time::until(resumed.deadline.unwrap()).as_secs()
    };
    assert!((3000..=3600).contains(&resume(1).await));
    assert!((7000..=7200).contains(&resume(7200).await));
}

#[tokio::test]
async fn a_sandbox_can_pause_at_its_deadline_and_resume_on_the_next_command() {
    let tenant = tenant().await;
    let lifecycle = v1::Lifecycle { pause_on_timeout: true, auto_resume: true, ..<_>::default() };
    let sandbox = sandbox_that(&tenant, lifecycle).await;
    let boot = boot_marker(&sandbox).await;
    sandbox.set_timeout(Duration::from_secs(1)).await.unwrap();
    until_state(&sandbox, SandboxState::Paused).await;
    let (first, second) = tokio::join!(boot_marker(&sandbox), boot_marker(&sandbox));
    assert_eq!((&first, &second), (&boot, &boot));
    assert_eq!(sandbox.info().await.unwrap().state(), SandboxState::Running);
}

#[tokio::test]
async fn a_pause_at_the_deadline_can_keep_the_disk_alone() {
    let tenant = tenant().await;
    let lifecycle =
        v1::Lifecycle { pause_on_timeout: true, pause_disk_only: true, ..<_>::default() };
    let sandbox = sandbox_that(&tenant, lifecycle).await;
    sandbox.set_timeout(Duration::ZERO).await.unwrap();
    assert!(until_state(&sandbox, SandboxState::Paused).await.disk_only);
    assert_fails(sandbox.exec("true").await, Reason::SandboxPaused);
}

#[tokio::test]
async fn a_paused_sandbox_is_dropped_when_its_retention_runs_out() {
    let tenant = tenant().await;
    let brief = v1::Lifecycle { paused_retention: seconds(2), ..<_>::default() };
    let (dropped, kept) = tokio::join!(sandbox_that(&tenant, brief), tenant.sandbox());
    assert_eq!(kept.pause().await.unwrap().sandbox.unwrap().deadline, None);
    assert!(dropped.pause().await.unwrap().sandbox.unwrap().deadline.is_some());
    let listed = async || {
        tenant.list().await.unwrap().into_iter().map(|sandbox| sandbox.id).collect::<Vec<_>>()
    };
    eventually("one is left", async || listed().await == [kept.id()]).await;
    assert!(dropped.resume().await.is_err());

    let request = v1::SetPausedRetentionRequest {
        sandbox_id: kept.id().into(),
        paused_retention: seconds(1),
    };
    tenant.raw().sandboxes().set_paused_retention(request).await.unwrap();
    eventually("none is left", async || listed().await.is_empty()).await;
}

#[tokio::test]
async fn a_guest_that_panics_or_powers_off_is_a_result_and_harms_no_relative() {
    let parent = sandbox().await;
    for (child, key) in parent.children(2).await.iter().zip(["c", "o"]) {
        let crash = format!("echo {key} | sudo tee /proc/sysrq-trigger; sleep 600");
        assert_eq!(child.exec(crash).await.unwrap().exit.outcome(), v1::Outcome::GuestStopped);
        assert_eq!(
            until_state(child, SandboxState::Ended).await.end_cause(),
            EndCause::GuestStopped
        );
        assert_fails(child.exec("true").await, Reason::SandboxEnded);
    }
    parent.sh("true").await;
}
