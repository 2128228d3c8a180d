use anyhow::Result;
use clap::Subcommand;
use coppice_client::Client;

use crate::{
    output::{Format, to_json},
    text,
};

#[derive(Subcommand)]
pub enum Key {
    /// Make a key and print its secret, which is never shown again
    Create {
        /// Whose sandboxes it sees. A new name makes a new tenant
        tenant: String,
        /// Let it manage every tenant's keys and import shared templates
        #[arg(long)]
        admin: bool,
    },
    /// List keys
    Ls {
        /// Print ids only
        #[arg(short, long)]
        quiet: bool,
    },
    /// Revoke keys
    Revoke {
        /// As `coppice key ls` shows them
        #[arg(required = true, value_name = "KEY_ID")]
        ids: Vec<String>,
    },
}

impl Key {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        match self {
            Self::Create { tenant, admin } => {
                let created = client.create_key(&tenant, admin).await?;
                let id = created.key.as_ref().map_or("", |key| &key.id);
                format.remark(format_args!("key {id} of {tenant}; its secret is shown only now"));
                format.either(to_json(&created), &created.secret)
            }
            Self::Ls { quiet } => {
                let heading = ["ID", "TENANT", "ROLE", "CREATED"];
                format.table(quiet, heading, client.list_keys().await?, |key| {
                    let role = if key.admin { "admin" } else { "user" };
                    [key.id, key.tenant, role.into(), text::when(key.created_at)]
                })
            }
            Self::Revoke { ids } => format.each(&ids, async |id| client.revoke_key(id).await).await,
        }
    }
}
