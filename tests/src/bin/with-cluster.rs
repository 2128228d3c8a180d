//! `with-cluster CMD...`: runs a command against a throwaway cluster, with its `client.env`
//! exported and its services' process ids in `COPPICE_SERVER_PIDS`.

use std::{env, process::Command};

use coppice_tests::{Cluster, Party};

fn main() {
    let mut arguments = env::args_os().skip(1);
    let mut command = Command::new(arguments.next().expect("usage: with-cluster CMD..."));
    eprintln!("==> Starting a cluster");
    let cluster = Cluster::with_pools().unwatched();
    let pids: Vec<_> = Party::services().map(|it| cluster.daemon(it).pid().to_string()).collect();
    command.args(arguments).envs(cluster.variables()).env("COPPICE_SERVER_PIDS", pids.join(" "));
    let status = command.status().expect("running the command");
    // A panic shows the logs.
    assert!(status.success(), "the command ended with {status}");
}
