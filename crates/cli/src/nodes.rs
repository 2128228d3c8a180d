//! `node`.

use anyhow::Result;
use clap::Subcommand;
use coppice_client::{Client, v1};

use crate::{
    output::{Format, to_json},
    text,
};

#[derive(Subcommand)]
pub enum Node {
    /// List nodes
    Ls {
        /// Print ids only
        #[arg(short, long)]
        quiet: bool,
    },
    /// Place nothing more on a node, and move its sandboxes to others by pause and resume
    Drain {
        node: String,
        /// Let it take sandboxes again
        #[arg(long)]
        undo: bool,
    },
}

impl Node {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        match self {
            Self::Ls { quiet } => {
                let heading =
                    ["ID", "STATE", "RUNNING", "ROOM", "FREE MEMORY", "HYPERVISOR", "DISKS"];
                format.table(quiet, heading, client.describe().await?.nodes, row)
            }
            Self::Drain { node, undo: true } => {
                client.undrain_node(&node).await?;
                format.value(to_json(&v1::DrainNodeResponse::default()))
            }
            Self::Drain { node, undo: false } => {
                let drained = client.drain_node(&node).await?;
                let v1::DrainNodeResponse { moved, asleep } = drained;
                let line = format_args!("moved {moved}; {asleep} found no room and are asleep");
                format.either(to_json(&drained), line)
            }
        }
    }
}

fn row(node: v1::NodeInfo) -> [String; 7] {
    let memory = |mib| text::bytes(u64::from(mib) << 20);
    [
        node.id,
        if node.drained { "drained" } else { "ready" }.into(),
        node.running_sandboxes.to_string(),
        node.room.to_string(),
        format!("{} / {}", memory(node.available_memory_mib), memory(node.memory_mib)),
        format!("{} {}", node.hypervisor, node.hypervisor_version),
        node.disk_front_end,
    ]
}
