//! Commands that take all the memory or time that they can.

use std::time::Duration;

use coppice_client::{Command, Event, Sandbox, v1::Outcome};
use coppice_tests::{SandboxExt, eventually, sandbox};

use super::durability::until_exited;

const KEPT_BYTES: usize = 4 << 20;

pub async fn envd_peak_mib(sandbox: &Sandbox) -> u64 {
    sandbox.sh("awk '/VmHWM/ { print int($2 / 1024) }' /proc/1/status").await.parse().unwrap()
}

fn zeroes(bytes: usize) -> Command {
    Command::argv(["head", "-c", &bytes.to_string(), "/dev/zero"])
}

#[tokio::test]
async fn a_command_that_exhausts_memory_fails_and_the_next_one_works() {
    let sandbox = sandbox().await;
    assert_eq!(sandbox.sh("cat /proc/self/oom_score_adj").await, "0");
    let output = sandbox.exec("echo before; tail /dev/zero; exit").await.unwrap();
    assert_eq!((output.exit.outcome(), output.exit.code), (Outcome::OutOfMemory, 137));
    assert_eq!(output.stdout, "before\n");
    assert_eq!(sandbox.exec("exit 1").await.unwrap().exit.outcome(), Outcome::Exited);
}

#[tokio::test]
async fn page_cache_that_nobody_comes_back_to_is_freed_but_not_what_a_child_inherits() {
    let parent = sandbox().await;
    parent.sh("head -c 48M /dev/zero > cold; sync cold").await;
    let child = parent.child().await;
    let cached_mib = async |sandbox: &Sandbox| {
        sandbox.sh("fincore -nbo RES cold").await.trim().parse::<u64>().unwrap() >> 20
    };
    eventually("the cache is freed", async || {
        tokio::time::sleep(Duration::from_secs(2)).await;
        cached_mib(&parent).await < 8
    })
    .await;
    // The child's clock stood still for a moment.
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(cached_mib(&child).await, 48);
}

#[tokio::test]
async fn a_slow_reader_loses_nothing() {
    let sandbox = sandbox().await;
    let flood = sandbox.spawn(zeroes(48 << 20)).await.unwrap();
    tokio::time::sleep(Duration::from_secs(3)).await;
    let output = flood.output().await.unwrap();
    assert_eq!((output.stdout.len(), output.skipped), (48 << 20, 0));
}

#[tokio::test]
async fn a_stalled_reader_is_overtaken_and_told_of_the_gap_and_blocks_nobody() {
    const BYTES: usize = 128 << 20;
    let sandbox = sandbox().await;
    let mut stalled = sandbox.spawn(zeroes(BYTES).id("flood")).await.unwrap();
    assert_eq!(sandbox.sh("echo meanwhile").await, "meanwhile");
    until_exited(&sandbox, "flood").await;
    let (mut position, mut skipped) = (0, 0);
    while let Event::Stdout(output) = stalled.next().await.unwrap() {
        assert_eq!(output.offset, position + output.skipped);
        (position, skipped) = (output.offset + output.data.len() as u64, skipped + output.skipped);
    }
    assert!(position == BYTES as u64 && skipped > 0, "{position}, {skipped}");
    assert_eq!(sandbox.attach("flood").output().await.unwrap().stdout.len(), KEPT_BYTES);
    assert!(envd_peak_mib(&sandbox).await < 24);
}

#[tokio::test]
async fn the_output_of_many_commands_shares_one_bound() {
    let sandbox = sandbox().await;
    for number in 0..20 {
        drop(sandbox.spawn(zeroes(KEPT_BYTES).id(number.to_string())).await.unwrap());
        until_exited(&sandbox, &number.to_string()).await;
    }
    assert_eq!(sandbox.attach("0").output().await.unwrap().skipped, KEPT_BYTES as u64);
    assert_eq!(sandbox.attach("19").output().await.unwrap().skipped, 0);
    assert!(envd_peak_mib(&sandbox).await < 56);
}
