//! Removes the layers that no record names. Every instance does so, and none takes a lock.
//!
//! A layer is stored only after a record names it, and a record can name only layers that are new
//! or that another record still names. So a layer that was once named or stored, and is unnamed at
//! a later revision, is unnamed for good.

use std::{collections::HashMap, sync::Arc, time::Duration};

use coppice_records::{Guard, Transaction, keys};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};
use tonic::Result;

use crate::{Layers, marker};

const INTERVAL: Duration = Duration::from_millis(500);
const AFTER_FAILURE: Duration = Duration::from_secs(2);
/// Listing finds only what was left when no instance was looking.
const LIST_EVERY: Duration = Duration::from_secs(15 * 60);
const ABANDONED_AFTER: Duration = Duration::from_secs(60 * 60);
const BATCH: usize = 1024;
const REMOVALS: usize = 16;

pub async fn run(layers: Arc<Layers>) {
    let collect = async {
        loop {
            match layers.collect().await {
                Ok(BATCH) => {}
                Ok(_) => sleep(INTERVAL).await,
                Err(error) => complain("collecting layers", &error).await,
            }
        }
    };
    let list = async {
        loop {
            let (blind_at, began) = (layers.references.blind_at(), Instant::now());
            if let Err(error) = layers.find_strays().await {
                complain("listing layers", &error).await;
                continue;
            }
            if let Err(error) = layers.bucket.drop_abandoned(ABANDONED_AFTER).await {
                complain("dropping abandoned uploads", &error).await;
            }
            // However often the counts fall behind, listing takes a tenth of the time at most.
            let rest = began.elapsed() * 10;
            while began.elapsed() < rest
                || layers.references.blind_at() == blind_at && began.elapsed() < LIST_EVERY
            {
                sleep(INTERVAL).await;
            }
        }
    };
    tokio::join!(collect, list);
}

async fn complain(doing: &str, error: &tonic::Status) {
    tracing::warn!("{doing}: {}", error.message());
    sleep(AFTER_FAILURE).await;
}

impl Layers {
    /// Records that were wiped or swapped under a running instance name nothing, and prove nothing.
    pub async fn garbage_among(&self, layers: Vec<String>) -> Result<Vec<String>> {
        let unnamed = self.references.unnamed(layers).await?;
        if !unnamed.is_empty() {
            marker::must_match(&self.records, &self.owner).await?;
        }
        Ok(unnamed)
    }

    /// Returns how many suspects it removed.
    async fn collect(&self) -> Result<usize> {
        // A pull may name a foreign layer again, and then writes its record too. So that record's
        // revision is taken before the layer is found unnamed.
        let suspects = self.references.suspects(BATCH).into_iter().map(|(id, since)| {
            let foreign = self.foreign.get(&keys::foreign_layer(&id)).map(|it| it.revision);
            (id, (since, foreign))
        });
        let suspects: &HashMap<_, _> = &suspects.collect();
        let garbage = self.garbage_among(suspects.keys().cloned().collect()).await?;
        let count = garbage.len();
        let remove = |id: String| async move {
            let (since, foreign) = suspects[&id];
            if foreign.is_some() {
                let key = keys::foreign_layer(&id);
                let removal = Transaction::new().when(Guard::at(&key, foreign)).remove(&key);
                self.records.commit(removal).await?;
            } else {
                self.bucket.remove(&id).await?;
            }
            self.references.dismiss(&id, since);
            metrics::counter!("coppice_layers_collected_total").increment(1);
            Ok(())
        };
        let removals = stream::iter(garbage).map(remove).buffer_unordered(REMOVALS);
        let outcomes: Vec<Result<()>> = removals.collect().await;
        outcomes.into_iter().collect::<Result<()>>().map(|()| count)
    }

    async fn find_strays(&self) -> Result<()> {
        self.foreign.values().iter().for_each(|it| self.references.suspect(&it.value.layer_id));
        let mut stored = self.bucket.list();
        while let Some(id) = stored.try_next().await? {
            self.references.suspect(&id);
        }
        Ok(())
    }
}
