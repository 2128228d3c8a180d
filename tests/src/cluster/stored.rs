//! The records themselves, past the API.

use prost::Message;

use super::Cluster;

impl Cluster {
    /// Every record under a prefix such as `sandboxes/`.
    pub fn records<T: Message + Default>(&self, prefix: &str) -> Vec<T> {
        let prefix = format!("coppice/records/{prefix}");
        let listing = self.etcdctl(&["get", "--prefix", "--hex", "--print-value-only", &prefix]);
        let decode = |line: &str| {
            let bytes = hex::decode(line.replace("\\x", "")).expect("etcdctl prints hexadecimal");
            T::decode(&bytes[..]).expect("decoding a record")
        };
        listing.split_whitespace().map(decode).collect()
    }
}
