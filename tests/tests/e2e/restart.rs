//! What outlives `coppiced`, and what must not.

use coppice_client::{Reason, v1};
use coppice_tests::{SandboxExt, Server, assert_fails, eventually};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::support::{Memory, boot_marker, until_state};

#[tokio::test]
async fn a_paused_sandbox_holds_no_process_and_resumes_after_a_restart() {
    let mut server = Server::start(&[]);
    let sandbox = server.client().await.create("base").await.unwrap();
    let memory = Memory::start(&sandbox).await;
    memory.add(&sandbox, "before").await;
    assert_eq!(server.footprint().hypervisors().len(), 1);
    sandbox.pause().await.unwrap();
    eventually("no hypervisor is left", async || server.footprint().hypervisors().is_empty()).await;

    server.stop();
    // Layer storage alone must do.
    std::fs::remove_dir_all(server.data_dir().join("cache")).unwrap();
    server.start_again();
    let sandbox = server.client().await.sandbox(sandbox.id());
    assert!(sandbox.resume().await.unwrap().changed);
    assert_eq!(memory.add(&sandbox, "after").await, "before after");
}

#[tokio::test]
async fn a_clean_stop_pauses_running_sandboxes_with_their_commands() {
    let mut server = Server::start(&[]);
    let sandbox = server.client().await.create("base").await.unwrap();
    let script = "echo before; until [ -e go ]; do sleep 0.2; done; echo after";
    let command = sandbox.spawn(script).await.unwrap().id().to_owned();
    let processes = server.footprint().processes;
    server.stop();
    eventually("its processes are gone", async || !processes.iter().any(|one| one.is_running()))
        .await;

    server.start_again();
    let sandbox = server.client().await.sandbox(sandbox.id());
    assert!(sandbox.resume().await.unwrap().changed);
    sandbox.sh("touch go").await;
    assert_eq!(sandbox.attach(&command).output().await.unwrap().stdout_text(), "before\nafter\n");
}

#[tokio::test]
async fn a_killed_server_leaves_no_hypervisor_and_loses_only_what_was_running() {
    let mut server = Server::start(&["--spare-vms", "1", "--warm-guests", "1"]);
    let running = server.client().await.create("base").await.unwrap();
    let paused = running.child().await;
    let boot = boot_marker(&paused).await;
    paused.pause().await.unwrap();
    let before = server.footprint();
    assert!(!before.hypervisors().is_empty());
    server.kill();
    eventually("its processes are gone", async || {
        !before.processes.iter().any(|one| one.is_running())
    })
    .await;

    server.start_again();
    let client = server.client().await;
    let (running, paused) = (client.sandbox(running.id()), client.sandbox(paused.id()));
    assert_eq!(
        until_state(&running, v1::SandboxState::Ended).await.end_cause(),
        v1::EndCause::Lost
    );
    assert_fails(running.resume().await, Reason::SandboxEnded);
    paused.resume().await.unwrap();
    assert_eq!(boot_marker(&paused).await, boot);
}

#[tokio::test]
async fn a_sandbox_whose_hypervisor_dies_is_lost_and_not_replaced() {
    let server = Server::start(&[]);
    let sandbox = server.client().await.create("base").await.unwrap();
    kill(Pid::from_raw(server.footprint().hypervisors()[0].pid as i32), Signal::SIGKILL).unwrap();
    assert_eq!(
        until_state(&sandbox, v1::SandboxState::Ended).await.end_cause(),
        v1::EndCause::Lost
    );
    assert_fails(sandbox.exec("true").await, Reason::SandboxEnded);
    sandbox.client().create("base").await.unwrap().sh("true").await;
}

#[tokio::test]
async fn a_second_server_refuses_a_data_directory_in_use() {
    let server = Server::start(&[]);
    let second = server.command().output().unwrap();
    let complaint = String::from_utf8_lossy(&second.stderr);
    assert!(!second.status.success(), "{complaint}");
    assert!(complaint.contains(server.data_dir().to_str().unwrap()), "{complaint}");
    server.client().await.create("base").await.unwrap().sh("true").await;
}
