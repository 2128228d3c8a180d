use std::{
    fmt, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use coppice_proto::Reason;
use etcd_client::{Certificate, ConnectOptions, Identity, TlsOptions};
use serde::Deserialize;
use tonic::Result;

const HTTPS: &str = "https://";

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// URLs of members of one etcd cluster: all `http://`, or all `https://`.
    pub endpoints: Vec<String>,
    /// Starts every key, so that installations can share an etcd.
    pub prefix: String,
    /// A PEM file of the CAs to trust. Unset: the system's.
    pub ca: Option<PathBuf>,
    /// PEM files that identify this client. Like `ca`, they are read for each new connection.
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub user: Option<String>,
    pub password: Option<String>,
    /// How much of etcd's history to keep. Zero: something else compacts it.
    pub history_seconds: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            endpoints: vec!["http://127.0.0.1:2379".into()],
            prefix: "coppice/".into(),
            ca: None,
            cert: None,
            key: None,
            user: None,
            password: None,
            history_seconds: 300,
        }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Config");
        fields.field("endpoints", &self.endpoints).field("prefix", &self.prefix);
        fields.field("user", &self.user).finish_non_exhaustive()
    }
}

impl Config {
    pub(crate) fn options(&self) -> Result<ConnectOptions> {
        let invalid = |complaint: &str| Err(Reason::InvalidArgument.error(complaint));
        let all = |scheme| self.endpoints.iter().all(|url| url.starts_with(scheme));
        if self.endpoints.is_empty() || !(all("http://") || all(HTTPS)) {
            return invalid("etcd.endpoints needs URLs that are all http:// or all https://");
        }
        // A member that is cut off from the others then refuses, and does not go quiet.
        let options = ConnectOptions::new().with_require_leader(true);
        let options = options.with_tcp_keepalive(Duration::from_secs(30));
        let options = match (&self.user, &self.password) {
            (Some(user), Some(password)) => {
                options.with_user(user, password).with_auto_token_refresh(true)
            }
            (None, None) => options,
            _ => return invalid("etcd.user and etcd.password go together"),
        };
        if !all(HTTPS) {
            return match (&self.ca, &self.cert, &self.key) {
                (None, None, None) => Ok(options),
                _ => invalid("etcd.ca, etcd.cert and etcd.key need https:// endpoints"),
            };
        }
        let tls = match &self.ca {
            Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(ca)?)),
            None => TlsOptions::new().with_native_roots(),
        };
        Ok(options.with_tls(match (&self.cert, &self.key) {
            (Some(cert), Some(key)) => tls.identity(Identity::from_pem(read(cert)?, read(key)?)),
            (None, None) => tls,
            _ => return invalid("etcd.cert and etcd.key go together"),
        }))
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |error| format!("reading {} for etcd: {error}", path.display());
    fs::read(path).map_err(|error| Reason::InvalidArgument.error(unreadable(error)))
}
