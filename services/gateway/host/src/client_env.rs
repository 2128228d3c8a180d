//! `client.env`, which points clients at a gateway. It is the only copy of the first API key.

use std::{fs, io::Write, path::Path};

use anyhow::{Context, Result};
use coppice_gateway::{Caller, Gateway};
use coppice_proto::Reason;
use tempfile::NamedTempFile;

const FIRST_TENANT: &str = "default";

pub type Variables = Vec<(String, String)>;

/// Writes the file with the key that it held, or with a new administrator's key if that is lost or
/// revoked. Returns whose key it is.
pub async fn renew(path: &Path, mut variables: Variables, gateway: &Gateway) -> Result<Caller> {
    let key = api_key(path, gateway).await?;
    variables.extend(["COPPICE_API_KEY", "E2B_API_KEY"].map(|name| (name.into(), key.clone())));
    write(path, &variables)?;
    Ok(gateway.authenticate(&key).await?)
}

async fn api_key(path: &Path, gateway: &Gateway) -> Result<String> {
    let text = fs::read(path).unwrap_or_default();
    // Any word may be the key, so it does not matter how an editor saved the file.
    let words = text.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_');
    for word in words.filter_map(|word| str::from_utf8(word).ok()).filter(|it| !it.is_empty()) {
        match gateway.authenticate(word).await {
            Ok(caller) if caller.admin => return Ok(word.into()),
            Err(error) if Reason::of(&error) != Some(Reason::Unauthenticated) => Err(error)?,
            _ => {}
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
