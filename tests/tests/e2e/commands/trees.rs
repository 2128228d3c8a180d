//! What becomes of the processes that a command starts.

use std::time::Duration;

use coppice_client::{Command, Sandbox, v1::Outcome};
use coppice_tests::{SandboxExt, eventually, sandbox};

use super::{ending, read_until};

/// A child in the background, an orphan in a session of its own, and a child in the foreground.
const TREE: &str = "sleep 600 & (setsid sleep 600 &); echo planted; sleep 600; true";

/// Zombies count, so this also waits for orphans to be reaped.
async fn until_no_sleeper_is_left(sandbox: &Sandbox) {
    let gone = async || {
        sandbox.exec(Command::argv(["pgrep", "-x", "sleep"])).await.unwrap().exit.code == 1
    };
    eventually("no sleeper is left", gone).await;
}

#[tokio::test]
async fn a_command_returns_at_once_and_its_daemon_goes_on_writing() {
    let sandbox = sandbox().await;
    assert_eq!(sandbox.sh(Command::script("sleep 600 & echo hi").id("starter")).await, "hi");
    let daemon = "read <go; head -c 300000 /dev/zero && echo warning >&2 && echo wrote >done";
    assert_eq!(sandbox.sh(format!("mkfifo go done; ({daemon}) & echo started")).await, "started");
    assert_eq!(sandbox.sh("echo >go; cat done").await, "wrote");
    sandbox.sh("pgrep -x sleep").await;
    sandbox.signal("starter", 0).await.unwrap();
    until_no_sleeper_is_left(&sandbox).await;
    assert_eq!(sandbox.attach("starter").output().await.unwrap().exit.outcome(), Outcome::Exited);
}

#[tokio::test]
async fn a_flooding_daemon_neither_delays_the_exit_nor_hides_the_last_output() {
    let sandbox = sandbox().await;
    let output = sandbox.exec(Command::script("yes & echo last").id("flood")).await.unwrap();
    assert!(output.success() && output.stdout_text().contains("last\n"));
    sandbox.signal("flood", 0).await.unwrap();
}

#[tokio::test]
async fn a_signal_reaches_the_whole_tree_and_the_output_is_kept() {
    let sandbox = sandbox().await;
    for (signal, number) in [(0, 9), (15, 15)] {
        let mut tree = sandbox.spawn(TREE).await.unwrap();
        read_until(&mut tree, "planted").await;
        let grown = async || sandbox.sh("pgrep -cx sleep; true").await == "3";
        eventually("the tree has grown", grown).await;
        sandbox.signal(tree.id(), signal).await.unwrap();
        let output = sandbox.attach(tree.id()).output().await.unwrap();
        assert_eq!(ending(output.exit), (Outcome::Signalled, 128 + number, number));
        assert_eq!(output.stdout, "planted\n");
        until_no_sleeper_is_left(&sandbox).await;
    }
}

#[tokio::test]
async fn a_timeout_ends_the_whole_tree_and_keeps_the_output() {
    let sandbox = sandbox().await;
    // Brings the programs into memory, so that even a slow machine starts them within the limit.
    sandbox.sh("setsid -w sleep 0").await;
    let command = Command::script(format!("echo early; {TREE}")).timeout(Duration::from_secs(5));
    let output = sandbox.exec(command).await.unwrap();
    assert_eq!(ending(output.exit), (Outcome::TimedOut, 137, 9));
    assert!(output.stdout.starts_with(b"early\n"));
    until_no_sleeper_is_left(&sandbox).await;
}

#[tokio::test]
async fn a_main_process_that_left_its_cgroup_can_still_be_killed() {
    let sandbox = sandbox().await;
    let script = "echo $$ >/sys/fs/cgroup/cgroup.procs && echo left && exec sleep 600";
    let mut stray = sandbox.spawn(Command::script(script).user("root")).await.unwrap();
    read_until(&mut stray, "left").await;
    stray.kill().await.unwrap();
    assert_eq!(ending(stray.output().await.unwrap().exit), (Outcome::Signalled, 137, 9));
}
