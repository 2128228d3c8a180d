//! Which hypervisor runs, and why.

use std::{fmt, os::fd::AsFd};

use coppice_net::Egress;
use coppice_vmm::{Config, Launcher};
use tower::BoxError;

use crate::slots::FIRST_UID;

pub struct Hypervisor {
    pub launcher: Launcher,
    /// For the operator.
    pub reason: String,
}

impl Hypervisor {
    pub async fn new(config: Config, reason: String) -> Result<Self, BoxError> {
        Ok(Self { launcher: Launcher::new(config).await?, reason })
    }

    /// An open `/dev/kvm` proves nothing, so this boots a guest.
    pub async fn probe(&self, egress: &Egress) -> Result<(), BoxError> {
        let namespace = egress.namespace(FIRST_UID).await?;
        Ok(self.launcher.probe(FIRST_UID, namespace.as_fd()).await?)
    }
}

impl fmt::Display for Hypervisor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let platform = self.launcher.platform();
        write!(
            formatter,
            "{} {} ({})",
            platform.hypervisor, platform.hypervisor_version, self.reason
        )
    }
}
