//! Ids that follow from an idempotency key, so that a repeat finds what the first call made.

use bytes::Bytes;
use coppice_proto::{ids, refusals::idempotency_conflict};
use prost::Message;
use sha2::{Digest, Sha256};
use tonic::Result;

use crate::{Caller, Gateway, limits};

#[derive(Clone)]
pub struct Keyed {
    /// Salted, because a sandbox's id opens its public ports.
    seed: [u8; 32],
    /// Of the call's name and arguments.
    pub digest: Bytes,
}

impl Gateway {
    /// `None` without a key.
    pub(crate) async fn keyed(
        &self,
        caller: &Caller,
        key: &str,
        call: &str,
        arguments: &impl Message,
    ) -> Result<Option<Keyed>> {
        limits::length("idempotency key", key, limits::MAX_IDEMPOTENCY_KEY_BYTES)?;
        if key.is_empty() {
            return Ok(None);
        }
        let salt = self.state.salt.get_or_try_init(|| self.secret("idempotency-salt")).await?;
        let seed = Sha256::new_with_prefix(salt).chain_update(format!("{}/{key}", caller.tenant));
        let seed: [u8; 32] = seed.finalize().into();
        let digest = Sha256::new_with_prefix(seed).chain_update(format!("{call}\n"));
        let digest = digest.chain_update(arguments.encode_to_vec()).finalize();
        Ok(Some(Keyed { seed, digest: digest.to_vec().into() }))
    }
}

impl Keyed {
    pub fn child_id(&self, index: u32) -> String {
        self.id(format!("child {index}"))
    }

    pub fn snapshot_id(&self) -> String {
        format!("{}{}", ids::SNAPSHOT_PREFIX, self.id("snapshot"))
    }

    /// A call with other arguments must not find this one's fork point.
    pub fn fork_point_id(&self) -> String {
        format!("{}{}", ids::SNAPSHOT_PREFIX, self.id(&self.digest))
    }

    pub fn call_id(&self) -> String {
        self.id("call")
    }

    /// Whether what was found under one of these ids came from the same arguments.
    pub fn check(&self, found_digest: &[u8]) -> Result<()> {
        if found_digest == self.digest { Ok(()) } else { Err(idempotency_conflict()) }
    }

    fn id(&self, what: impl AsRef<[u8]>) -> String {
        ids::from_bytes(&Sha256::new_with_prefix(self.seed).chain_update(what).finalize())
    }
}
