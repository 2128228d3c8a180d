//! `quota`.

use anyhow::Result;
use clap::{ArgGroup, Subcommand};
use coppice_client::{Client, v1};

use crate::output::{Format, to_json};

#[derive(Subcommand)]
pub enum Quota {
    /// List quotas
    Ls,
    /// Limit what a tenant's running sandboxes add up to. Other limits stay, and 0 lifts one
    #[command(group(ArgGroup::new("limit").required(true).multiple(true)))]
    Set {
        tenant: String,
        #[arg(long, value_name = "N", group = "limit")]
        sandboxes: Option<u32>,
        #[arg(long, value_name = "N", group = "limit")]
        cpus: Option<u32>,
        #[arg(long, value_name = "MIB", group = "limit")]
        memory_mib: Option<u64>,
    },
    /// Lift all the limits of tenants
    Rm {
        #[arg(required = true, value_name = "TENANT")]
        tenants: Vec<String>,
    },
}

impl Quota {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        match self {
            Self::Ls => {
                let heading = ["TENANT", "SANDBOXES", "CPUS", "MEMORY MIB"];
                let limit = |limit: u64| if limit == 0 { "-".into() } else { limit.to_string() };
                format.table(false, heading, client.list_quotas().await?, |it| {
                    [
                        it.tenant,
                        limit(it.sandboxes.into()),
                        limit(it.cpus.into()),
                        limit(it.memory_mib),
                    ]
                })
            }
            Self::Set { tenant, sandboxes, cpus, memory_mib } => {
                let old = client.list_quotas().await?.into_iter().find(|it| it.tenant == tenant);
                let old = old.unwrap_or_default();
                let quota = v1::Quota {
                    tenant,
                    sandboxes: sandboxes.unwrap_or(old.sandboxes),
                    cpus: cpus.unwrap_or(old.cpus),
                    memory_mib: memory_mib.unwrap_or(old.memory_mib),
                };
                format.value(to_json(&client.set_quota(quota).await?))
            }
            Self::Rm { tenants } => {
                let unlimited =
                    |tenant: &str| v1::Quota { tenant: tenant.into(), ..<_>::default() };
                format
                    .each(&tenants, async |tenant| client.set_quota(unlimited(tenant)).await)
                    .await
            }
        }
    }
}
