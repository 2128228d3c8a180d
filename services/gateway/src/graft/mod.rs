//! Paths taken from one sandbox and put into others.
//!
//! The archives come from a hostile guest and are never opened here. Each is unpacked by the
//! child's agent into a directory that holds nothing else, which no entry or link can leave.

mod files;
mod paths;
mod spool;

use std::time::Duration;

use coppice_proto::{Reason, v1::Graft};
use coppice_relay::Hop;
use tokio::time::timeout;
use tonic::Result;

use self::{
    files::{Archive, Files},
    spool::Spool,
};
pub use self::{paths::checked, spool::SpoolBudget};
use crate::{Gateway, launch::Order};

/// For reading all the paths, and again for writing them into one child.
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// The named paths, as the other sandbox had them.
pub struct Scion {
    spool: Spool,
    paths: Vec<String>,
    /// For each path. `None`: the sandbox lacks it.
    archives: Vec<Option<Archive>>,
}

impl Gateway {
    #[tracing::instrument(target = "phase", name = "graft_read", skip_all)]
    pub(crate) async fn cut_scion(&self, order: &Order, graft: &Graft) -> Result<Scion> {
        let mut files = self.files(order, &graft.sandbox_id).await?;
        let (mut spool, mut archives) = (Spool::new(&self.state.spool).await?, Vec::new());
        in_time(async {
            for path in &graft.paths {
                archives.push(match files.read(path, &mut spool).await {
                    Err(error) if Reason::of(&error) == Some(Reason::FileNotFound) => None,
                    archive => Some(archive?),
                });
            }
            Ok(())
        })
        .await?;
        metrics::counter!("coppice_gateway_graft_bytes_total").increment(spool.len());
        Ok(Scion { spool, paths: graft.paths.clone(), archives })
    }

    #[tracing::instrument(target = "phase", name = "graft_write", skip_all)]
    pub(crate) async fn graft(
        &self,
        order: &Order,
        scion: &Scion,
        child_id: &str,
        is_leftover: bool,
    ) -> Result<()> {
        let mut files = self.files(order, child_id).await?;
        in_time(async {
            let places = paths::places(&mut files, &scion.paths, is_leftover).await?;
            for (place, archive) in places.iter().zip(&scion.archives) {
                if let Some(place) = place {
                    files.replace(place, archive.as_ref(), &scion.spool).await?;
                }
            }
            Ok(())
        })
        .await
    }

    /// A grader's episode must not wake behind the rollouts that the grader goes before.
    async fn files(&self, order: &Order, sandbox_id: &str) -> Result<Files> {
        let patience = (order.limit, order.options.queueing.unwrap_or_default().priority());
        Ok(Files::new(self.hop(&order.caller, sandbox_id, patience).await?.link(), sandbox_id))
    }
}

async fn in_time(work: impl Future<Output = Result<()>>) -> Result<()> {
    let minutes = TIME_LIMIT.as_secs() / 60;
    let late = |_| Reason::GuestUnresponsive.error(format!("a graft took over {minutes} minutes"));
    // The caller's arguments were checked before, so what is invalid now came from a guest.
    timeout(TIME_LIMIT, work).await.map_err(late)?.map_err(|error| match Reason::of(&error) {
        Some(Reason::InvalidArgument) => Reason::GuestRefused.error(error.message()),
        _ => error,
    })
}
