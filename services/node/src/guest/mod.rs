//! A VM with its line to envd. Create, resume and fork are all `Guest::start`.

mod capture;
mod envd;
mod line;
mod startup;

use std::sync::Arc;

use coppice_net::Policy;
use coppice_proto::{Reason, internal::Manifest, v1::Network};
use tonic::Result;

pub use self::{
    capture::{Captured, Depth},
    envd::{Identity, distrust},
    line::Line,
};
use crate::{Node, machine::Machine};

/// End one with `destroy`.
pub struct Guest {
    node: Node,
    pub machine: Machine,
    pub line: Arc<Line>,
    /// Bytes of memory and of disk that background captures added.
    uncounted: (u64, u64),
    had_handshake: bool,
}

impl Guest {
    pub fn in_machine(node: &Node, machine: Machine) -> Self {
        let line = Line::new(machine.namespace.clone());
        Self { node: node.clone(), machine, line, uncounted: (0, 0), had_handshake: false }
    }

    /// Loads the manifest's memory, or boots its disk if it has none.
    pub async fn start(node: &Node, manifest: &Manifest) -> Result<Self> {
        Self::power_on(node, manifest, false, None).await
    }

    /// As `start`, with the network open from the guest's first instruction.
    pub async fn start_online(node: &Node, manifest: &Manifest, policy: Policy) -> Result<Self> {
        Self::power_on(node, manifest, false, Some(policy)).await
    }

    /// Boots a builder on the manifest's disk, or on an empty filesystem if it has no layers.
    pub async fn start_builder(node: &Node, manifest: &Manifest) -> Result<Self> {
        Self::power_on(node, manifest, true, None).await
    }

    #[tracing::instrument(target = "phase", name = "restore", skip_all)]
    async fn power_on(
        node: &Node,
        manifest: &Manifest,
        builder: bool,
        policy: Option<Policy>,
    ) -> Result<Self> {
        node.must_be_open()?;
        let mut guest = Self::in_machine(node, node.take_slot().await?);
        if let Some(policy) = policy {
            guest.set_policy(policy);
        }
        let started = guest.machine.start(manifest, builder).await;
        guest.keep_if(started).await
    }

    /// Destroys the guest if a step of its preparation failed.
    pub async fn keep_if(self, step: Result<()>) -> Result<Self> {
        match step {
            Ok(()) => Ok(self),
            Err(error) => {
                self.destroy().await;
                Err(error)
            }
        }
    }

    pub fn set_policy(&self, policy: Policy) {
        self.machine.namespace.set_policy(policy);
    }

    #[tracing::instrument(target = "phase", name = "destroy", skip_all)]
    pub async fn destroy(self) {
        drop(self.line);
        self.machine.destroy().await;
    }
}

pub fn policy(network: Option<&Network>) -> Result<Policy> {
    Policy::try_from(network.unwrap_or(&Network::default()))
        .map_err(|error| Reason::InvalidArgument.error(error.to_string()))
}
