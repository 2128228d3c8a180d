//! A VM with its volume and its line to envd. Create, resume and fork are all `Guest::start`.

mod capture;
mod envd;
mod startup;
mod volume;

use std::time::Instant;

use coppice_net::Policy;
use coppice_proto::{
    Link, OrInternal, Reason,
    internal::Manifest,
    refusals,
    v1::{EndCause, Network, Resources},
};
use coppice_vmm::{Exit, Machine};
use tonic::Result;

pub use self::{
    capture::{Captured, Depth},
    envd::{Identity, distrust},
};
use self::{envd::Connection, volume::Volume};
use crate::{Node, slots::Slot};

/// End one with `destroy`.
pub struct Guest {
    node: Node,
    purpose: Purpose,
    resources: Resources,
    slot: Slot,
    volume: Volume,
    connection: Option<Connection>,
    /// Since when a capture has kept it from running.
    stopped_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Run,
    Build,
}

impl Guest {
    /// Loads the manifest's memory, or boots its disk if it has none.
    pub async fn start(node: &Node, manifest: &Manifest) -> Result<Self> {
        Self::start_for(Purpose::Run, node, manifest, None).await
    }

    /// As `start`, with the network open from the guest's first instruction.
    pub async fn start_online(node: &Node, manifest: &Manifest, policy: Policy) -> Result<Self> {
        Self::start_for(Purpose::Run, node, manifest, Some(policy)).await
    }

    /// Boots a builder on the manifest's disk, or on an empty filesystem if it has no layers.
    pub async fn start_builder(node: &Node, manifest: &Manifest) -> Result<Self> {
        Self::start_for(Purpose::Build, node, manifest, None).await
    }

    async fn start_for(
        purpose: Purpose,
        node: &Node,
        manifest: &Manifest,
        policy: Option<Policy>,
    ) -> Result<Self> {
        let (launcher, resources) =
            (&node.config.hypervisor.launcher, manifest.resources.unwrap_or_default());
        let fits = launcher.check_size(resources.cpus, resources.memory_mib);
        fits.map_err(|error| Reason::ImpossibleSize.error(error.to_string()))?;
        if let Some(origin) =
            manifest.platform.as_ref().filter(|it| !launcher.platform().can_load(it))
        {
            return Err(refusals::cannot_load(origin));
        }

        node.must_be_open()?;
        let slot = node.take_slot().await?;
        if let Some(policy) = policy {
            slot.namespace.set_policy(policy);
        }
        let volume = match Volume::attach(node, slot.uid, manifest).await {
            Ok(volume) => volume,
            Err(error) => {
                slot.vm.destroy().await;
                return Err(error);
            }
        };
        let mut guest = Self {
            node: node.clone(),
            purpose,
            resources,
            slot,
            volume,
            connection: None,
            stopped_at: None,
        };
        let started = guest.power_on(manifest).await;
        guest.keep_if(started).await
    }

    #[tracing::instrument(target = "phase", name = "restore", skip_all)]
    async fn power_on(&mut self, manifest: &Manifest) -> Result<()> {
        let Resources { cpus, memory_mib, .. } = self.resources;
        let machine = Machine { cpus, memory_mib, volume: self.volume.files.clone() };
        if manifest.has_memory() {
            return self.slot.vm.load(&machine).await.or_internal("restoring a VM");
        }
        if manifest.layers().next().is_none() {
            self.volume.format(&self.node.config.files).await?;
        }
        self.slot
            .vm
            .boot(&machine, self.purpose == Purpose::Build)
            .await
            .or_internal("booting a VM")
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

    /// The way to envd, connected again if the last connection broke.
    pub async fn link(&mut self) -> Result<Link> {
        if let Some(connection) = self.connection.as_ref().filter(|it| it.is_open()) {
            return Ok(connection.link());
        }
        Ok(self.connection.insert(Connection::open(&self.slot.namespace).await?).link())
    }

    pub fn set_policy(&self, policy: Policy) {
        self.slot.namespace.set_policy(policy);
    }

    pub fn has_flows(&self) -> bool {
        self.slot.namespace.has_flows()
    }

    /// Waits for the VM to end by itself. Safe to cancel.
    pub async fn exited(&mut self) -> EndCause {
        match self.slot.vm.exited().await {
            Exit::Guest => EndCause::GuestStopped,
            Exit::Hypervisor => EndCause::Lost,
        }
    }

    /// Why the VM ended, if it has.
    pub async fn exit(&mut self) -> Option<EndCause> {
        if self.has_exited() { Some(self.exited().await) } else { None }
    }

    pub fn has_exited(&mut self) -> bool {
        self.slot.vm.has_exited()
    }

    #[tracing::instrument(target = "phase", name = "destroy", skip_all)]
    pub async fn destroy(self) {
        drop(self.connection);
        self.slot.vm.destroy().await;
        self.volume.detach().await;
    }
}

pub fn policy(network: Option<&Network>) -> Result<Policy> {
    Policy::try_from(network.unwrap_or(&Network::default()))
        .map_err(|error| Reason::InvalidArgument.error(error.to_string()))
}
