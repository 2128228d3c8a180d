use std::process::ExitCode;

use coppice_cluster::{program, snapshotd};

fn main() -> ExitCode {
    let about = "Keeps a Coppice cluster's snapshots and layers";
    program::service("coppice-snapshotd", about, snapshotd::run)
}
