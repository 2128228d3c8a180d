//! `lease`.

use anyhow::Result;
use clap::Subcommand;
use coppice_client::Client;

use crate::{output::Format, text};

#[derive(Subcommand)]
pub enum Lease {
    /// List your leases
    Ls {
        /// Print ids only
        #[arg(short, long)]
        quiet: bool,
    },
    /// End leases, and delete their sandboxes and checkpoints
    Release {
        /// Ids or names
        #[arg(required = true, value_name = "LEASE")]
        leases: Vec<String>,
    },
}

impl Lease {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let all = client.list_leases().await?;
        match self {
            Self::Ls { quiet } => {
                let heading = ["ID", "NAME", "STATE", "HOLDER", "TTL", "GRACE", "CREATED"];
                format.table(quiet, heading, all, |lease| {
                    [
                        lease.id,
                        text::or_dash(lease.name),
                        if lease.in_grace { "in-grace" } else { "held" }.into(),
                        lease.generation.to_string(),
                        text::span(lease.ttl),
                        text::span(lease.grace),
                        text::when(lease.created_at),
                    ]
                })
            }
            Self::Release { leases } => {
                let release = async |given: &str| {
                    let named = all.iter().find(|lease| lease.name == given && !given.is_empty());
                    client.release_lease(named.map_or(given, |lease| &lease.id)).await
                };
                format.each(&leases, release).await
            }
        }
    }
}
