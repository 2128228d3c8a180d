//! What etcd and the bucket hold after `coppice-cluster init`. Importing and booting `base` is slow
//! under emulation, so it happens once per build, and each cluster starts from a copy.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use coppice_test_servers::{Security, chosen_path, output};

use super::{Cluster, Party};
use crate::paths;

pub(super) struct Seed(PathBuf);

impl Seed {
    pub(super) fn get() -> Self {
        let prepared = chosen_path("COPPICE_WORK_DIR", "target").join("prepared");
        let mut name = format!("cluster-{}", paths::hypervisor());
        let mut inputs =
            ["vmlinux", "initramfs.cpio", "base.tar"].map(|it| paths::assets().join(it)).to_vec();
        // Programs chosen by hand change with every edit, and an import seldom depends on the edit.
        match env::var_os("COPPICE_PROGRAMS") {
            Some(_) => name += "-custom",
            None => inputs.push(paths::program("coppice-node")),
        }
        let stamp = run(Command::new("stat").args(["-Lc", "%n %s %Y"]).args(inputs));

        fs::create_dir_all(&prepared).expect("making target/prepared");
        let lock = File::create(prepared.join(format!("{name}.lock"))).expect("making the lock");
        lock.lock().expect("locking the seed");
        let seed = Self(prepared.join(name));
        if fs::read_to_string(seed.0.join("stamp")).ok().as_ref() != Some(&stamp) {
            seed.grow();
            fs::write(seed.0.join("stamp"), stamp).expect("writing the stamp");
        }
        seed
    }

    fn grow(&self) {
        let _ = fs::remove_dir_all(&self.0);
        fs::create_dir(&self.0).expect("making the seed's directory");
        let mut cluster = Cluster::start_from(None, Security::Plain, &[]);
        // Stopping ends the registrations, which a copy would otherwise wait out.
        Party::services().rev().for_each(|service| cluster.stop(service));
        for server in [Party::Etcd, Party::S3] {
            cluster.kill(server);
            let data = cluster.daemon(server).directory().join("data");
            fs::rename(data, self.data_of(server)).expect("keeping a server's data");
        }
        fs::copy(cluster.client_env_path(), self.0.join("client.env")).expect("keeping the key");
    }

    pub(super) fn data_of(&self, server: Party) -> PathBuf {
        self.0.join(server.role())
    }

    pub(super) fn copy_key(&self, to: &Path) {
        fs::copy(self.0.join("client.env"), to).expect("copying the key");
    }
}

fn run(command: &mut Command) -> String {
    output(command).unwrap_or_else(|error| panic!("{command:?}: {error}"))
}
