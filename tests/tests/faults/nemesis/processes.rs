//! Kills the processes that running sandboxes depend on.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use coppice_tests::{Cluster, PATIENCE, Party, Process};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use rand::{RngExt, seq::IndexedRandom};

use super::{
    Nemesis,
    fault::{Undo, nothing},
};
use crate::world::NEMESIS;

#[derive(Clone, Copy, Debug)]
pub enum Victim {
    Hypervisor,
    Keeper,
    DiskServer,
    /// All of them and the service. Half the time its cached layers go too.
    Machine,
}

/// The hypervisors that have a guest's memory, as spare ones do not.
pub fn guests(cluster: &Cluster, node: Party) -> Vec<Process> {
    let has_guest = |it: &Process| it.is_hypervisor() && about(it, "maps").contains("/root/files/");
    cluster.footprint(node).processes.into_iter().filter(has_guest).collect()
}

fn about(process: &Process, file: &str) -> String {
    fs::read_to_string(format!("/proc/{}/{file}", process.pid)).unwrap_or_default()
}

impl Nemesis {
    pub(super) fn murder(&mut self, victim: Victim, node: Party) -> Option<Undo> {
        let (world, name) = (self.world.clone(), node.to_string());
        if let Victim::Hypervisor = victim {
            let guests = guests(&self.cluster, node);
            let mut harm = world.harm();
            slay(guests.choose(&mut self.random)?);
            harm.killed_hypervisor(&name, Instant::now());
            return Some(nothing());
        }
        let processes = self.cluster.footprint(node).processes;
        let find = |command| processes.iter().find(|it| about(it, "cmdline").ends_with(command));
        let (keeper, disk_server) = (find("keeper\0")?, find("disk-server\0")?);
        let mut harm = world.harm();
        match victim {
            Victim::Machine => self.cluster.crash(node),
            Victim::DiskServer => slay(disk_server),
            _ => slay(keeper),
        }
        let began = Instant::now();
        while keeper.is_running() {
            assert!(began.elapsed() < PATIENCE, "the keeper outlives its disk server");
            sleep(Duration::from_millis(10));
        }
        harm.killed_all_vms(&name, Instant::now());
        let Victim::Machine = victim else { return Some(nothing()) };
        if self.random.random_bool(0.5) {
            world.note(NEMESIS, "  with its cached layers");
            let layers = self.cluster.daemon(node).directory().join("data/cache/layers");
            fs::remove_dir_all(layers).expect("emptying the cache");
        }
        Some(Box::new(move |it| it.revive(node)))
    }
}

fn slay(process: &Process) {
    if process.is_running() {
        let _ = kill(Pid::from_raw(process.pid as i32), Signal::SIGKILL);
    }
}
