//! Ids are random, so no service has to ask another for one.

const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const LENGTH: usize = 20;

pub const SNAPSHOT_PREFIX: &str = "snap-";

/// Twenty characters that fit in a host name.
pub fn random() -> String {
    from_bytes(&rand::random::<[u8; LENGTH]>())
}

/// The id that a digest stands for.
pub fn from_bytes(bytes: &[u8]) -> String {
    bytes.iter().take(LENGTH).map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

pub fn snapshot() -> String {
    format!("{SNAPSHOT_PREFIX}{}", random())
}

/// 160 random bits in hexadecimal.
pub fn secret() -> String {
    rand::random::<[u8; 20]>().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn layer() -> String {
    format!("{:032x}", rand::random::<u128>())
}

/// Layer ids become file names, so check each one that arrives.
pub fn is_layer(id: &str) -> bool {
    id.len() == 32 && id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `random` could have made this.
pub fn is_random(id: &str) -> bool {
    id.len() == LENGTH && id.bytes().all(|byte| ALPHABET.contains(&byte))
}
