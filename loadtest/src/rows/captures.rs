//! Snapshots as their caller sees them.

use std::time::Instant;

use anyhow::Result;
use coppice_bench::{row::Row, samples::milliseconds_since};
use coppice_client::v1;

use crate::{
    worker::{Bench, Cost},
    workload::Shell,
};

pub fn rows() -> Vec<Row> {
    vec![Row::new("snapshot", "snapshot, durable"), Row::new("checkpoint", "snapshot, node-local")]
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let sandbox = &bench.create_for_work().await?;
    for (series, node_local) in [("snapshot", false), ("checkpoint", true)] {
        let round = async || {
            bench.settle().await;
            bench.settings.workload.step(sandbox).await?;
            let began = Instant::now();
            let request = v1::CreateSnapshotRequest { node_local, ..<_>::default() };
            let snapshot = sandbox.snapshot_with(request).await?;
            let took = sandbox.first_command().await.map(|()| milliseconds_since(began));
            bench.client.delete_snapshot(&snapshot.id).await?;
            Ok([took?])
        };
        bench.sample([series], Cost::Moderate, round).await?;
    }
    Ok(())
}
