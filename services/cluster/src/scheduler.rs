//! `coppice-scheduler`.

use anyhow::Result;
use coppice_proto::Role;
use tokio_util::sync::CancellationToken;

use crate::{
    config::{self, Config},
    hosts,
    member::Member,
    patience::wait_for,
};

pub async fn run(config: &Config, stop: CancellationToken) -> Result<()> {
    let config::Scheduler { listen } = config.table()?;
    let start = async {
        let member = Member::new(config, Role::Scheduler, hosts::new_id(None), listen).await?;
        let Member { records, peers, me, .. } = &member;
        let start = || coppice_scheduler::start(records.clone(), peers.clone(), me.clone());
        let scheduler = wait_for("etcd", start).await?;
        anyhow::Ok((member.serve(scheduler.routes()), scheduler))
    };
    let Some(started) = stop.run_until_cancelled(start).await else { return Ok(()) };
    let (serving, scheduler) = started?;
    let outcome = serving.announce_and_wait(&stop).await;
    scheduler.stop().await;
    serving.stop().await;
    outcome
}
