//! What several topics need.

use std::{collections::BTreeMap, time::Duration};

use coppice_client::{Sandbox, time, v1};
pub use coppice_tests::Memory;
use coppice_tests::{SandboxExt, eventually};

/// A script after which reads come from the guest's disk.
pub const FORGET_CACHE: &str = "sync; sudo sysctl -q vm.drop_caches=3";

/// Changes when the guest boots, and only then.
pub async fn boot_marker(sandbox: &Sandbox) -> String {
    sandbox
        .sh("[ -e /dev/shm/boot ] || echo $SRANDOM > /dev/shm/boot; echo $(</dev/shm/boot)")
        .await
}

pub async fn pause_and_resume(sandbox: &Sandbox) {
    assert!(sandbox.pause().await.unwrap().changed);
    assert!(sandbox.resume().await.unwrap().changed);
}

pub async fn until_state(sandbox: &Sandbox, state: v1::SandboxState) -> v1::Sandbox {
    let reached = async || sandbox.info().await.unwrap().state() == state;
    eventually(&format!("the sandbox is {state:?}"), reached).await;
    sandbox.info().await.unwrap()
}

pub fn pairs(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

pub fn seconds(count: u64) -> Option<time::Span> {
    Some(time::span(Duration::from_secs(count)))
}
