//! The file that says how far a log has been forwarded.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use crate::format;

pub struct Cursor(File);

impl Cursor {
    /// With its position. A damaged one starts over, since an event may come twice.
    pub fn open(directory: &Path) -> io::Result<(Self, u64)> {
        let path = directory.join("cursor");
        let file = File::options().write(true).create(true).truncate(false).open(&path)?;
        let contents = fs::read(&path)?;
        let saved = format::payloads(format::body(&contents, &path)?).next();
        let position = saved.and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_le_bytes);
        Ok((Self(file), position))
    }

    pub fn save(&self, position: u64) -> io::Result<()> {
        let frame = format::frame(&position.to_le_bytes());
        self.0.write_all_at(&[&format::HEADER[..], &frame].concat(), 0)
    }
}
