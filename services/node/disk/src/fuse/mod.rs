//! One flat directory of disk and memory files.

mod files;
mod filesystem;
mod requests;

use std::{
    fs::{self, OpenOptions},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use fuser::{BackgroundSession, Session, SessionACL};
use nix::mount::{MntFlags, MsFlags, mount, umount2};

pub use self::files::{Content, Files, Grant, Memory};
use self::filesystem::Directory;

/// Unmounts when dropped.
pub struct Mount {
    path: PathBuf,
    session: Option<BackgroundSession>,
}

impl Mount {
    pub fn new(path: &Path, files: &Arc<Files>) -> io::Result<Self> {
        // A server that was killed leaves its mount behind.
        if nix::sys::statfs::statfs(path).is_err_and(|errno| errno == nix::Error::ENOTCONN) {
            umount2(path, MntFlags::MNT_DETACH)?;
        }
        fs::create_dir_all(path)?;
        let device = OpenOptions::new().read(true).write(true).open("/dev/fuse")?;
        // Without `default_permissions`: a memory file has many users, which no mode can express.
        let descriptor = device.as_raw_fd();
        let options = format!("fd={descriptor},rootmode=40000,user_id=0,group_id=0,allow_other");
        let flags =
            MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOATIME;
        mount(Some("coppice"), path, Some("fuse.coppice"), flags, Some(options.as_str()))?;
        let mut mounted = Self { path: path.into(), session: None };

        let mut config = fuser::Config::default();
        // Threads wait for the host's disk, so there are more of them than cores.
        config.n_threads = Some((2 * thread::available_parallelism()?.get()).clamp(4, 32));
        config.clone_fd = true;
        let directory = Directory(requests::Requests::new(files.clone()));
        let session = Session::from_fd(directory, device.into(), SessionACL::All, config)?;
        files.notify_through(session.notifier());
        mounted.session = Some(session.spawn()?);
        Ok(mounted)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        // Forcing ends the session even if a jail still has the directory.
        let unmounted = umount2(&self.path, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH);
        let join = |()| self.session.take().map_or(Ok(()), BackgroundSession::join);
        if let Err(error) = unmounted.map_err(io::Error::from).and_then(join) {
            tracing::warn!(path = %self.path.display(), %error, "cannot unmount cleanly");
        }
    }
}
