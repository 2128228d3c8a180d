//! Layer storage in a directory: one file a layer, which is there whole or not at all.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use coppice_proto::ids;
use tempfile::NamedTempFile;

const PARTIAL_PREFIX: &str = "partial-";

#[derive(Clone)]
pub struct Directory(PathBuf);

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let directory = Self(path.into());
        for name in directory.names()?.iter().filter(|name| name.starts_with(PARTIAL_PREFIX)) {
            fs::remove_file(path.join(name))?;
        }
        Ok(directory)
    }

    pub fn layers(&self) -> io::Result<Vec<String>> {
        Ok(self.names()?.into_iter().filter(|name| ids::is_layer(name)).collect())
    }

    pub fn path(&self, id: &str) -> io::Result<PathBuf> {
        let invalid = || io::Error::new(io::ErrorKind::InvalidInput, "that is no layer id");
        ids::is_layer(id).then(|| self.0.join(id)).ok_or_else(invalid)
    }

    /// A file that vanishes unless it is given to `keep`.
    pub fn begin(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::with_prefix_in(PARTIAL_PREFIX, &self.0)
    }

    /// Blocks until the layer is durable.
    pub fn keep(&self, file: NamedTempFile, id: &str) -> io::Result<()> {
        file.as_file().sync_all()?;
        file.persist(self.path(id)?)?;
        File::open(&self.0)?.sync_all()
    }

    fn names(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(&self.0)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }
}
