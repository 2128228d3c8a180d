use std::{
    fmt,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use coppice_proto::{Link, internal::disk_server_server::DiskServerServer};
use futures::FutureExt;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;

use crate::{
    blocking,
    cache::Cache,
    fuse::{Files, Mount},
    service::Service,
    storage::Storage,
    throttle::Rate,
    ublk,
};

/// How long calls in progress may delay a shutdown.
const GRACE: Duration = Duration::from_secs(5);

/// How disks reach VMs. Memory always goes through FUSE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrontEnd {
    Ublk,
    Fuse,
}

impl FrontEnd {
    pub fn best() -> Self {
        if ublk::probe().is_ok() { Self::Ublk } else { Self::Fuse }
    }
}

impl fmt::Display for FrontEnd {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Ublk => "ublk",
            Self::Fuse => "fuse",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    pub socket: PathBuf,
    /// Where to mount the directory of disk and memory files.
    pub mount: PathBuf,
    pub cache: PathBuf,
    /// How much the cache may hold. Data that exists only on this node stays regardless.
    pub cache_bytes: u64,
    pub layer_store: Link,
    pub front_end: FrontEnd,
    /// For each disk.
    pub rate: Rate,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the layer cache {}: {}", .0.display(), .1)]
    Cache(PathBuf, io::Error),
    #[error("cannot mount FUSE at {} (it takes /dev/fuse and CAP_SYS_ADMIN): {}", .0.display(), .1)]
    Mount(PathBuf, io::Error),
    #[error("cannot use ublk (it takes the ublk_drv module and io_uring): {0}")]
    Ublk(io::Error),
    #[error("cannot listen on {}: {}", .0.display(), .1)]
    Listen(PathBuf, io::Error),
    #[error("cannot raise the limit on open files: {0}")]
    OpenFiles(nix::Error),
    #[error("the disk server failed: {0}")]
    Serve(tonic::transport::Error),
}

pub struct Server {
    socket: PathBuf,
    listener: UnixListener,
    mount: Mount,
    storage: Arc<Storage>,
}

impl Server {
    /// Returns once the directory is mounted and the socket listens.
    pub async fn start(config: Config) -> Result<Self, Error> {
        blocking(move || {
            let Config { socket, mount, cache, cache_bytes, layer_store, front_end, rate } = config;
            let open_files = raise_open_files().map_err(Error::OpenFiles)?;
            // First, because its lock keeps a second server from taking over the rest.
            let cache = Cache::open(&cache, cache_bytes, layer_store, open_files)
                .map_err(|error| Error::Cache(cache, error))?;
            let devices = (front_end == FrontEnd::Ublk).then(ublk::Pool::new);
            let devices = devices.transpose().map_err(Error::Ublk)?;
            let files = Arc::new(Files::default());
            let mount = Mount::new(&mount, &files).map_err(|error| Error::Mount(mount, error))?;
            let listener = listen(&socket).map_err(|error| Error::Listen(socket.clone(), error))?;
            let (stacks, merges, evicting) = Default::default();
            let storage = Storage { cache, stacks, files, devices, merges, evicting, rate };
            Ok(Self { socket, listener, mount, storage: Arc::new(storage) })
        })
        .await
    }

    /// Serves until `shutdown`. Then it ends every volume, and makes the cache durable.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let Self { socket, listener, mount, storage } = self;
        let service = Arc::new(Service::new(storage.clone()));
        let shutdown = shutdown.shared();
        let serving = tonic::transport::Server::builder().serve_with_incoming_shutdown(
            DiskServerServer::from_arc(service.clone()),
            UnixListenerStream::new(listener),
            shutdown.clone(),
        );
        let outcome = tokio::select! {
            outcome = serving => outcome.map_err(Error::Serve),
            () = shutdown.then(|()| tokio::time::sleep(GRACE)) => Ok(()),
        };

        let _ = fs::remove_file(socket);
        service.detach_all().await;
        if let Some(devices) = &storage.devices {
            devices.close().await;
        }
        blocking(move || drop(mount)).await;
        storage.cache.close().await;
        outcome
    }
}

fn raise_open_files() -> nix::Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok(hard)
}

fn listen(socket: &Path) -> io::Result<UnixListener> {
    // A server that was killed leaves its socket behind.
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    Ok(listener)
}
