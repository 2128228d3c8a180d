//! Holds the root filesystem still and consistent for a disk-only capture.

use std::{fs::File, os::fd::AsRawFd, sync::Arc};

use nix::errno::Errno;
use tokio::sync::Mutex;

use crate::{blocking, errors::Explain};

nix::ioctl_readwrite!(freeze_filesystem, b'X', 119, libc::c_int);
nix::ioctl_readwrite!(thaw_filesystem, b'X', 120, libc::c_int);

/// The lock makes a thaw wait for a freeze whose caller gave up.
pub struct Freezer(Arc<Mutex<File>>);

impl Freezer {
    pub fn new(root: File) -> Self {
        Self(Arc::new(Mutex::new(root)))
    }

    pub async fn freeze(&self) -> tonic::Result<()> {
        let root = self.0.clone().lock_owned().await;
        // SAFETY: the descriptor is open, and the kernel ignores the argument.
        blocking(move || match unsafe { freeze_filesystem(root.as_raw_fd(), &mut 0) } {
            Ok(_) | Err(Errno::EBUSY) => Ok(()),
            Err(error) => Err(error).or_status("freezing the root filesystem"),
        })
        .await
    }

    /// Stays off the pool, whose every thread may be waiting for this thaw.
    pub async fn thaw(&self) -> tonic::Result<()> {
        let root = self.0.lock().await;
        // SAFETY: the descriptor is open, and the kernel ignores the argument.
        match unsafe { thaw_filesystem(root.as_raw_fd(), &mut 0) } {
            Ok(_) | Err(Errno::EINVAL) => Ok(()),
            Err(error) => Err(error).or_status("thawing the root filesystem"),
        }
    }
}
