//! The task that takes one build from waiting to finished.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use coppice_proto::{
    Reason,
    v1::{CreateBuildRequest, Recipe},
};
use parking_lot::Mutex;
use tokio::{
    sync::{oneshot, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tonic::{Result, Status};

use super::{finish::Product, holds::Hold, log::Log, workshop::Workshop};
use crate::{Caller, Gateway};

/// How long a build waits to be started, beyond the end of its tenant's uploads.
const WAITING_LIMIT: Duration = Duration::from_secs(600);
/// From its turn until it is ready.
pub const TIME_LIMIT: Duration = Duration::from_secs(2 * 3600);

const ROOM_RETRY: Duration = Duration::from_secs(2);
pub const RESTART: &str = "the server restarted, or its gateway was lost";

/// A recipe, with the uploads that it copies from. Registry credentials live only here.
pub type Order = (Recipe, Vec<Hold>);

pub struct Job {
    pub tenant: String,
    /// An administrator created it.
    pub admin: bool,
    pub build_id: String,
    pub request: CreateBuildRequest,
    pub log: watch::Sender<Log>,
    /// Taken by whoever starts the build.
    pub order: Mutex<Option<oneshot::Sender<Order>>>,
    pub finished: CancellationToken,
    cancelled: CancellationToken,
    why_cancelled: OnceLock<String>,
}

impl Job {
    pub fn new(
        Caller { tenant, admin }: Caller,
        build_id: String,
        request: CreateBuildRequest,
    ) -> (Arc<Self>, oneshot::Receiver<Order>) {
        let (order, ordered) = oneshot::channel();
        let job = Self {
            tenant,
            admin,
            build_id,
            request,
            log: watch::Sender::default(),
            order: Mutex::new(Some(order)),
            finished: CancellationToken::new(),
            cancelled: CancellationToken::new(),
            why_cancelled: OnceLock::new(),
        };
        (Arc::new(job), ordered)
    }

    pub fn cancel(&self, why: &str) {
        self.why_cancelled.get_or_init(|| why.into());
        self.cancelled.cancel();
    }

    pub fn note(&self, text: impl AsRef<str>) {
        self.log.send_modify(|log| log.note(text.as_ref()));
    }

    /// Repeats `attempt` whenever its wait for room runs out.
    pub async fn with_room<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let mut told = false;
        loop {
            match attempt().await {
                Err(error) if Reason::of(&error) == Some(Reason::NoCapacity) => {
                    if !std::mem::replace(&mut told, true) {
                        self.note(format!("Waiting for room: {}", error.message()));
                    }
                    tokio::time::sleep(ROOM_RETRY).await;
                }
                outcome => return outcome,
            }
        }
    }

    pub fn enter(&self, stage: &str) {
        self.log.send_modify(|log| log.stage = stage.into());
    }
}

pub fn stopped(why: &str) -> Status {
    Reason::BuildFailed.error(format!("the build was stopped because {why}"))
}

impl Gateway {
    pub(super) async fn work(&self, job: &Arc<Job>, ordered: oneshot::Receiver<Order>) {
        let mut workshop = Workshop::new(self, job);
        let made = job.cancelled.run_until_cancelled(self.make(job, ordered, &mut workshop)).await;
        let why = job.why_cancelled.get().map_or("", String::as_str);
        workshop.close().await;
        let made = match made.unwrap_or_else(|| Err(stopped(why))) {
            // Nobody else can pause its sandbox.
            Err(error) if Reason::of(&error) == Some(Reason::SandboxPaused) => {
                Err(stopped(RESTART))
            }
            made => made,
        };
        self.conclude(job, made).await;
    }

    async fn make(
        &self,
        job: &Job,
        mut ordered: oneshot::Receiver<Order>,
        workshop: &mut Workshop,
    ) -> Result<Product> {
        let (recipe, uploads) = loop {
            match timeout(WAITING_LIMIT, &mut ordered).await {
                Ok(Ok(order)) => break order,
                Err(_) if self.arriving_bytes(&job.tenant).await? > 0 => {}
                _ => return Err(stopped("it was never started")),
            }
        };
        if self.builds.turns.available_permits() == 0 {
            job.note("Waiting for other builds to finish");
        }
        let _turn = self.builds.turns.acquire().await;
        workshop.holds.extend(uploads);
        let too_long = |_| stopped(&format!("it took over {} hours", TIME_LIMIT.as_secs() / 3600));
        timeout(TIME_LIMIT, workshop.follow(recipe)).await.map_err(too_long)?
    }
}
