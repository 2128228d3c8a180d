use std::sync::Arc;

/// A valid domain name in lower case, without the final dot.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Domain(Arc<str>);

impl Domain {
    pub const MAX_BYTES: usize = 253;

    pub fn parse(text: &str) -> Option<Self> {
        Self::from_labels(text.strip_suffix('.').unwrap_or(text).split('.').map(str::as_bytes))
    }

    /// On the wire a label may hold a dot, which would let one name pass for another in text.
    pub fn from_labels<'a>(labels: impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let labels: Vec<_> = labels.collect();
        let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
        let valid = |label: &&[u8]| (1..=63).contains(&label.len()) && label.iter().all(plain);
        // A name that ends in a number is a mistyped address.
        if !labels.iter().all(valid) || labels.last()?.iter().all(u8::is_ascii_digit) {
            return None;
        }
        let text = String::from_utf8(labels.join(&b'.').to_ascii_lowercase()).ok()?;
        (text.len() <= Self::MAX_BYTES).then(|| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is a subdomain of `parent`, at any depth.
    pub fn is_under(&self, parent: &Self) -> bool {
        self.0.strip_suffix(parent.as_str()).is_some_and(|rest| rest.ends_with('.'))
    }
}
