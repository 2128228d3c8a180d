//! Firecracker where it can run a guest, and QEMU elsewhere.

use std::{fs, os::fd::AsFd, path::Path};

use anyhow::{Context, Result, anyhow};
use coppice_net::{Egress, EgressConfig};
use coppice_node::FIRST_UID;
use coppice_proto::internal::Platform;
use coppice_vmm::{Config, Kind, Launcher};

use crate::{child::Settings, isolation};

const CAPTURE_BUDGET_BYTES: u64 = 1 << 30;

/// Also says why.
pub async fn choose(settings: &Settings) -> Result<(Launcher, String)> {
    let launcher = |kind| {
        Launcher::new(Config {
            kind,
            assets: settings.assets.clone(),
            jails: isolation::JAILS.into(),
            files: isolation::FILES.into(),
            spill: settings.data_dir.join("spill"),
            capture_budget_bytes: CAPTURE_BUDGET_BYTES,
        })
    };
    if let Some(firecracker) = settings.firecracker {
        let kind = if firecracker { Kind::Firecracker } else { Kind::Qemu };
        return Ok((launcher(kind).await?, "the operator asked for it".into()));
    }
    let probed = async {
        let firecracker = launcher(Kind::Firecracker).await?;
        let memo = settings.data_dir.join("failed-probe");
        probe_once(&firecracker, &memo).await.map(|()| firecracker)
    };
    match probed.await {
        Ok(firecracker) => Ok((firecracker, "it booted a probe guest".into())),
        Err(error) => {
            let reason = format!("Firecracker cannot run here: {error:#}");
            Ok((launcher(Kind::Qemu).await.context(reason.clone())?, reason))
        }
    }
}

/// An open `/dev/kvm` proves nothing, so this boots a guest.
pub async fn probe(launcher: &Launcher) -> Result<()> {
    let namespace = Egress::new(EgressConfig::default())?.namespace(FIRST_UID).await?;
    Ok(launcher.probe(FIRST_UID, namespace.as_fd()).await?)
}

pub fn describe(platform: &Platform, reason: &str) -> String {
    format!("{} {} ({reason})", platform.hypervisor, platform.hypervisor_version)
}

/// A failure takes seconds to show, so it is remembered until the machine or Firecracker changes.
async fn probe_once(firecracker: &Launcher, memo: &Path) -> Result<()> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let conditions = format!("{} {boot}", firecracker.platform().hypervisor_version);
    if let Some(cause) = fs::read_to_string(memo).unwrap_or_default().strip_prefix(&conditions) {
        return Err(anyhow!("{cause} (remove {} to probe again)", memo.display()));
    }
    let Err(error) = probe(firecracker).await else { return Ok(()) };
    tracing::debug!("the probe failed: {error}");
    let cause = error.to_string().lines().next().unwrap_or_default().to_owned();
    fs::write(memo, conditions + &cause)?;
    Err(anyhow!(cause))
}
