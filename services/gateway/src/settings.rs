//! Values that every gateway must agree on. The first one to need a value makes it.

use coppice_proto::ids;
use coppice_records::{Guard, Records, Transaction, keys};
use sha2::{Digest, Sha256};
use tonic::Result;

use crate::Gateway;

impl Gateway {
    /// The installation's value of this name, which is `proposal` if it had none.
    pub async fn setting(&self, name: &str, proposal: Vec<u8>) -> Result<Vec<u8>> {
        agree(self.records(), name, proposal).await
    }

    /// A secret that is the same on every gateway, and differs for each purpose.
    pub fn secret(&self, purpose: &str) -> [u8; 32] {
        Sha256::new_with_prefix(purpose).chain_update(&self.state.salt).finalize().into()
    }
}

pub async fn salt(records: &Records) -> Result<Vec<u8>> {
    agree(records, "id-salt", ids::secret().into_bytes()).await
}

async fn agree(records: &Records, name: &str, proposal: Vec<u8>) -> Result<Vec<u8>> {
    let key = keys::setting(name);
    loop {
        if let Some(stored) = records.get(&key).await? {
            return Ok(stored.value);
        }
        records.commit(Transaction::new().when(Guard::at(&key, None)).put(&key, &proposal)).await?;
    }
}
