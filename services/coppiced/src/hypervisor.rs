//! Firecracker where it can run a guest, and QEMU elsewhere.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow};
use coppice_net::Egress;
use coppice_node::Hypervisor;
use coppice_vmm::{Config, Kind};

use crate::{
    host,
    options::{HypervisorChoice, Options},
};

const CAPTURE_BUDGET_BYTES: u64 = 1 << 30;

pub async fn choose(options: &Options, state: &Path, egress: &Egress) -> Result<Hypervisor> {
    let assets = options.assets()?;
    let start = async |kind, reason: String| {
        let config = Config {
            kind,
            assets: assets.clone(),
            jails: host::JAILS.into(),
            files: host::FILES.into(),
            spill: state.join("spill"),
            capture_budget_bytes: CAPTURE_BUDGET_BYTES,
        };
        Hypervisor::new(config, reason).await.map_err(|error| anyhow!(error))
    };
    let asked = "--hypervisor asked for it".into();
    match options.hypervisor {
        HypervisorChoice::Firecracker => start(Kind::Firecracker, asked).await,
        HypervisorChoice::Qemu => start(Kind::Qemu, asked).await,
        HypervisorChoice::Auto => {
            let probed = async {
                let firecracker =
                    start(Kind::Firecracker, "it booted a probe guest".into()).await?;
                probe(&firecracker, &state.join("failed-probe"), egress).await.map(|()| firecracker)
            };
            match probed.await {
                Ok(firecracker) => Ok(firecracker),
                Err(error) => {
                    let reason = format!("Firecracker cannot run here: {error:#}");
                    start(Kind::Qemu, reason.clone()).await.context(reason)
                }
            }
        }
    }
}

/// A failure takes seconds to show, so it is remembered until the machine or Firecracker changes.
async fn probe(firecracker: &Hypervisor, memo: &Path, egress: &Egress) -> Result<()> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let conditions = format!("{} {boot}", firecracker.launcher.platform().hypervisor_version);
    if let Some(cause) = fs::read_to_string(memo).unwrap_or_default().strip_prefix(&conditions) {
        return Err(anyhow!("{cause} (remove {} to probe again)", memo.display()));
    }
    let Err(error) = firecracker.probe(egress).await else { return Ok(()) };
    tracing::debug!("the probe failed: {error}");
    let cause = error.to_string().lines().next().unwrap_or_default().to_owned();
    fs::write(memo, conditions + &cause)?;
    Err(anyhow!(cause))
}
