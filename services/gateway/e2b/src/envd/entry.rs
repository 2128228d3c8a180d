//! How E2B describes a file.

use coppice_proto::v1::{FileInfo, FileKind};
use serde_json::{Value, json};

use crate::wire::{Strings, non_empty, rfc3339, without_nulls};

/// Metadata lives in the extended attributes `user.e2b.<key>`.
pub const METADATA_PREFIX: &str = "e2b.";

pub fn entry(info: &FileInfo) -> Value {
    let link = non_empty(&info.link_target);
    let (kind, letter) = match info.kind() {
        FileKind::File => ("FILE_TYPE_FILE", '-'),
        FileKind::Directory => ("FILE_TYPE_DIRECTORY", 'd'),
        _ if link.is_some() => ("FILE_TYPE_SYMLINK", 'l'),
        _ => ("FILE_TYPE_UNSPECIFIED", '?'),
    };
    let bits = "rwxrwxrwx".chars().enumerate();
    let bits = bits.map(|(index, bit)| if info.mode & (0o400 >> index) == 0 { '-' } else { bit });
    without_nulls(json!({
        "name": name(&info.path),
        "type": kind,
        "path": info.path,
        "size": info.size.min(i64::MAX as u64).to_string(),
        "mode": info.mode & 0o777,
        "permissions": std::iter::once(letter).chain(bits).collect::<String>(),
        "owner": info.owner,
        "group": info.group,
        "modifiedTime": rfc3339(info.modified_at),
        "symlinkTarget": link,
        "isSymlink": link.map(|_| true),
        "metadata": metadata(info),
    }))
}

/// The shorter form that answers an upload.
pub fn written(info: &FileInfo) -> Value {
    let (name, path) = (name(&info.path), &info.path);
    without_nulls(json!({ "name": name, "path": path, "type": "file", "metadata": metadata(info) }))
}

pub fn name(path: &str) -> &str {
    path.rsplit('/').find(|part| !part.is_empty()).unwrap_or("/")
}

fn metadata(info: &FileInfo) -> Option<Strings> {
    let metadata: Strings = (info.attributes.iter())
        .filter_map(|(key, value)| Some((key.strip_prefix(METADATA_PREFIX)?.into(), value.clone())))
        .collect();
    (!metadata.is_empty()).then_some(metadata)
}
