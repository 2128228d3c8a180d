//! A VM's disk and memory, as the disk server presents them.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

use coppice_proto::{
    Link, OrInternal, ids,
    internal::{
        self, AttachVolumeRequest, DetachRequest, Manifest, SealRequest, SealResponse,
        ThrottleRequest, disk_server_client::DiskServerClient, volume::Disk,
    },
};
use coppice_vmm::Capture;
use tokio::{fs::File, process::Command};
use tonic::Result;

pub struct Volume {
    id: String,
    server: DiskServerClient<Link>,
    pub files: internal::Volume,
    /// Open from the start, because a descriptor reports only the write errors since it was opened.
    /// A FUSE disk has no cache to sync.
    device: Option<File>,
}

impl Volume {
    /// Without a hypervisor's uid, it serves only to read ahead.
    pub async fn attach(disk_server: &Link, uid: Option<u32>, manifest: &Manifest) -> Result<Self> {
        let (id, mut server) = (ids::random(), DiskServerClient::new(disk_server.clone()));
        let resources = manifest.resources.unwrap_or_default();
        let request = AttachVolumeRequest {
            volume_id: id.clone(),
            uid: uid.unwrap_or(0),
            for_reading_ahead: uid.is_none(),
            disk_bytes: u64::from(resources.disk_mib) << 20,
            memory_bytes: u64::from(resources.memory_mib) << 20,
            stacks: Some(manifest.stacks.clone().unwrap_or_default()),
        };
        let files = server.attach(request).await?.into_inner();
        let mut volume = Self { id, server, files, device: None };
        if let Some(Disk::DiskDevice(path)) = &volume.files.disk {
            match File::open(path).await.or_internal("opening a disk") {
                Ok(device) => volume.device = Some(device),
                Err(error) => {
                    volume.detach().await;
                    return Err(error);
                }
            }
        }
        Ok(volume)
    }

    /// The journal keeps a disk sound when it is booted without the memory that went with it.
    pub async fn format(&self, fuse_mount: &Path) -> Result<()> {
        const FORMATTING: &str = "running mke2fs, from the package e2fsprogs";
        let path: PathBuf =
            match self.files.disk.as_ref().ok_or("no disk").or_internal(FORMATTING)? {
                Disk::DiskFile(name) => fuse_mount.join(name),
                Disk::DiskDevice(path) => path.into(),
            };
        let mut mke2fs = Command::new("mke2fs");
        mke2fs.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0"]);
        mke2fs.args(["-E", "assume_storage_prezeroed=1,nodiscard"]).arg(path);
        let output = mke2fs.stdin(Stdio::null()).output().await.or_internal(FORMATTING)?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr)).or_internal(FORMATTING);
        }
        self.sync().await
    }

    pub async fn sync(&self) -> Result<()> {
        let Some(device) = &self.device else { return Ok(()) };
        device.sync_all().await.or_internal("syncing a disk")
    }

    /// A failure only leaves the rate as it was, and the next call to the server will tell of it.
    pub async fn lift_limit(&self, lifted: bool) {
        let request = ThrottleRequest { volume_id: self.id.clone(), lifted };
        if let Err(error) = self.server.clone().throttle(request).await {
            tracing::warn!("setting a disk's rate: {}", error.message());
        }
    }

    pub async fn seal(
        &mut self,
        memory: Option<Capture>,
        keep_layers: bool,
    ) -> Result<SealResponse> {
        let mut request =
            SealRequest { volume_id: self.id.clone(), keep_layers, ..SealRequest::default() };
        if let Some(Capture { memory_diffs, device_state }) = memory {
            request.memory_diffs =
                memory_diffs.iter().map(|path| path.display().to_string()).collect();
            request.device_state = device_state;
        }
        Ok(self.server.seal(request).await?.into_inner())
    }

    pub async fn detach(mut self) {
        drop(self.device);
        if let Err(error) = self.server.detach(DetachRequest { volume_id: self.id }).await {
            tracing::warn!("detaching a volume: {}", error.message());
        }
    }
}
