use std::{sync::Arc, time::SystemTime};

use coppice_events::Feed;
use coppice_proto::{OrInternal, Reason, Replies, v1::Event};
use futures::{StreamExt, stream};
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::timeout,
};

use crate::{
    Config, Error,
    client::{self, PATIENCE},
    live,
    recent::{self, Recent},
    replay::Replay,
    topic::Offsets,
};

/// Each has a consumer, with its threads and connections.
const MAX_REPLAYS: usize = 4;
const REPLAY_BUFFER: usize = 128;

/// The topic's events, for any number of watchers.
#[derive(Clone)]
pub struct KafkaFeed {
    config: Config,
    recent: watch::Receiver<Recent>,
    replays: Arc<Semaphore>,
}

impl KafkaFeed {
    /// Does not wait for Kafka.
    pub fn new(config: &Config) -> Result<Self, Error> {
        config.check()?;
        let (sender, recent) = watch::channel(Recent::default());
        let followed = config.clone();
        client::spawn(move || live::follow(&followed, &sender))?;
        Ok(Self { config: config.clone(), recent, replays: Arc::new(Semaphore::new(MAX_REPLAYS)) })
    }

    async fn replay(&self, since: SystemTime, ends: Offsets) -> tonic::Result<Replies<Event>> {
        let Ok(Ok(turn)) = timeout(PATIENCE, self.replays.clone().acquire_owned()).await else {
            return Err(Reason::Unavailable.error("too many watchers are reading past events"));
        };
        let (watcher, mut events) = mpsc::channel(REPLAY_BUFFER);
        let replay = Replay { config: self.config.clone(), since, ends, watcher };
        let work = move || {
            replay.run();
            drop(turn);
        };
        client::spawn(work).or_internal("reading past events")?;
        Ok(stream::poll_fn(move |context| events.poll_recv(context)).boxed())
    }
}

#[async_trait::async_trait]
impl Feed for KafkaFeed {
    async fn watch(&self, since: Option<SystemTime>) -> tonic::Result<Replies<Event>> {
        let mut recent = self.recent.clone();
        // Until the consumer knows its offsets, nothing can be promised.
        let connected = recent.wait_for(|recent| !recent.offsets.is_empty());
        let (position, ends) = match timeout(PATIENCE, connected).await {
            Ok(Ok(recent)) => (recent.end(), recent.offsets.clone()),
            _ => return Err(Reason::Unavailable.error("Kafka has not answered this gateway yet")),
        };
        let live = stream::unfold((recent, position), |(mut recent, mut position)| async move {
            let value = recent.wait_for(|it| position < it.end()).await.ok()?.take(&mut position);
            Some((Ok(recent::decode(&value)), (recent, position)))
        });
        Ok(match since {
            Some(since) => self.replay(since, ends).await?.chain(live).boxed(),
            None => live.boxed(),
        })
    }
}
