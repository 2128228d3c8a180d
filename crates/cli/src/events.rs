//! `events`.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::Args;
use coppice_client::{Client, time, v1};
use futures::TryStreamExt;

use crate::{
    arguments::Labelled,
    output::{Format, to_json},
    text,
};

#[derive(Args)]
pub struct Events {
    /// Only this sandbox's
    sandbox: Option<String>,
    #[command(flatten)]
    labels: Labelled,
    /// Begin with those still kept from this long ago, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
}

impl Events {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let before = |ago: Duration| {
            SystemTime::now() - ago.min(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
        };
        let filter = v1::WatchEventsRequest {
            sandbox_id: self.sandbox.unwrap_or_default(),
            labels: self.labels.into(),
            since: self.since.map(|ago| before(ago).into()),
        };
        let mut events = client.watch(filter).await?;
        while let Some(event) = events.try_next().await? {
            format.either(to_json(&event), line(&event))?;
        }
        Ok(())
    }
}

fn line(event: &v1::Event) -> String {
    let at = humantime::format_rfc3339_millis(time::system(event.at));
    let kind = text::variant(event.kind().as_str_name(), "EVENT_KIND_");
    let detail = match event.kind() {
        v1::EventKind::Ended => text::variant(event.end_cause().as_str_name(), "END_CAUSE_"),
        v1::EventKind::Gap if event.missed > 0 => format!("{} missed", event.missed),
        v1::EventKind::Created if !event.parent_id.is_empty() => {
            format!("from {}", event.parent_id)
        }
        _ => event.snapshot_id.clone(),
    };
    let (id, labels) = (text::or_dash(&event.sandbox_id), text::labels(&event.labels));
    format!("{at}  {id:20}  {kind:14}  {detail:25}  {labels}").trim_end().into()
}
