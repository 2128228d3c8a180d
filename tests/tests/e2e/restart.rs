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
async fn a_killed_server_adopts_its_running_sandboxes_with_their_commands() {
    let mut server = Server::start(&["--spare-vms", "1"]);
    let sandbox = server.client().await.create("base").await.unwrap();
    let memory = Memory::start(&sandbox).await;
    memory.add(&sandbox, "before").await;
    let script = "echo before; until [ -e go ]; do sleep 0.2; done; echo after";
    let command = sandbox.spawn(script).await.unwrap().id().to_owned();
    let before = server.footprint();

    // It dies somewhere in a capture.
    let capturing = tokio::spawn(async move {
        loop {
            sandbox.checkpoint().await.unwrap();
        }
    });
    let client = server.client().await;
    eventually("it is capturing", async || client.list_snapshots().await.unwrap().len() > 2).await;
    server.kill();
    capturing.abort();
    let running = || before.hypervisors().iter().filter(|it| it.is_running()).count();
    eventually("only the sandbox's hypervisor is left", async || running() == 1).await;

    server.start_again();
    let client = server.client().await;
    let sandbox = client.sandbox(client.list().await.unwrap().remove(0).id);
    sandbox.sh("touch go").await;
    assert_eq!(sandbox.attach(&command).output().await.unwrap().stdout_text(), "before\nafter\n");
    assert_eq!(memory.add(&sandbox.child().await, "after").await, "before after");
    server.stop();
    eventually("all is gone", async || !before.processes.iter().any(|one| one.is_running())).await;
}

#[tokio::test]
async fn a_dead_disk_server_or_keeper_is_replaced_and_loses_only_what_was_running() {
    let server = Server::start(&["--spare-vms", "1"]);
    let client = server.client().await;
    let paused = client.create("base").await.unwrap();
    let boot = boot_marker(&paused).await;
    for victim in ["disk-server", "keeper"] {
        paused.pause().await.unwrap();
        let (running, before) = (client.create("base").await.unwrap(), server.footprint());
        let is_victim = |pid| {
            let arguments = std::fs::read_to_string(format!("/proc/{pid}/cmdline"));
            arguments.is_ok_and(|it| it.split('\0').nth(1) == Some(victim))
        };
        let pid = before.processes.iter().map(|it| it.pid).find(|&pid| is_victim(pid)).unwrap();
        kill(Pid::from_raw(pid as i32), Signal::SIGKILL).unwrap();

        let ended = until_state(&running, v1::SandboxState::Ended).await;
        assert_eq!(ended.end_cause(), v1::EndCause::Lost);
        assert_fails(running.resume().await, Reason::SandboxEnded);
        eventually("it resumes", async || paused.resume().await.is_ok()).await;
        assert_eq!(boot_marker(&paused).await, boot);
        assert!(!before.hypervisors().iter().any(|one| one.is_running()));
    }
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
