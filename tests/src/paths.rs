//! What is under test, as the environment chooses it.

use std::{env, path::PathBuf};

use coppice_test_servers::chosen_path as chosen;
pub use coppice_test_servers::root;

/// A built program, such as `coppice`.
pub fn program(name: &str) -> PathBuf {
    let path = programs().join(name);
    assert!(path.exists(), "{} is missing: run `make build-cluster`", path.display());
    path
}

pub fn assets() -> PathBuf {
    chosen("COPPICE_ASSETS", "target/test-assets")
}

/// `qemu` or `firecracker`.
pub fn hypervisor() -> String {
    env::var("COPPICE_HYPERVISOR").unwrap_or_else(|_| "qemu".into())
}

/// Each hypervisor is tested with one front end, so that both of each are covered.
pub fn disk_front_end() -> &'static str {
    match hypervisor().as_str() {
        "firecracker" => "ublk",
        "qemu" => "fuse",
        _ => "auto",
    }
}

pub(crate) fn scratch() -> PathBuf {
    chosen("COPPICE_WORK_DIR", "target").join("tmp")
}

fn programs() -> PathBuf {
    chosen("COPPICE_PROGRAMS", "target/release")
}

/// A number that the environment may choose, such as a seed.
pub fn chosen_number(variable: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{variable} is no number"));
    std::env::var(variable).map_or(default, parse)
}
