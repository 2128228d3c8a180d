//! Clears up after builds and calls that were cut off. One gateway does it for all, and two at once
//! do no harm.

use std::time::Duration;

use coppice_proto::Role;
use coppice_records::keys;
use tokio::time::{sleep, timeout};
use tonic::Result;

use super::BUILD_LABEL;
use crate::{Gateway, directory::Term};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

impl Gateway {
    pub(crate) async fn keep_sweeping(self) {
        // Whoever has just started, or has added to the cache, knows that there is work.
        let mut has_cause = true;
        loop {
            let first = self.peers().registered(Role::Gateway).into_iter().next();
            if has_cause || first.is_some_and(|it| it.value.id == self.id()) {
                let outcomes = [
                    self.sweep_builds().await,
                    self.sweep_cache(None).await,
                    self.sweep_unfinished_calls().await,
                ];
                if let Some(error) = outcomes.into_iter().find_map(Result::err) {
                    tracing::warn!("sweeping: {}", error.message());
                }
            }
            sleep(SHORTEST_PAUSE).await;
            has_cause = timeout(LONGEST_PAUSE, self.builds.cache_grew.notified()).await.is_ok();
        }
    }

    /// Ends the builds that no gateway runs, and forgets those that no longer count.
    async fn sweep_builds(&self) -> Result<()> {
        // In this order: a build is held from before its record until after its end.
        let templates = self.records().list(&keys::templates()).await?;
        let sandboxes = self.directory().all(Term::OfBuilds).await?;
        let held = self.all_holds().await?;

        for record in templates.into_iter().map(|it| it.value) {
            let (tenant, template) = (record.tenant, record.template.unwrap_or_default());
            for build in template.builds.iter().filter(|it| !it.is_finished()) {
                if !held.contains(&build.id) {
                    self.fail_orphan(&tenant, &template.name, &build.id).await?;
                }
            }
            if self.draft(&tenant, &template.name).await?.is_stale() {
                self.edit_template(&tenant, &template.name, |_| Ok(())).await?;
            }
        }
        for found in sandboxes {
            let build_id = found.value.sandbox.as_ref().and_then(|it| it.labels.get(BUILD_LABEL));
            if !build_id.is_some_and(|id| held.contains(id)) {
                self.discard(found.value.id(), &found.value.node_id).await?;
            }
        }
        Ok(())
    }
}
