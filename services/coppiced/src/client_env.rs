//! `client.env`, which points clients at this server. It is the only copy of the first API key.

use std::{fs, io::Write, path::Path};

use anyhow::{Context, Result};
use coppice_gateway::Gateway;
use tempfile::NamedTempFile;

const FIRST_TENANT: &str = "default";

/// The file's key. If that is lost or revoked, a new administrator's key.
pub async fn api_key(path: &Path, gateway: &Gateway) -> Result<String> {
    let text = fs::read(path).unwrap_or_default();
    // Any word may be the key, so it does not matter how an editor saved the file.
    let words = text.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_');
    for word in words.filter_map(|word| str::from_utf8(word).ok()) {
        if gateway.authenticate(word).await.is_ok_and(|caller| caller.admin) {
            return Ok(word.into());
        }
    }
    tracing::info!("making an administrator's key in {}", path.display());
    Ok(gateway.issue_key(FIRST_TENANT, true).await?.secret)
}

/// Replaces the file whole. Only its owner can read it.
pub fn write(path: &Path, variables: &[(String, String)]) -> Result<()> {
    let replace = || {
        let mut file = NamedTempFile::new_in(path.with_file_name(""))?;
        variables.iter().try_for_each(|(name, value)| writeln!(file, "{name}={value}"))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        anyhow::Ok(())
    };
    replace().with_context(|| format!("writing {}", path.display()))
}
