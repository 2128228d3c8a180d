//! `pull`.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use coppice_client::{Client, v1};

use crate::{
    arguments::Size,
    output::{Format, to_json},
};

const BETWEEN_REPORTS: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Pull {
    /// Such as python:3.15. The login comes from Docker's config file
    image: String,
    /// Leave booting it to its first sandbox
    #[arg(long)]
    no_boot: bool,
    #[command(flatten, next_help_heading = "Size (default: 1 CPU, 512 MiB, 8 GiB of disk)")]
    size: Size,
}

impl Pull {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let image = Some(coppice_client::image(&self.image)?);
        let request =
            v1::PullRequest { image, resources: Some(self.size.into()), boot: !self.no_boot };
        let (mut reported, mut finished) = (None::<Instant>, false);
        let report = |progress: v1::PullProgress| {
            let v1::PullProgress { done_bytes, total_bytes, layers, reused_layers } = progress;
            let due = reported.is_none_or(|at| at.elapsed() >= BETWEEN_REPORTS);
            if finished || !(due || done_bytes == total_bytes) {
                return;
            }
            (reported, finished) = (Some(Instant::now()), done_bytes == total_bytes);
            let [done, total] = [done_bytes, total_bytes].map(|it| it as f64 / f64::from(1 << 20));
            format.remark(format_args!(
                "{done:.1} of {total:.1} MiB; {reused_layers} of {layers} layers were here"
            ));
        };
        let snapshot = client.pull(request, report).await?;
        format.either(to_json(&snapshot), &snapshot.id)
    }
}
