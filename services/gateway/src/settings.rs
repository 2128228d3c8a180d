//! Values that every gateway must agree on. The first one to need a value makes it.

use coppice_proto::ids;
use coppice_records::{Guard, Transaction, keys};
use tonic::Result;

use crate::Gateway;

impl Gateway {
    /// The installation's value of this name, which is `proposal` if it had none.
    pub async fn setting(&self, name: &str, proposal: Vec<u8>) -> Result<Vec<u8>> {
        let key = keys::setting(name);
        loop {
            if let Some(stored) = self.records().get(&key).await? {
                return Ok(stored.value);
            }
            let first = Transaction::new().when(Guard::at(&key, None));
            self.records().commit(first.put(&key, &proposal)).await?;
        }
    }

    /// The installation's random secret of this name.
    pub async fn secret(&self, name: &str) -> Result<Vec<u8>> {
        self.setting(name, ids::secret().into_bytes()).await
    }
}
