//! One version of a role's files, checked and ready for rustls.

use std::{sync::Arc, time::Duration};

use coppice_proto::Role;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::{Resumption, verify_server_name},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{ParsedCertificate, WebPkiClientVerifier, danger::ClientCertVerifier},
    version::TLS13,
};
use tower::BoxError;

use crate::{
    Error,
    error::in_file,
    files::{Files, Pem},
};

const HTTP2: &[u8] = b"h2";

pub struct Credentials {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
    verifier: Arc<dyn ClientCertVerifier>,
    chain: Vec<CertificateDer<'static>>,
}

impl Credentials {
    /// Refuses files that peers would refuse.
    pub fn new(files: &Files, role: Role) -> Result<Self, Error> {
        let (provider, roots) = (provider(), Arc::new(roots(&files.authorities)?));
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let verifier = verifier.build().map_err(in_file(&files.authorities.path))?;
        let chain = certificates(&files.chain)?;
        // The parser's message may quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(files.key.text.as_bytes())
            .map_err(|_| in_file(&files.key.path)("it holds no whole PEM private key"))?;

        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier.clone())
            .with_single_cert(chain.clone(), key.clone_key())
            .map_err(in_file(&files.key.path))?;
        server.alpn_protocols = vec![HTTP2.into()];
        // A resumed session would skip the check of certificates.
        server.send_tls13_tickets = 0;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain.clone(), key)?;
        client.alpn_protocols = vec![HTTP2.into()];
        client.resumption = Resumption::disabled();

        let own = Self { client: client.into(), server: server.into(), verifier, chain };
        match own.role_of(&own.chain).map_err(in_file(&files.chain.path))? {
            named if named == role => Ok(own),
            named => Err(in_file(&files.chain.path)(format!("it is a {}'s", named.name()))),
        }
    }

    /// The role that a chain proves now.
    pub fn role_of(&self, chain: &[CertificateDer<'_>]) -> Result<Role, BoxError> {
        let leaf = self.verify(chain, UnixTime::now())?;
        let named = |role: &Role| verify_server_name(&leaf, &server_name(*role)).is_ok();
        match Role::ALL.into_iter().filter(named).collect::<Vec<_>>()[..] {
            [role] => Ok(role),
            _ => Err("the certificate does not name exactly one role".into()),
        }
    }

    pub fn expires_within(&self, span: Duration) -> bool {
        let then = Duration::from_secs(UnixTime::now().as_secs()) + span;
        self.verify(&self.chain, UnixTime::since_unix_epoch(then)).is_err()
    }

    fn verify<'a>(
        &self,
        chain: &'a [CertificateDer<'_>],
        at: UnixTime,
    ) -> Result<ParsedCertificate<'a>, BoxError> {
        let (leaf, intermediates) = chain.split_first().ok_or("there is no certificate")?;
        self.verifier.verify_client_cert(leaf, intermediates, at)?;
        Ok(leaf.try_into()?)
    }
}

/// A certificate names its role by this DNS name, which is never looked up.
pub fn dns_name(role: Role) -> String {
    format!("{}.coppice.internal", role.name())
}

pub fn server_name(role: Role) -> ServerName<'static> {
    dns_name(role).try_into().expect("a role's name is a DNS label")
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is slow to build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn roots(bundle: &Pem) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(bundle)? {
        roots.add(certificate).map_err(in_file(&bundle.path))?;
    }
    Ok(roots)
}

fn certificates(file: &Pem) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(file.text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(in_file(&file.path)("it is not a list of whole PEM certificates")),
    }
}
