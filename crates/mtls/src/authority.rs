//! The cluster's certificate authority.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use coppice_proto::Role;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use crate::{
    Error,
    credentials::{Credentials, dns_name},
    error::in_file,
    files::{self, CA_CERTIFICATE, CA_KEY, Files, PUBLIC, Pem, SECRET},
};

/// For machines whose clocks are behind.
const BACKDATING: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Authority {
    directory: PathBuf,
    bundle: Pem,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Uses the directory's `ca.pem` and `ca.key`, or makes them if there is no `ca.pem`.
    pub fn open(directory: &Path) -> Result<Self, Error> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Coppice cluster CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];

        let directory = std::path::absolute(directory).map_err(in_file(directory))?;
        let [certificate, key] = [CA_CERTIFICATE, CA_KEY].map(|name| directory.join(name));
        fs::create_dir_all(&directory).map_err(in_file(&directory))?;
        if !certificate.exists() && !key.exists() {
            Pem { path: key.clone(), text: KeyPair::generate()?.serialize_pem() }.write(SECRET)?;
        }
        let key = KeyPair::from_pem(&Pem::read(key.clone())?.text)
            .map_err(|_| in_file(&key)("it holds no whole PEM private key"))?;
        if !certificate.exists() {
            Pem { path: certificate.clone(), text: params.self_signed(&key)?.pem() }
                .write(PUBLIC)?;
        }
        Ok(Self { directory, bundle: Pem::read(certificate)?, issuer: Issuer::new(params, key) })
    }

    /// Replaces the role's certificate and key.
    pub fn issue(&self, role: Role, lifetime: Duration) -> Result<(), Error> {
        let mut params = CertificateParams::new([dns_name(role)])?;
        params.distinguished_name.push(DnType::CommonName, role.name());
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        params.not_before = (SystemTime::now() - BACKDATING).into();
        params.not_after = (SystemTime::now() + lifetime).into();
        let key = KeyPair::generate()?;
        let chain = params.signed_by(&key, &self.issuer)?.pem();
        let files = Files {
            authorities: self.bundle.clone(),
            chain: Pem { path: files::chain_path(&self.directory, role), text: chain },
            key: Pem { path: files::key_path(&self.directory, role), text: key.serialize_pem() },
        };
        Credentials::new(&files, role).map_err(|error| {
            in_file(&self.directory.join(CA_KEY))(format!("what it signs is refused: {error}"))
        })?;
        files.key.write(SECRET)?;
        files.chain.write(PUBLIC)
    }
}
