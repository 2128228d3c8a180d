//! `coppice-snapshotd`.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use coppice_node_host::create_private_directory;
use coppice_oci::Registries;
use coppice_proto::Role;
use coppice_snapshotd::{Bucket, Directory};
use tokio_util::sync::CancellationToken;

use crate::{
    config::{self, Config},
    hosts,
    member::Member,
    patience::wait_for,
    perimeter,
};

pub async fn run(config: &Config, stop: CancellationToken) -> Result<()> {
    let own: config::Snapshotd = config.table()?;
    let start = async {
        let bucket = bucket(config, &own).await?;
        let member = Member::new(config, Role::Snapshotd, hosts::new_id(None), own.listen).await?;
        let egress =
            perimeter::egress(config, &member, &own.allow_private, &own.dns_server).await?;
        let (records, me) = (member.records.clone(), member.me.clone());
        let start = || {
            let registries = Registries::new(egress.clone());
            coppice_snapshotd::start(records.clone(), bucket.clone(), registries)
        };
        let serving = member.serve(wait_for("layer storage", start).await?);
        let join = || coppice_peers::join(&records, Role::Snapshotd, me.clone());
        anyhow::Ok((serving, wait_for("etcd", join).await?))
    };
    let Some(started) = stop.run_until_cancelled(start).await else { return Ok(()) };
    let (serving, membership) = started?;
    let outcome = serving.announce_and_wait(&stop).await;
    membership.leave().await;
    serving.stop().await;
    outcome
}

async fn bucket(config: &Config, own: &config::Snapshotd) -> Result<Arc<dyn Bucket>> {
    match (&own.directory, config.has::<coppice_snapshotd_s3::Config>()) {
        (Some(path), false) => {
            create_private_directory(path)?;
            let opened = Directory::open(path);
            Ok(Arc::new(opened.with_context(|| format!("cannot use {}", path.display()))?))
        }
        (None, true) => {
            let s3 = coppice_snapshotd_s3::connect(&config.table()?).await;
            Ok(Arc::new(s3.map_err(|error| anyhow!("{}", error.message()))?))
        }
        _ => bail!("set either [s3] or snapshotd.directory, to say where layers are kept"),
    }
}
