//! The TLS listener's certificate: the operator's, or one signed at start by a local CA.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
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
}

fn in_file<E: ToString>(path: &Path) -> impl Fn(E) -> TlsError {
    move |cause| TlsError::File { path: path.into(), cause: cause.to_string() }
}

/// Also returns the local CA's certificate file, if it is in use.
pub fn acceptor(
    config: &Config,
    state_dir: &Path,
) -> Result<(TlsAcceptor, Option<PathBuf>), TlsError> {
    let (identity, ca) = match config.e2b_tls_cert.as_ref().zip(config.e2b_tls_key.as_ref()) {
        Some((chain, key)) => (load(chain, key)?, None),
        None => {
            let domain = &config.e2b_domain.name;
            let (issuer, file) = local_ca(domain, &state_dir.join("tls"))?;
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
fn local_ca(
    domain: &str,
    directory: &Path,
) -> Result<(Issuer<'static, KeyPair>, PathBuf), TlsError> {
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

    let directory = std::path::absolute(directory).map_err(in_file(directory))?;
    let [certificate_file, key_file] =
        ["pem", "key"].map(|end| directory.join(format!("{domain}.ca.{end}")));
    // The certificate is written last, so a start that was cut short begins again.
    if !certificate_file.exists() {
        let key = KeyPair::generate()?;
        fs::create_dir_all(&directory).map_err(in_file(&directory))?;
        store(&key_file, &key.serialize_pem(), 0o600).map_err(in_file(&key_file))?;
        let certificate = params.self_signed(&key)?.pem();
        store(&certificate_file, &certificate, 0o644).map_err(in_file(&certificate_file))?;
    }
    let key = fs::read_to_string(&key_file).map_err(in_file(&key_file))?;
    let key = KeyPair::from_pem(&key).map_err(in_file(&key_file))?;
    Ok((Issuer::new(params, key), certificate_file))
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

fn store(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let partial = path.with_extension("partial");
    let _ = fs::remove_file(&partial);
    let mut file = fs::File::options().write(true).create_new(true).mode(mode).open(&partial)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(partial, path)
}

#[cfg(test)]
mod tests {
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

    #[tokio::test]
    async fn a_client_that_trusted_the_local_ca_still_does_after_a_restart() {
        let state = tempfile::tempdir().unwrap();
        let trusted = state.path().join("trusted.pem");
        fs::copy(acceptor(&config(), state.path()).unwrap().1.unwrap(), &trusted).unwrap();
        let (restarted, _) = acceptor(&config(), state.path()).unwrap();
        handshake(restarted, &trusted, "80-abc.coppice.localhost").await.unwrap();
    }

    #[tokio::test]
    async fn the_local_ca_cannot_vouch_for_another_domain() {
        let state = tempfile::tempdir().unwrap();
        let (issuer, trusted) = local_ca("coppice.localhost", state.path()).unwrap();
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
        let error = acceptor(&config, state.path()).err().unwrap();
        assert!(error.to_string().contains("key.pem"), "{error}");

        fs::write(&key, own.signing_key.serialize_pem()).unwrap();
        let (server, local_ca) = acceptor(&config, state.path()).unwrap();
        assert_eq!(local_ca, None);
        handshake(server, &chain, "api.own.test").await.unwrap();
    }
}
