//! A template build whose every step is in the cache.

use anyhow::Result;
use coppice_client::v1::{self, step::Action};

use crate::{Bench, report::Report, samples::timed};

const STEPS: usize = 5;

pub async fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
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
        Ok(build.follow(drop).await.map(drop)?)
    };
    let measured = async {
        build().await?;
        bench.sampler.take(async || Ok([timed(build()).await?])).await
    };
    let (measured, deleted) = (measured.await, bench.client.delete_template(&name).await);
    let [rebuild] = measured?;
    report.add(&format!("cached rebuild of {STEPS} steps"), &rebuild);
    Ok(deleted?)
}
