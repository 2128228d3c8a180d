//! Brings the pages that a restore touches first into the page cache. The disk server cannot do that
//! through its own mount: killed at that moment, it would wait for itself.

use std::{fs::File, os::unix::fs::FileExt, path::Path, sync::Arc, time::Duration};

use coppice_proto::internal::{self, Manifest};
use nix::fcntl::{PosixFadviseAdvice::POSIX_FADV_WILLNEED, posix_fadvise};
use tokio::{
    sync::Semaphore,
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

use crate::{Config, volume::Volume};

/// When many sandboxes pause at once, the others are read as they resume.
static PREPARATIONS: Semaphore = Semaphore::const_new(2);
/// Layer storage may be down.
const PATIENCE: Duration = Duration::from_secs(10);

/// Asks for all of the pages side by side. After a failure the guest faults them in by itself.
pub fn begin(files: &mut internal::Volume, fuse_mount: &Path) -> Option<JoinHandle<Option<()>>> {
    let spans = std::mem::take(&mut files.read_first);
    let (path, last) = (fuse_mount.join(&files.memory_file), spans.last()?.offset);
    Some(spawn_blocking(move || {
        let file = File::open(path).ok()?;
        for span in spans {
            posix_fadvise(&file, span.offset as i64, span.bytes as i64, POSIX_FADV_WILLNEED)
                .ok()?;
        }
        file.read_exact_at(&mut [0], last).ok()
    }))
}

/// For a guest that has stopped for good, and will be restored from `manifest`: a paused sandbox, or
/// a booted template. The file stays cached after its volume has gone.
pub async fn prepare(config: Arc<Config>, manifest: Manifest) {
    let Ok(_turn) = PREPARATIONS.try_acquire() else { return };
    let Ok(mut volume) = Volume::attach(&config.disk_server, None, &manifest).await else { return };
    if let Some(reading) = begin(&mut volume.files, &config.files) {
        let _ = timeout(PATIENCE, reading).await;
    }
    volume.detach().await;
}
