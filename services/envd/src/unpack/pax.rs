//! What PAX records add to a header, beyond the names and numbers that the tar crate applies.
//!
//! That crate splits records at newlines, which binary attributes such as capabilities may hold.

use std::{
    ffi::{OsStr, OsString},
    io::{self, Read},
    os::unix::ffi::OsStrExt,
};

use nix::sys::time::TimeSpec;

const BLOCK_BYTES: usize = 512;

#[derive(Default)]
pub struct Extensions {
    pub modified: Option<TimeSpec>,
    pub attributes: Vec<(OsString, Vec<u8>)>,
}

impl Extensions {
    /// Takes the bytes between one entry's data and the next one's.
    pub fn parse(headers: &[u8]) -> io::Result<Self> {
        let mut archive = tar::Archive::new(&headers[headers.len() % BLOCK_BYTES..]);
        let mut entries = archive.entries()?.raw(true).map_while(Result::ok);
        let mut records = Vec::new();
        if let Some(mut entry) =
            entries.find(|entry| entry.header().entry_type().is_pax_local_extensions())
        {
            entry.read_to_end(&mut records)?;
        }
        let (mut extensions, mut rest) = (Self::default(), &records[..]);
        while !rest.is_empty() {
            let (key, value) = next_record(&mut rest)
                .ok_or_else(|| io::Error::other("a PAX record is malformed"))?;
            if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
                extensions.attributes.push((OsStr::from_bytes(name).into(), value.into()));
            } else if key == b"mtime" {
                extensions.modified = parse_time(value);
            } else if key.starts_with(b"GNU.sparse.") {
                return Err(io::Error::other("sparse files in PAX format are not supported"));
            }
        }
        Ok(extensions)
    }
}

/// A record is `LENGTH KEY=VALUE\n`, and its length counts all of it.
fn next_record<'a>(rest: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let space = rest.iter().position(|&byte| byte == b' ')?;
    let length: usize = str::from_utf8(&rest[..space]).ok()?.parse().ok()?;
    let pair = rest.split_off(..length)?.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..]))
}

fn parse_time(value: &[u8]) -> Option<TimeSpec> {
    let text = str::from_utf8(value).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(TimeSpec::new(seconds.parse().ok()?, nanoseconds.into()))
}
