//! The layout of a directory of certificates.

use std::{
    fs::{self, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use coppice_proto::Role;
use tempfile::NamedTempFile;

use crate::{Error, error::in_file};

pub const CA_CERTIFICATE: &str = "ca.pem";
pub const CA_KEY: &str = "ca.key";
pub const PUBLIC: u32 = 0o644;
pub const SECRET: u32 = 0o600;

#[derive(Clone, PartialEq)]
pub struct Pem {
    pub path: PathBuf,
    pub text: String,
}

impl Pem {
    pub fn read(path: PathBuf) -> Result<Self, Error> {
        let text = fs::read_to_string(&path).map_err(in_file(&path))?;
        Ok(Self { text: text.trim_start_matches('\u{feff}').into(), path })
    }

    /// Replaces the file whole.
    pub fn write(&self, mode: u32) -> Result<(), Error> {
        let replace = || {
            let mut file = NamedTempFile::new_in(self.path.with_file_name(""))?;
            file.write_all(self.text.as_bytes())?;
            file.as_file().set_permissions(Permissions::from_mode(mode))?;
            file.as_file().sync_all()?;
            file.persist(&self.path).map(drop).map_err(|failure| failure.error)
        };
        replace().map_err(in_file(&self.path))
    }
}

/// All that one role needs.
#[derive(Clone, PartialEq)]
pub struct Files {
    pub authorities: Pem,
    pub chain: Pem,
    pub key: Pem,
}

impl Files {
    pub fn read(directory: &Path, role: Role) -> Result<Self, Error> {
        Ok(Self {
            authorities: Pem::read(directory.join(CA_CERTIFICATE))?,
            chain: Pem::read(chain_path(directory, role))?,
            key: Pem::read(key_path(directory, role))?,
        })
    }
}

pub fn chain_path(directory: &Path, role: Role) -> PathBuf {
    directory.join(format!("{}.pem", role.name()))
}

pub fn key_path(directory: &Path, role: Role) -> PathBuf {
    directory.join(format!("{}.key", role.name()))
}
