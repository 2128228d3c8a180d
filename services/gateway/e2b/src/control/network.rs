//! Network policy, at create and as an update.

use coppice_proto::v1::{Network, SetNetworkRequest};
use http::StatusCode;
use serde::Deserialize;

use super::request::{Api, Id, Options, Others};
use crate::error::{HttpError, Result};

pub const EVERYWHERE: &str = "0.0.0.0/0";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewNetwork {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    #[serde(flatten)]
    others: Others,
}

impl NewNetwork {
    pub fn native(self, allow_internet_access: Option<bool>) -> Result<Network> {
        self.others.refuse("network.")?;
        if self.expose_localhost_ports == Some(false) {
            return Err(HttpError::unsupported("network.exposeLocalhostPorts: false"));
        }
        Ok(Network {
            allow_out: self.allow_out.unwrap_or_default(),
            deny_out: denied(self.deny_out, allow_internet_access),
            private_ports: self.allow_public_traffic == Some(false),
            proxy_host: self.mask_request_host.unwrap_or_default(),
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Update {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

/// Replaces the outbound rules. E2B's update leaves the inbound ones as they are.
pub async fn update(api: Api, Id(id): Id, Options(update): Options<Update>) -> Result<StatusCode> {
    update.others.refuse("")?;
    let network = Network {
        allow_out: update.allow_out.unwrap_or_default(),
        deny_out: denied(update.deny_out, update.allow_internet_access),
        ..api.sandbox(&id).await?.network.unwrap_or_default()
    };
    let request = SetNetworkRequest { sandbox_id: id, network: Some(network) };
    api.sandboxes().set_network(request).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn denied(deny_out: Option<Vec<String>>, allow_internet_access: Option<bool>) -> Vec<String> {
    let mut rules = deny_out.unwrap_or_default();
    if allow_internet_access == Some(false) && !rules.iter().any(|rule| rule == EVERYWHERE) {
        rules.push(EVERYWHERE.into());
    }
    rules
}
