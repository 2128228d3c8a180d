use std::collections::HashSet;
use std::io;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::dns::Directory;
use crate::kernel::{self, Redirect};
use crate::rules::Perimeter;
use crate::{EgressConfig, Error, Namespace, Result};

/// Makes a node's namespaces, and holds what they share.
#[derive(Clone)]
pub struct Egress(pub(crate) Arc<Node>);

pub(crate) struct Node {
    pub perimeter: Perimeter,
    pub cluster: RwLock<HashSet<Ipv4Addr>>,
    pub directory: Arc<Directory>,
    /// A flow holds two descriptors. All flows together leave half of the limit to the node.
    pub flows: Arc<Semaphore>,
    pub runtime: Handle,
    redirect: Redirect,
}

impl Egress {
    /// Must be called inside a Tokio runtime, after any change to the limit on open files.
    pub fn new(config: EgressConfig) -> Result<Self> {
        let directory = Arc::new(Directory::new(config.name_servers()?));
        let perimeter = Perimeter::new(config.allow_private);
        let (open_files, _) = getrlimit(Resource::RLIMIT_NOFILE)
            .map_err(io::Error::from)
            .map_err(Error::trying("read the limit on open files"))?;
        Ok(Self(Arc::new(Node {
            redirect: Redirect::new(&perimeter.outline()),
            perimeter,
            cluster: RwLock::default(),
            directory,
            flows: Arc::new(Semaphore::new(open_files.min(1 << 20) as usize / 4)),
            runtime: Handle::current(),
        })))
    }

    /// Names the cluster's machines. Like the host's own, their addresses are closed even if they
    /// are public or inside an opened block.
    pub fn close(&self, addresses: HashSet<Ipv4Addr>) {
        *self.0.cluster.write() = addresses;
    }

    /// Takes over a namespace that an earlier process made. Its way out starts closed.
    pub fn adopt(&self, path: &Path) -> Result<Namespace> {
        let (netns, tap) = kernel::open(path).map_err(Error::trying("open a network namespace"))?;
        Ok(Namespace::new(self.0.clone(), netns, tap))
    }

    /// A new namespace whose tap belongs to the uid `tap_owner`. Its way out starts closed.
    pub async fn namespace(&self, tap_owner: u32) -> Result<Namespace> {
        let node = self.0.clone();
        let made = self.0.runtime.spawn_blocking(move || {
            let (netns, tap) = kernel::create(tap_owner, &node.redirect)?;
            Ok(Namespace::new(node, netns, tap))
        });
        made.await.map_err(io::Error::other).map_err(Error::trying("make a network namespace"))?
    }
}
