use std::process::ExitCode;

use coppice_cluster::{gateway, program};

fn main() -> ExitCode {
    let about = "The public door of a Coppice cluster";
    program::service("coppice-gateway", about, gateway::run)
}
