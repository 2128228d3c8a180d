use anyhow::Result;
use clap::Args;
use coppice_client::{Client, v1};

use crate::{
    output::{Format, to_json},
    text,
};

const EVERYTHING: &str = "0.0.0.0/0";

#[derive(Args)]
pub struct Rules {
    /// An address, CIDR block, domain or *.domain that it may reach. Beats --deny and --offline
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    allow: Vec<String>,
    /// One that it may not reach
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    deny: Vec<String>,
    /// Deny everything, DNS included
    #[arg(long)]
    offline: bool,
}

impl Rules {
    /// `network` with these outbound rules in place of its own, or `None` if none were given.
    pub fn applied_to(mut self, network: v1::Network) -> Option<v1::Network> {
        self.deny.extend(self.offline.then(|| EVERYTHING.into()));
        let given = !self.allow.is_empty() || !self.deny.is_empty();
        given.then_some(v1::Network { allow_out: self.allow, deny_out: self.deny, ..network })
    }
}

#[derive(Args)]
pub struct Network {
    sandbox: String,
    #[command(flatten)]
    rules: Rules,
    /// Go back to the default: the public internet and nothing else
    #[arg(long, conflicts_with = "Rules")]
    reset: bool,
}

impl Network {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let sandbox = client.sandbox(self.sandbox);
        let mut network = sandbox.info().await?.network.unwrap_or_default();
        let open = v1::Network { allow_out: vec![], deny_out: vec![], ..network.clone() };
        let wanted = if self.reset { Some(open) } else { self.rules.applied_to(open) };
        if let Some(wanted) = wanted {
            network = sandbox.set_network(wanted).await?.network.unwrap_or_default();
        }
        if format.json {
            return format.value(to_json(&network));
        }
        for (verdict, rules) in [("allow", &network.allow_out), ("deny ", &network.deny_out)] {
            rules.iter().try_for_each(|rule| text::line(format_args!("{verdict} {rule}")))?;
        }
        if !network.deny_out.iter().any(|rule| rule == EVERYTHING) {
            text::line("otherwise the public internet is open")?;
        }
        Ok(())
    }
}
