//! The TLS listener's certificate: the operator's, or one signed at start by a local CA, which all
//! gateways share through the records.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::{
    ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio_rustls::TlsAcceptor;

use crate::Config;

pub const HTTP2: &[u8] = b"h2";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Apple's clients refuse a server certificate that lasts over 825 days.
const LEAF_DAYS: u32 = 800;

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot use {path}: {cause}")]
    File { path: PathBuf, cause: String },
    #[error("cannot make a certificate: {0}")]
    Generate(#[from] rcgen::Error),
    #[error("the TLS certificate and key are unusable: {0}")]
    Unusable(#[from] rustls::Error),
    #[error("cannot read the local CA from the records: {}", .0.message())]
    Records(#[from] tonic::Status),
}

fn in_file<E: ToString>(path: &Path) -> impl Fn(E) -> TlsError {
    move |cause| TlsError::File { path: path.into(), cause: cause.to_string() }
}

/// Also returns the local CA's certificate file, if it is in use. `agree` is `Gateway::setting`.
pub async fn acceptor<F: Future<Output = tonic::Result<Vec<u8>>>>(
    config: &Config,
    state_dir: &Path,
    agree: impl FnOnce(String, Vec<u8>) -> F,
) -> Result<(TlsAcceptor, Option<PathBuf>), TlsError> {
    let (identity, ca) = match config.e2b_tls_cert.as_ref().zip(config.e2b_tls_key.as_ref()) {
        Some((chain, key)) => (load(chain, key)?, None),
        None => {
            let domain = &config.e2b_domain.name;
            let pems = agree(format!("e2b-ca/{domain}"), new_ca(domain)?.into_bytes()).await?;
            let (issuer, file) = local_ca(domain, &String::from_utf8_lossy(&pems), state_dir)?;
            (sign(domain, &issuer)?, Some(file))
        }
    };
    Ok((serving(identity)?, ca))
}

fn serving((chain, key): Identity) -> Result<TlsAcceptor, rustls::Error> {
    let mut server = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    server.alpn_protocols = vec![HTTP2.into(), b"http/1.1".into()];
    Ok(Arc::new(server).into())
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is slow to build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn load(chain: &Path, key: &Path) -> Result<Identity, TlsError> {
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
    Ok((
        certificates.map_err(in_file(chain))?,
        PrivateKeyDer::from_pem_file(key).map_err(in_file(key))?,
    ))
}

/// People add this CA to their trust stores, so it can vouch only for the domain and loopback.
fn ca_params(domain: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Coppice local CA");
    params.distinguished_name.push(DnType::OrganizationName, domain);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params.name_constraints = Some(NameConstraints {
        permitted_subtrees: vec![
            GeneralSubtree::DnsName(domain.into()),
            GeneralSubtree::DnsName("localhost".into()),
            GeneralSubtree::IpAddress(CidrSubnet::from_v4_prefix([127, 0, 0, 1], 32)),
        ],
        excluded_subtrees: vec![],
    });
    params
}

/// Its certificate, then its key.
fn new_ca(domain: &str) -> Result<String, TlsError> {
    let key = KeyPair::generate()?;
    Ok(ca_params(domain).self_signed(&key)?.pem() + &key.serialize_pem())
}

/// Writes the certificate out for clients to trust.
fn local_ca(
    domain: &str,
    pems: &str,
    state_dir: &Path,
) -> Result<(Issuer<'static, KeyPair>, PathBuf), TlsError> {
    let (certificate, key) = pems.split_at(pems.rfind("-----BEGIN").unwrap_or_default());
    let issuer = Issuer::new(ca_params(domain), KeyPair::from_pem(key)?);
    let directory = std::path::absolute(state_dir.join("tls")).map_err(in_file(state_dir))?;
    let file = directory.join(format!("{domain}.ca.pem"));
    if !fs::read(&file).is_ok_and(|written| written == certificate.as_bytes()) {
        fs::create_dir_all(&directory).map_err(in_file(&directory))?;
        fs::write(&file, certificate).map_err(in_file(&file))?;
    }
    Ok((issuer, file))
}

fn sign(domain: &str, issuer: &Issuer<'_, KeyPair>) -> Result<Identity, TlsError> {
    let names = [format!("*.{domain}"), domain.into(), "localhost".into(), "127.0.0.1".into()];
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, "Coppice gateway");
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = params.not_before + DAY * LEAF_DAYS;
    let key = KeyPair::generate()?;
    let certificate = params.signed_by(&key, issuer)?;
    Ok((vec![certificate.into()], PrivateKeyDer::Pkcs8(key.serialize_der().into())))
}

#[cfg(test)]
mod tests {
    use std::{io, sync::OnceLock};

    use clap::Parser;
    use rustls::{ClientConfig, RootCertStore};
    use tokio_rustls::TlsConnector;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        config: Config,
    }

    async fn handshake(server: TlsAcceptor, trusted: &Path, name: &'static str) -> io::Result<()> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(trusted).unwrap()).unwrap();
        let client = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let (near, far) = tokio::io::duplex(1 << 16);
        let connect = TlsConnector::from(Arc::new(client)).connect(name.try_into().unwrap(), near);
        tokio::join!(connect, server.accept(far)).0.map(drop)
    }

    fn config() -> Config {
        Flags::parse_from(["test"]).config
    }

    async fn acceptor(
        config: &Config,
        state_dir: &Path,
    ) -> Result<(TlsAcceptor, Option<PathBuf>), TlsError> {
        static AGREED: OnceLock<Vec<u8>> = OnceLock::new();
        let agree = |_, proposal| async { Ok(AGREED.get_or_init(|| proposal).clone()) };
        super::acceptor(config, state_dir, agree).await
    }

    #[tokio::test]
    async fn a_client_that_trusts_one_gateways_local_ca_trusts_every_gateway() {
        let [one, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let trusted = acceptor(&config(), one.path()).await.unwrap().1.unwrap();
        assert!(!fs::read_to_string(&trusted).unwrap().contains("PRIVATE"));
        let (server, _) = acceptor(&config(), other.path()).await.unwrap();
        handshake(server, &trusted, "80-abc.coppice.localhost").await.unwrap();
    }

    #[tokio::test]
    async fn the_local_ca_cannot_vouch_for_another_domain() {
        let state = tempfile::tempdir().unwrap();
        let pems = new_ca("coppice.localhost").unwrap();
        let (issuer, trusted) = local_ca("coppice.localhost", &pems, state.path()).unwrap();
        let server = serving(sign("other.test", &issuer).unwrap()).unwrap();
        assert!(handshake(server, &trusted, "a.other.test").await.is_err());
    }

    #[tokio::test]
    async fn the_operators_certificate_is_served_and_a_missing_file_is_named() {
        let state = tempfile::tempdir().unwrap();
        let [chain, key] = ["chain.pem", "key.pem"].map(|name| state.path().join(name));
        let config = Config {
            e2b_tls_cert: Some(chain.clone()),
            e2b_tls_key: Some(key.clone()),
            ..config()
        };
        let own = rcgen::generate_simple_self_signed(["*.own.test".into()]).unwrap();
        fs::write(&chain, own.cert.pem()).unwrap();
        let error = acceptor(&config, state.path()).await.err().unwrap();
        assert!(error.to_string().contains("key.pem"), "{error}");

        fs::write(&key, own.signing_key.serialize_pem()).unwrap();
        let (server, local_ca) = acceptor(&config, state.path()).await.unwrap();
        assert_eq!(local_ca, None);
        handshake(server, &chain, "api.own.test").await.unwrap();
    }
}
