//! Finds QEMU and starts it: unprivileged, in a chroot, with its seccomp filter on.

use std::fs;
use std::os::unix::fs::{lchown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use coppice_proto::guest::TAP_NAME;
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{SFlag, makedev};
use tokio::net::UnixListener;
use tokio::time::timeout;

use super::{Qemu, qmp::Qmp};
use crate::error::{Context, Error, Result, needs};
use crate::hypervisor::{START_DEADLINE, guest_mac};
use crate::jail::{self, Jail};
use crate::launcher::{MAX_CPUS, Version, version_of};
use crate::process::Process;

const NAME: &str = "qemu-system-x86_64";
/// The jail holds `/usr` and no other part of the host.
const DIRECTORIES: [&str; 2] = ["/usr/local/bin", "/usr/bin"];
/// The first to map a read-only file as writable memory.
const OLDEST: Version = [8, 2, 0];
/// What a guest sees, and so what its snapshots depend on.
pub const HARDWARE: [(&str, &str); 5] = [
    // Without a real-time clock, the kernel waits a second for one.
    ("-machine", "microvm,pic=off,pit=off,rtc=on,mem-merge=off,suppress-vmdesc=on"),
    // Five-level paging and "fast" string instructions are slow when emulated.
    ("-cpu", "max,la57=off,svm=off,erms=off,fsrm=off,fsrs=off,fzrm=off,fsrc=off"),
    ("-global", "virtio-mmio.force-legacy=off"),
    ("-device", "virtio-blk-device,drive=disk,num-queues=1,werror=report"),
    // With this on and no rounds of announcements, QEMU crashes when a restored guest shuts down.
    ("-global", "virtio-net-device.guest_announce=off"),
];

#[derive(Clone)]
pub struct Program {
    path: PathBuf,
    pub version: Version,
}

impl Program {
    pub fn find() -> Result<Self> {
        let mut paths = DIRECTORIES.iter().map(|directory| Path::new(directory).join(NAME));
        let path = paths.find(|path| path.exists()).ok_or_else(|| Error::Missing {
            path: NAME.into(),
            remedy: "install qemu-system-x86 8.2 or later (on Debian 12, from backports)",
        })?;
        Ok(Self { version: version_of(&path, OLDEST)?, path })
    }

    /// Starts a process that waits for a snapshot.
    pub async fn spawn(&self, jail: &Jail) -> Result<Qemu> {
        for directory in ["dev", "dev/net"] {
            jail::make_directory(&jail.root.join(directory))?;
        }
        jail.add_device("dev/net/tun", SFlag::S_IFCHR, makedev(10, 200))?;
        for name in ["lib", "lib64"] {
            symlink(format!("usr/{name}"), jail.root.join(name)).at("link into", &jail.root)?;
        }
        let (process, qmp) = self.start(jail, &["-incoming", "defer"]).await?;
        Ok(Qemu::new(self.clone(), process, qmp))
    }

    /// The process stops before it builds its machine, so that size and files can be set later.
    pub async fn start(&self, jail: &Jail, arguments: &[&str]) -> Result<(Process, Qmp)> {
        let socket = jail.root.join(jail::SOCKET);
        let listener = UnixListener::bind(&socket).at("listen on", &socket)?;
        lchown(&socket, Some(jail.uid), Some(jail.uid)).at("hand over", &socket)?;
        let mut command = self.command();
        command.args(arguments).uid(jail.uid).gid(jail.uid);
        let mut process =
            jail.start(|root| confine(root).and_then(|()| Process::spawn(command))).await?;
        let connect = async {
            tokio::select! {
                accepted = listener.accept() => Qmp::open(accepted.map_err(Error::Connection)?.0).await,
                ended = process.obituary("starting") => Err(ended),
            }
        };
        let outcome = timeout(START_DEADLINE, connect).await;
        let qmp = process.explain("starting", START_DEADLINE, outcome.ok()).await?;
        fs::remove_file(&socket).at("remove", &socket)?;
        Ok((process, qmp))
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.path);
        command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-preconfig"]);
        for (option, value) in HARDWARE.into_iter().chain([
            ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
            ("-accel", "tcg,thread=multi,tb-size=32"),
            // The emulator sizes its tables now, before the real number is known.
            ("-smp", &format!("1,maxcpus={MAX_CPUS}")),
            ("-display", "none"),
            ("-serial", "stdio"),
            ("-chardev", &format!("socket,id=qmp,path={}", jail::SOCKET)),
            ("-mon", "qmp,mode=control"),
            // Saved device state lacks the section that a migration starts with.
            ("-global", "migration.send-configuration=off"),
            // A restored guest has not moved, so it has nothing to tell its network.
            ("-global", "migration.announce-rounds=0"),
            ("-netdev", &format!("tap,id=net,ifname={TAP_NAME},script=no,downscript=no")),
            ("-device", &format!("virtio-net-device,netdev=net,mac={}", guest_mac())),
        ]) {
            command.args([option, value]);
        }
        command
    }
}

/// Makes the jail the calling thread's root, with the host's `/usr` in it, read-only.
fn confine(root: &Path) -> Result<()> {
    let usr = root.join("usr");
    jail::bind("/usr".as_ref(), &usr)?;
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY | MsFlags::MS_NOSUID;
    mount(None::<&str>, &usr, None::<&str>, flags, None::<&str>).at("protect", &usr)?;
    nix::unistd::chroot(root).at("chroot to", root).map_err(needs("CAP_SYS_CHROOT"))?;
    nix::unistd::chdir("/").context("enter the jail")
}
