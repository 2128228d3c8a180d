use std::process::ExitCode;

use coppice_cluster::{program, scheduler};

fn main() -> ExitCode {
    let about = "Places a Coppice cluster's sandboxes, as its leader or a standby";
    program::service("coppice-scheduler", about, scheduler::run)
}
