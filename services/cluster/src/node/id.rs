//! A node's id says who holds certain checkpoints, so it lives and dies with the layer cache.

use std::{
    fs::{self, File, TryLockError},
    io::{ErrorKind, Write},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use coppice_node_host::{CACHE, create_private_directory};
use coppice_records::keys;
use tempfile::NamedTempFile;
use tokio::{net::TcpStream, time::timeout};

use crate::{
    hosts,
    member::Member,
    patience::{not_yet, wait_for},
};

const FILE: &str = "node-id";
const PROBE_LIMIT: Duration = Duration::from_secs(2);

/// No other node can use the data directory while this lives.
pub struct Claim {
    pub id: String,
    _lock: File,
}

pub fn claim(data_dir: &Path, name: Option<&str>) -> Result<Claim> {
    let cache = data_dir.join(CACHE);
    create_private_directory(&cache)?;
    let lock = File::open(data_dir)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another node is using {}", data_dir.display()),
        locked => locked.with_context(|| format!("locking {}", data_dir.display()))?,
    }
    let path = cache.join(FILE);
    let id = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => create(&cache, name),
        read => read.map(|text| text.trim_start_matches('\u{feff}').trim().to_owned()),
    };
    let id = id.with_context(|| format!("cannot use {}", path.display()))?;
    let plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    ensure!(
        plain && (1..=64).contains(&id.len()),
        "{} holds no node id; remove it to join as a new node",
        path.display()
    );
    Ok(Claim { id, _lock: lock })
}

fn create(cache: &Path, name: Option<&str>) -> std::io::Result<String> {
    let (id, mut file) = (hosts::new_id(name), NamedTempFile::new_in(cache)?);
    writeln!(file, "{id}")?;
    file.as_file().sync_all()?;
    file.persist(cache.join(FILE))?;
    File::open(cache)?.sync_all()?;
    Ok(id)
}

/// A copied disk gives two machines one id. The one that came second must not take the first's
/// sandboxes for lost, but a node that crashed need not wait for its own registration to lapse.
pub async fn wait_until_free(member: &Member) -> Result<()> {
    let me = &member.me;
    let free = async || {
        let Some(holder) = member.records.get(&keys::node(&me.id)).await? else { return Ok(()) };
        let address = &holder.value.address;
        if *address == me.address {
            return Ok(());
        }
        match timeout(PROBE_LIMIT, TcpStream::connect(address)).await {
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Ok(()),
            _ => Err(not_yet(format!(
                "the node at {address} has it; if this data directory is a copy, empty it"
            ))),
        }
    };
    wait_for(&format!("the id {}", me.id), free).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_outlasts_a_restart_but_not_the_cache_and_has_one_holder() {
        let data = tempfile::tempdir().unwrap();
        let first = claim(data.path(), Some("a")).unwrap();
        let refusal = claim(data.path(), Some("a")).err().unwrap();
        assert!(refusal.to_string().starts_with("another node"), "{refusal}");

        let id = first.id.clone();
        drop(first);
        assert_eq!(claim(data.path(), Some("renamed")).unwrap().id, id);
        fs::remove_dir_all(data.path().join(CACHE)).unwrap();
        assert_ne!(claim(data.path(), Some("a")).unwrap().id, id);
    }
}
