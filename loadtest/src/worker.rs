//! Measures groups of rows on one server, and tells the driver in lines of JSON.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use coppice_bench::report::Platform;
use coppice_client::{Client, Sandbox, time, v1};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use crate::{host::Server, options::Settings, reference::References, rows::Group};

pub const GUEST_MIB: u32 = 1024;
const MOST_ROUNDS: usize = 1000;
/// How long another's server gets to finish its background work.
const REST: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub groups: Vec<Group>,
    pub settings: Settings,
    pub owns_server: bool,
    pub in_rig: bool,
    /// In earlier lives of the rig, by each round's first series.
    pub rounds_done: BTreeMap<String, usize>,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Platform(Platform),
    /// Samples that were taken by turns, each with its series.
    Round(Vec<(String, f64)>),
    Note(String, String),
    LostGuests(usize),
    Finished(Group, Duration),
    CannotRun(Group, String),
    Failed(Group, String),
}

impl Message {
    fn send(self) {
        println!("{}", serde_json::json!(self));
    }
}

/// Something that a group needs is absent, which is no failure.
#[derive(Debug)]
pub struct CannotRun(pub &'static str);

impl fmt::Display for CannotRun {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0)
    }
}

impl std::error::Error for CannotRun {}

/// What one round costs, and so how many there are.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Cost {
    Slight,
    Moderate,
    High,
    Highest,
}

/// What every measurement needs.
pub struct Bench {
    pub client: Client,
    pub settings: Settings,
    pub in_rig: bool,
    /// On every sandbox of this run, so that none is left behind.
    labels: BTreeMap<String, String>,
    rounds_done: BTreeMap<String, usize>,
    server: Option<Server>,
    references: OnceCell<References>,
}

pub async fn run(job: Job) -> Result<()> {
    let bench = Bench {
        client: Client::from_env().await?,
        settings: job.settings,
        in_rig: job.in_rig,
        labels: [("bench".into(), format!("{}-{}", std::process::id(), time::now()))].into(),
        rounds_done: job.rounds_done,
        server: job.owns_server.then(Server::find).transpose()?,
        references: OnceCell::new(),
    };
    Message::Platform(bench.client.describe().await?.into()).send();
    let measure = async {
        for group in job.groups {
            let began = Instant::now();
            let outcome = bench.profile(group.measure(&bench)).await;
            Message::send(match outcome {
                Ok(()) => Message::Finished(group, began.elapsed()),
                Err(why) if why.is::<CannotRun>() => Message::CannotRun(group, why.to_string()),
                Err(why) => Message::Failed(group, format!("{why:#}")),
            });
            bench.clear().await?;
        }
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = measure => outcome,
        _ = tokio::signal::ctrl_c() => bench.clear().await.and(Err(anyhow!("interrupted"))),
    };
    if let Some(references) = bench.references.into_inner() {
        references.destroy().await;
    }
    outcome
}

impl Bench {
    pub fn server(&self) -> Result<&Server> {
        Ok(self.server.as_ref().ok_or(CannotRun("it needs a server of the benchmark's own"))?)
    }

    async fn profile(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let Some(server) = self.server.as_ref().filter(|_| self.settings.profile) else {
            return work.await;
        };
        let before = server.metrics().await?;
        work.await?;
        for line in server.metrics().await?.profile_since(&before) {
            println!("    {line}");
        }
        Ok(())
    }

    pub async fn references(&self) -> Result<&References> {
        self.server()?;
        self.references.get_or_try_init(|| References::start(self)).await
    }

    pub async fn create_from(&self, template: &str) -> Result<Sandbox> {
        let request = v1::CreateRequest {
            template: template.into(),
            resources: Some(v1::Resources { cpus: 1, memory_mib: GUEST_MIB, disk_mib: 0 }),
            options: Some(v1::SandboxOptions { labels: self.labels.clone(), ..<_>::default() }),
            ..<_>::default()
        };
        Ok(self.client.create_with(request).await?)
    }

    pub async fn create(&self) -> Result<Sandbox> {
        self.create_from("base").await
    }

    /// A sandbox that is ready for the workload's steps.
    pub async fn create_for_work(&self) -> Result<Sandbox> {
        let sandbox = self.create().await?;
        self.settings.workload.install(&sandbox).await?;
        Ok(sandbox)
    }

    /// Deletes every sandbox of this run.
    pub async fn clear(&self) -> Result<()> {
        Ok(self.client.delete_labelled(self.labels.clone()).await.map(drop)?)
    }

    /// Lets background work finish, such as refilling pools, so that it slows no reference.
    pub async fn settle(&self) {
        match &self.server {
            Some(server) => server.settle().await,
            None => tokio::time::sleep(REST).await,
        }
    }

    pub fn rounds_left(&self, first_series: &str, cost: Cost) -> usize {
        let rounds = usize::from(self.settings.rounds);
        let wanted = match cost {
            Cost::Slight | Cost::Moderate => rounds,
            Cost::High => rounds.div_ceil(3),
            Cost::Highest => rounds.div_ceil(5),
        };
        wanted.saturating_sub(self.rounds_done.get(first_series).copied().unwrap_or(0))
    }

    /// A round gives one sample of each series, which therefore see the same conditions.
    pub async fn sample<const N: usize>(
        &self,
        series: [&str; N],
        cost: Cost,
        mut round: impl AsyncFnMut() -> Result<[f64; N]>,
    ) -> Result<()> {
        let fewest = self.rounds_left(series[0], cost);
        if fewest == 0 {
            return Ok(());
        }
        if cost <= Cost::Moderate {
            round().await?;
        }
        let seconds = if cost == Cost::Slight { self.settings.seconds } else { 0 };
        let until = Instant::now() + Duration::from_secs(seconds);
        for _ in (0..MOST_ROUNDS).take_while(|&done| done < fewest || Instant::now() < until) {
            self.record(series.into_iter().zip(round().await?));
        }
        Ok(())
    }

    pub fn record<'a>(&self, round: impl IntoIterator<Item = (&'a str, f64)>) {
        Message::Round(round.into_iter().map(|(key, value)| (key.into(), value)).collect()).send();
    }

    pub fn report_lost_guests(&self, count: usize) {
        Message::LostGuests(count).send();
    }

    pub fn note(&self, series: &str, note: impl Into<String>) {
        Message::Note(series.into(), note.into()).send();
    }
}
