//! What services and clients agree on about templates.

use crate::v1::{Build, BuildState, Template};

pub const DEFAULT_TAG: &str = "default";

/// From `name[:tag]`.
pub fn name_and_tag(reference: &str) -> (&str, &str) {
    reference.split_once(':').unwrap_or((reference, DEFAULT_TAG))
}

pub fn new_build_id() -> String {
    uuid(rand::random())
}

/// The build id of a snapshot that has a template's name without having been built.
pub fn build_id_of(snapshot_id: &str) -> String {
    uuid(snapshot_id.as_bytes().last_chunk().copied().unwrap_or_default())
}

fn uuid(mut bytes: [u8; 16]) -> String {
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

impl Template {
    /// By a tag or by its id.
    pub fn build(&self, tag: &str) -> Option<&Build> {
        let by_id = |id: &str| self.builds.iter().find(|build| build.id == id);
        by_id(tag).or_else(|| by_id(&self.tags.get(tag)?.build_id))
    }

    pub fn tags_of<'a>(&'a self, build: &'a Build) -> impl Iterator<Item = &'a str> {
        self.tags.iter().filter(|(_, tag)| tag.build_id == build.id).map(|(name, _)| name.as_str())
    }
}

impl Build {
    pub fn is_finished(&self) -> bool {
        matches!(self.state(), BuildState::Ready | BuildState::Failed)
    }
}
