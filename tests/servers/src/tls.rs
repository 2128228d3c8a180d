use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::Security;

/// A secure server's own CA and what that has signed, as PEM files.
pub struct Tls {
    pub ca: PathBuf,
    pub client_certificate: PathBuf,
    pub client_key: PathBuf,
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
}

impl Tls {
    /// The server's certificate names `ip` and `localhost`. The files have the names MinIO wants.
    pub(crate) fn if_secure(security: Security, directory: &Path, ip: IpAddr) -> Option<Self> {
        if security == Security::Plain {
            return None;
        }
        let write = |name: &str, pem: String| {
            fs::write(directory.join(name), pem).expect("writing a PEM file");
            directory.join(name)
        };
        let named = |name: &str| {
            let mut params = CertificateParams::new([ip.to_string(), "localhost".into()]).unwrap();
            params.distinguished_name.push(DnType::CommonName, name);
            params
        };
        let mut authority = named("a test's CA");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let issue = |name, certificate_file, key_file| {
            let key = KeyPair::generate().unwrap();
            let certificate = named(name).signed_by(&key, &ca).unwrap();
            (write(certificate_file, certificate.pem()), write(key_file, key.serialize_pem()))
        };
        let (certificate, key) = issue("server", "public.crt", "private.key");
        let (client_certificate, client_key) = issue("client", "client.crt", "client.key");
        Some(Self {
            ca: write("ca.crt", ca.pem()),
            client_certificate,
            client_key,
            certificate,
            key,
        })
    }
}

pub(crate) fn scheme(tls: &Option<Tls>) -> &'static str {
    if tls.is_some() { "https" } else { "http" }
}
