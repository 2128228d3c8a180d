use std::{fmt, path::PathBuf, time::Duration};

use aws_sdk_s3::{
    Client,
    config::{
        BehaviorVersion, Credentials, Region, RequestChecksumCalculation,
        ResponseChecksumValidation, StalledStreamProtectionConfig, retry::RetryConfig,
        timeout::TimeoutConfig,
    },
};
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore, rustls_provider::CryptoMode};
use coppice_proto::Reason;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::Deserialize;
use tonic::{Result, Status};

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Unset: Amazon's, for the region.
    pub endpoint: Option<String>,
    pub region: String,
    pub bucket: String,
    /// A folder in the bucket, so that clusters can share one.
    pub prefix: String,
    /// Name the bucket in the path and not in the host. Unset: whenever there is an endpoint.
    pub path_style: Option<bool>,
    /// A PEM file of the CAs to trust in place of the system's.
    pub ca: Option<PathBuf>,
    pub access_key_id: String,
    pub secret_access_key: String,
    /// For each of a request's three tries. One that carries data gets longer.
    pub timeout_seconds: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            endpoint: None,
            region: "us-east-1".into(),
            bucket: String::new(),
            prefix: String::new(),
            path_style: None,
            ca: None,
            access_key_id: String::new(),
            secret_access_key: String::new(),
            timeout_seconds: 10,
        }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Config");
        fields.field("endpoint", &self.endpoint).field("region", &self.region);
        fields.field("bucket", &self.bucket).field("prefix", &self.prefix).finish_non_exhaustive()
    }
}

impl Config {
    /// Nothing comes from the environment, from `~/.aws` or from the instance metadata service.
    pub(crate) fn client(&self) -> Result<Client> {
        self.check()?;
        let Self { access_key_id, secret_access_key, .. } = self;
        let http = aws_smithy_http_client::Builder::new()
            .tls_provider(Provider::Rustls(CryptoMode::Ring))
            .tls_context(self.tls()?)
            .build_https();
        let mut config = aws_sdk_s3::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .http_client(http)
            .region(Region::new(self.region.clone()))
            .credentials_provider(Credentials::new(
                access_key_id,
                secret_access_key,
                None,
                None,
                "coppice",
            ))
            .force_path_style(self.path_style.unwrap_or(self.endpoint.is_some()))
            .retry_config(RetryConfig::standard().with_initial_backoff(Duration::from_millis(200)))
            .timeout_config(within(self.timeout()))
            // It cannot tell a slow server from a slow reader. snapshotd watches for stalls itself.
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            // Not every server knows them. The signature covers an upload, and layers carry their own.
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        config.set_endpoint_url(self.endpoint.clone());
        Ok(Client::from_conf(config.build()))
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.into())
    }

    fn check(&self) -> Result<()> {
        for (key, value) in [
            ("bucket", &self.bucket),
            ("region", &self.region),
            ("access_key_id", &self.access_key_id),
            ("secret_access_key", &self.secret_access_key),
        ] {
            if value.is_empty() {
                return Err(invalid(key, "is not set"));
            }
        }
        let is_url =
            |it: &String| ["http://", "https://"].iter().any(|start| it.starts_with(start));
        if !self.endpoint.iter().all(is_url) {
            return Err(invalid("endpoint", "must begin with https:// or http://"));
        }
        if self.timeout_seconds == 0 {
            return Err(invalid("timeout_seconds", "must be at least 1"));
        }
        Ok(())
    }

    fn tls(&self) -> Result<TlsContext> {
        let mut trust = TrustStore::default();
        if let Some(path) = &self.ca {
            let refuse =
                |why: &dyn fmt::Display| invalid("ca", format!("{}: {why}", path.display()));
            let pem = std::fs::read(path).map_err(|error| refuse(&error))?;
            // The SDK panics at a bad certificate.
            let mut roots = rustls::RootCertStore::empty();
            for certificate in CertificateDer::pem_slice_iter(&pem) {
                let certificate = certificate.map_err(|error| refuse(&error))?;
                roots.add(certificate).map_err(|error| refuse(&error))?;
            }
            if roots.is_empty() {
                return Err(refuse(&"it holds no certificate"));
            }
            trust = TrustStore::empty().with_pem_certificate(pem);
        }
        TlsContext::builder().with_trust_store(trust).build().map_err(|error| invalid("ca", error))
    }
}

pub(crate) fn within(limit: Duration) -> TimeoutConfig {
    TimeoutConfig::builder().operation_attempt_timeout(limit).build()
}

fn invalid(key: &str, why: impl fmt::Display) -> Status {
    Reason::InvalidArgument.error(format!("s3.{key} {why}"))
}
