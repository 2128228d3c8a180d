//! A real disk server in a private mount namespace, with a layer store in memory.

mod disks;
mod killed;
mod rates;
mod store;

use std::{
    fs::{self, File, OpenOptions},
    num::NonZero,
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use coppice_disk::{Config, Rate, Server};
use coppice_proto::{
    Link, ids,
    internal::{
        AttachVolumeRequest, DetachRequest, LayerIds, ListIdleRequest, SealRequest, SealResponse,
        Stacks, disk_server_client::DiskServerClient, layer_store_server::LayerStoreServer, volume,
    },
};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
};
use tempfile::TempDir;
use tokio::{runtime::Runtime, sync::oneshot, task::JoinHandle};
use tonic::Result;

pub use self::store::{Fault, Store};

pub const PAGE: u64 = 4096;
pub const DISK_BYTES: u64 = 32 << 20;
pub const MEMORY_BYTES: u64 = 8 << 20;
pub const UID: u32 = 70_001;
const CACHE_BYTES: u64 = 1 << 30;
const NO_LIMIT: Rate = Rate { bytes: NonZero::<u64>::MAX, operations: NonZero::<u32>::MAX };
const NONE: Option<&str> = None;

pub struct Node {
    pub runtime: Runtime,
    pub store: Arc<Store>,
    /// For the next start.
    pub cache_bytes: u64,
    pub rate: Rate,
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    link: Option<Link>,
    root: TempDir,
}

pub struct Volume {
    pub id: String,
    pub disk: PathBuf,
    pub memory: Option<PathBuf>,
    pub device_state: Vec<u8>,
    /// Offsets and lengths.
    pub read_first: Vec<(u64, u64)>,
}

impl Node {
    pub fn start() -> Self {
        Self::with_store(Arc::default())
    }

    pub fn with_store(store: Arc<Store>) -> Self {
        // This moves only the test's own thread, and the threads that it starts.
        unshare(CloneFlags::CLONE_NEWNS).expect("these tests need CAP_SYS_ADMIN");
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
        let root = tempfile::tempdir().unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        let mut node = Self {
            runtime: Runtime::new().unwrap(),
            store,
            cache_bytes: CACHE_BYTES,
            rate: NO_LIMIT,
            server: None,
            link: None,
            root,
        };
        fs::create_dir(node.path("tmpfs")).unwrap();
        let tmpfs = Some("tmpfs");
        mount(tmpfs, &node.path("tmpfs"), tmpfs, MsFlags::empty(), NONE).unwrap();
        node.restart();
        node
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn config(&self) -> Config {
        Config {
            cache_bytes: self.cache_bytes,
            rate: self.rate,
            ..config(self.root.path(), self.store.clone())
        }
    }

    pub fn restart(&mut self) {
        self.stop();
        let server = self.runtime.block_on(Server::start(self.config())).unwrap();
        let (stop, stopped) = oneshot::channel();
        let run = async { server.run(async { stopped.await.unwrap() }).await.unwrap() };
        self.server = Some((stop, self.runtime.spawn(run)));
        self.connect();
    }

    fn connect(&mut self) {
        let _inside = self.runtime.enter();
        self.link = Some(Link::unix(self.path("socket")));
    }

    pub fn stop(&mut self) {
        if let Some((stop, running)) = self.server.take() {
            stop.send(()).unwrap();
            self.runtime.block_on(running).unwrap();
        }
    }

    pub fn client(&self) -> DiskServerClient<Link> {
        DiskServerClient::new(self.link.clone().unwrap())
    }

    pub fn attach(&self, stacks: &Stacks) -> Volume {
        self.try_attach(request(stacks)).unwrap()
    }

    pub fn try_attach(&self, request: AttachVolumeRequest) -> Result<Volume> {
        self.runtime.block_on(self.attaching(request))
    }

    pub async fn attaching(&self, request: AttachVolumeRequest) -> Result<Volume> {
        let id = request.volume_id.clone();
        let volume = self.client().attach(request).await?.into_inner();
        let file = |name| self.path("files").join(name);
        let disk = match volume.disk.unwrap() {
            volume::Disk::DiskFile(name) => file(name),
            volume::Disk::DiskDevice(path) => path.into(),
        };
        let memory = (!volume.memory_file.is_empty()).then(|| file(volume.memory_file));
        let read_first = volume.read_first.iter().map(|span| (span.offset, span.bytes)).collect();
        Ok(Volume { id, disk, memory, device_state: volume.device_state.into(), read_first })
    }

    pub fn seal(&self, volume: &Volume) -> Stacks {
        self.capture(volume, &[], b"").unwrap().stacks.unwrap()
    }

    pub fn capture(
        &self,
        volume: &Volume,
        diffs: &[&PathBuf],
        state: &[u8],
    ) -> Result<SealResponse> {
        let request = SealRequest {
            volume_id: volume.id.clone(),
            memory_diffs: diffs.iter().map(|path| path.display().to_string()).collect(),
            device_state: state.to_vec().into(),
            keep_layers: false,
        };
        Ok(self.runtime.block_on(self.client().seal(request))?.into_inner())
    }

    pub fn detach(&self, volume: &Volume) {
        let request = DetachRequest { volume_id: volume.id.clone() };
        self.runtime.block_on(self.client().detach(request)).unwrap();
    }

    pub fn upload(&self, stacks: &Stacks) -> Result<()> {
        self.runtime.block_on(self.client().upload(LayerIds { ids: layers(stacks) })).map(drop)
    }

    pub fn evict(&self, ids: Vec<String>) {
        self.runtime.block_on(self.client().evict(LayerIds { ids })).unwrap();
    }

    pub fn idle(&self) -> Vec<String> {
        let idle = self.runtime.block_on(self.client().list_idle(ListIdleRequest {}));
        sorted(idle.unwrap().into_inner().ids)
    }

    pub fn list(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).unwrap();
        sorted(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()))
    }

    /// A sparse file in which each of `pages` is filled with its byte.
    pub fn diff(&self, directory: &str, pages: &[(u64, u8)]) -> PathBuf {
        let path = self.path(directory).join(ids::random());
        let file = File::create(&path).unwrap();
        file.set_len(MEMORY_BYTES).unwrap();
        for &(page, byte) in pages {
            file.write_all_at(&[byte; PAGE as usize], page * PAGE).unwrap();
        }
        path
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.stop();
        let _ = umount2(&self.path("tmpfs"), MntFlags::MNT_DETACH);
    }
}

impl Volume {
    pub fn open(&self) -> File {
        OpenOptions::new().read(true).write(true).open(&self.disk).unwrap()
    }

    pub fn write(&self, offset: u64, data: &[u8]) {
        let disk = self.open();
        disk.write_all_at(data, offset).unwrap();
        disk.sync_all().unwrap();
    }

    pub fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let mut data = vec![0xee; length];
        self.open().read_exact_at(&mut data, offset).unwrap();
        data
    }
}

fn config(root: &Path, store: Arc<Store>) -> Config {
    Config {
        socket: root.join("socket"),
        mount: root.join("files"),
        cache: root.join("cache"),
        cache_bytes: CACHE_BYTES,
        layer_store: Link::new(LayerStoreServer::from_arc(store)),
        front_end: crate::FRONT_END,
        rate: NO_LIMIT,
    }
}

pub fn request(stacks: &Stacks) -> AttachVolumeRequest {
    AttachVolumeRequest {
        for_reading_ahead: false,
        volume_id: ids::random(),
        uid: UID,
        disk_bytes: DISK_BYTES,
        memory_bytes: MEMORY_BYTES,
        stacks: Some(stacks.clone()),
    }
}

pub fn layers(stacks: &Stacks) -> Vec<String> {
    sorted(stacks.layers().cloned())
}

pub fn sorted(names: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut names = Vec::from_iter(names);
    names.sort();
    names
}

pub fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
