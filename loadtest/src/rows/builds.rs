//! A template build whose every step is in the cache.

use anyhow::Result;
use coppice_bench::{row::Row, samples::timed};
use coppice_client::v1::{self, step::Action};

use crate::worker::{Bench, Cost};

const STEPS: usize = 5;

pub fn rows() -> Vec<Row> {
    vec![Row::new("rebuild", format!("cached rebuild of {STEPS} steps"))]
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let name = format!("bench-{}", std::process::id());
    let step = |number| {
        let run = v1::RunStep { script: format!("echo {number} >> steps"), ..<_>::default() };
        v1::Step { action: Some(Action::Run(run)), force: false }
    };
    let recipe = v1::Recipe { steps: (0..STEPS).map(step).collect(), ..<_>::default() };
    let build = async || {
        let request = v1::CreateBuildRequest { name: name.clone(), ..<_>::default() };
        let build = bench.client.create_build(request).await?;
        build.start(recipe.clone()).await?;
        build.follow(drop).await
    };
    let measured = async {
        build().await?;
        bench.settle().await;
        bench.sample(["rebuild"], Cost::Slight, async || Ok([timed(build()).await?])).await
    };
    let (measured, deleted) = (measured.await, bench.client.delete_template(&name).await);
    measured?;
    Ok(deleted?)
}
