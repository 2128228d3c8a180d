//! What is under test, as the environment chooses it.

use std::{
    env,
    path::{Path, PathBuf},
};

/// The checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("tests/ lies in the checkout")
}

/// A built program, such as `coppice`.
pub fn program(name: &str) -> PathBuf {
    let path = programs().join(name);
    assert!(path.exists(), "{} is missing: run `make build`", path.display());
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

fn programs() -> PathBuf {
    chosen("COPPICE_PROGRAMS", "target/release")
}

/// On the filesystem of the prepared data directories, whose layers are linked and not copied.
pub(crate) fn scratch() -> PathBuf {
    chosen("COPPICE_WORK_DIR", "target").join("tmp")
}

/// A relative path starts at the checkout, since cargo runs tests elsewhere.
fn chosen(variable: &str, default: &str) -> PathBuf {
    root().join(env::var_os(variable).unwrap_or_else(|| default.into()))
}
