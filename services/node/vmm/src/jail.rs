//! The directory that a hypervisor sees as its root. Its files have the same names in every jail,
//! because a snapshot records them.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{
    FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown, symlink,
};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use coppice_proto::ids;
use coppice_proto::internal::{Volume, volume::Disk};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::{Mode, SFlag, mknod};

use crate::diffs::Shelves;
use crate::error::{Context, Error, Result, needs};
use crate::process::Process;
use crate::{Config, kernel};

pub const DISK: &str = "disk";
pub const MEMORY: &str = "memory";
pub const STATE: &str = "state";
pub const SOCKET: &str = "api.sock";
const FILES: &str = "files";
const MAX_STATE_BYTES: u64 = 2 << 20;

/// What the jails of one launcher share.
pub struct Site {
    pub config: Config,
    pub shelves: Shelves,
    /// Holds the kernel's files and the jails. Dropped after the mount inside it.
    pub directory: Directory,
}

/// Removed with all its content when dropped.
pub struct Directory(pub PathBuf);

impl Drop for Directory {
    fn drop(&mut self) {
        report_removal(&self.0, fs::remove_dir_all(&self.0));
    }
}

pub struct Jail {
    pub id: String,
    pub uid: u32,
    pub root: PathBuf,
    /// Once a guest has run, its hypervisor may have replaced any name in the jail. So we hold on
    /// to this file, and never open a path in there again.
    state: File,
    netns: Arc<OwnedFd>,
    _directory: Directory,
    pub site: Arc<Site>,
}

impl Jail {
    pub fn new(site: Arc<Site>, program: &OsStr, uid: u32, netns: OwnedFd) -> Result<Self> {
        let id = format!("{}-{}", std::process::id(), &ids::random()[..10]);
        // The layout is the one that Firecracker's jailer expects.
        let directory = Directory(site.directory.0.join(program).join(&id));
        let root = directory.0.join("root");
        make_directory(&root)?;
        for name in [kernel::IMAGE, kernel::INITRAMFS] {
            fs::hard_link(site.directory.0.join(name), root.join(name)).at("link into", &root)?;
        }
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true).mode(0o600);
        let state = options.open(root.join(STATE)).at("create a file in", &root)?;
        fchown(&state, Some(uid), Some(uid)).at("hand over", &root).map_err(needs("CAP_CHOWN"))?;
        Ok(Self { id, uid, root, state, netns: Arc::new(netns), _directory: directory, site })
    }

    /// Runs `start` on a thread that has entered the sandbox's network namespace and a mount
    /// namespace of its own, for the process to inherit. The node's mounts stay as they are.
    pub async fn start(
        &self,
        start: impl FnOnce(&Path) -> Result<Process> + Send + 'static,
    ) -> Result<Process> {
        let (site, netns, root) = (self.site.clone(), self.netns.clone(), self.root.clone());
        let runtime = tokio::runtime::Handle::current();
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let thread = std::thread::Builder::new().name("jailer".into()).spawn(move || {
            let _runtime = runtime.enter();
            let entered = enter(&site, &netns, &root).map_err(needs("CAP_SYS_ADMIN"));
            drop((site, netns));
            // If nobody waits any more, dropping the process ends it.
            let _ = sender.send(entered.and_then(|()| start(&root)));
        });
        thread.context("start a thread")?;
        receiver.await.map_err(io::Error::other).context("start the hypervisor")?
    }

    /// Gives the volume's files their names in the jail.
    pub fn furnish(&self, volume: &Volume) -> Result<()> {
        let link = |file: &str, name: &str| {
            symlink(format!("{FILES}/{file}"), self.root.join(name)).at("link into", &self.root)
        };
        match &volume.disk {
            Some(Disk::DiskFile(file)) => link(file, DISK)?,
            Some(Disk::DiskDevice(path)) => {
                let device = fs::metadata(path).at("find", path.as_ref())?.rdev();
                self.add_device(DISK, SFlag::S_IFBLK, device)?;
            }
            None => {}
        }
        if !volume.memory_file.is_empty() {
            link(&volume.memory_file, MEMORY)?;
        }
        self.state.write_all_at(&volume.device_state, 0).context("write device state")
    }

    pub fn add_device(&self, name: &str, kind: SFlag, device: libc::dev_t) -> Result<()> {
        let path = self.root.join(name);
        mknod(&path, kind, Mode::S_IRUSR | Mode::S_IWUSR, device)
            .at("make the device", &path)
            .map_err(needs("CAP_MKNOD"))?;
        lchown(&path, Some(self.uid), Some(self.uid)).at("hand over", &path)
    }

    /// Reads the device state that the hypervisor has saved.
    pub fn state(&self) -> Result<Bytes> {
        let length = self.state.metadata().context("read device state")?.len();
        if !(1..=MAX_STATE_BYTES).contains(&length) {
            return Err(Error::Unsupported(format!("the device state has {length} bytes")));
        }
        let mut state = vec![0; length as usize];
        self.state.read_exact_at(&mut state, 0).context("read device state")?;
        Ok(state.into())
    }
}

fn enter(site: &Site, netns: &OwnedFd, root: &Path) -> Result<()> {
    setns(netns, CloneFlags::CLONE_NEWNET).context("enter the network namespace")?;
    unshare(CloneFlags::CLONE_NEWNS).context("make a mount namespace")?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)
        .context("keep the jail's mounts to itself")?;
    bind(&site.config.files, &root.join(FILES))?;
    site.shelves.0.iter().try_for_each(|shelf| bind(&shelf.path, &root.join(shelf.name_in_jail)))
}

pub fn bind(source: &Path, target: &Path) -> Result<()> {
    make_directory(target)?;
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>).at("bind", source)
}

/// Makes a directory that others can pass through but not list, whatever the umask.
pub fn make_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o711)))
        .at("make the directory", path)
}

pub fn report_removal(path: &Path, outcome: io::Result<()>) {
    if let Err(error) = outcome
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!(path = %path.display(), %error, "cannot remove");
    }
}
