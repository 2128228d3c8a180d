//! The listeners that clients use.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use coppice_gateway::Gateway;
use tokio::net::TcpListener;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use crate::client_env::Variables;

pub struct Settings {
    /// Of the gRPC API.
    pub listen: SocketAddr,
    /// Its PEM certificate chain and key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub e2b: coppice_gateway_e2b::Config,
}

pub struct Doors {
    gateway: Gateway,
    listener: TcpListener,
    tls: Option<ServerTlsConfig>,
    e2b: coppice_gateway_e2b::Server,
    url: String,
}

impl Doors {
    pub async fn bind(settings: Settings, data_dir: &Path, gateway: Gateway) -> Result<Self> {
        let Settings { listen, tls, e2b } = settings;
        let tls = tls.map(|(chain, key)| load(&chain, &key)).transpose()?;
        let listener = TcpListener::bind(listen).await;
        let listener = listener.with_context(|| format!("cannot listen on {listen}"))?;
        let e2b = coppice_gateway_e2b::Server::bind(e2b, data_dir, gateway.clone()).await?;
        let mut address = listener.local_addr()?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        Ok(Self { gateway, listener, tls, e2b, url })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// What `client.env` holds besides keys.
    pub fn endpoints(&self) -> Variables {
        [("COPPICE_URL".into(), self.url.clone())].into_iter().chain(self.e2b.endpoints()).collect()
    }

    /// Serves until the future is dropped.
    pub async fn serve(self) -> Result<()> {
        tokio::select! {
            outcome = self.gateway.serve(self.listener, self.tls) => outcome.map_err(|it| anyhow!(it)),
            () = self.e2b.run() => Err(anyhow!("the E2B side stopped")),
        }
    }
}

fn load(chain: &Path, key: &Path) -> Result<ServerTlsConfig> {
    let read = |path: &Path| fs::read(path).with_context(|| format!("reading {}", path.display()));
    let tls = ServerTlsConfig::new().identity(Identity::from_pem(read(chain)?, read(key)?));
    let unusable = || format!("{} and {} are unusable for TLS", chain.display(), key.display());
    Server::builder().tls_config(tls.clone()).with_context(unusable)?;
    Ok(tls)
}
