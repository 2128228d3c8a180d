//! What `docker save` writes, or an OCI layout in a tar. Its parts are read in place from one
//! unnamed file, so no name in it ever becomes a path on the host.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader, Read, Seek},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use coppice_proto::{OrInternal, Reason};
use futures::{Stream, StreamExt};
use serde::Deserialize;
use tokio::task::spawn_blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::Result;

use crate::{
    Blob, Description, Layer, MAX_DOCUMENT_BYTES, Source,
    config::Config,
    invalid,
    layer::{decompress, explain},
    manifest::{self, Document, parse},
};

const MAX_ENTRIES: usize = 10_000;
/// Of the long names and attributes before an entry, which the tar reader holds in memory.
const MAX_HEADER_BYTES: u64 = 64 << 10;

pub struct Archive {
    file: Arc<File>,
    entries: HashMap<PathBuf, Range<u64>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    layers: Option<Vec<String>>,
}

pub(crate) fn blob_path(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}

impl Archive {
    /// Stores an archive, compressed or not, in `directory` until this is dropped.
    pub async fn receive(
        upload: impl Stream<Item = Bytes> + Send + 'static,
        directory: &Path,
        most_bytes: u64,
    ) -> Result<Self> {
        let mut file = tempfile::tempfile_in(directory).or_internal("storing an archive")?;
        let upload = SyncIoBridge::new(StreamReader::new(upload.map(io::Result::Ok).boxed()));
        let stored = spawn_blocking(move || {
            let damaged = |error| explain(error, "the archive");
            let mut plain = decompress(upload).map_err(damaged)?.take(most_bytes);
            if io::copy(&mut plain, &mut file).map_err(damaged)? == most_bytes {
                return Err(Reason::ImpossibleSize.error("the archive is far larger than the disk"));
            }
            Ok(Self { entries: index(&file).map_err(damaged)?, file: Arc::new(file) })
        });
        stored.await.or_internal("storing an archive")?
    }

    pub(crate) async fn describe(&self, source: &Source) -> Result<Description> {
        if !self.entries.contains_key(Path::new("manifest.json")) {
            let index: Document = parse("index", &self.document("index.json").await?)?;
            return manifest::describe(source, &index.choose()?).await;
        }
        let images: Vec<SavedImage> = parse("manifest", &self.document("manifest.json").await?)?;
        let [image] = <[_; 1]>::try_from(images)
            .map_err(|_| invalid("the archive must hold exactly one image"))?;
        let config = Config::parse(&self.document(&image.config).await?)?;
        let layer = |location: String| {
            let Range { start, end } = self.find(&location)?;
            Ok(Layer { location, size: end - start, ..Layer::default() })
        };
        let mut layers =
            image.layers.into_iter().flatten().map(layer).collect::<Result<Vec<_>>>()?;
        config.identify(&mut layers)?;
        Ok(Description { layers, defaults: config.defaults()?, overlaybd: false })
    }

    pub(crate) async fn document(&self, name: &str) -> Result<Bytes> {
        let (mut blob, mut bytes) = (self.blob(name)?.take(MAX_DOCUMENT_BYTES), Vec::new());
        let read = spawn_blocking(move || blob.read_to_end(&mut bytes).map(|_| bytes)).await;
        read.or_internal("reading an archive")?.map(Bytes::from).or_internal("reading an archive")
    }

    pub(crate) fn blob(&self, name: &str) -> Result<Blob> {
        Ok(Box::new(Part { file: self.file.clone(), left: self.find(name)? }))
    }

    fn find(&self, name: &str) -> Result<Range<u64>> {
        let found = self.entries.get(&normal(Path::new(name))).cloned();
        found.ok_or_else(|| invalid(format!("the archive is no whole image: it lacks {name}")))
    }
}

fn index(mut file: &File) -> io::Result<HashMap<PathBuf, Range<u64>>> {
    file.rewind()?;
    for entry in tar::Archive::new(BufReader::new(file)).entries_with_seek()?.raw(true) {
        let entry = entry?;
        if !entry.header().entry_type().is_file() && entry.size() > MAX_HEADER_BYTES {
            return Err(io::Error::other("an entry's header is too long"));
        }
    }
    file.rewind()?;
    let (mut entries, mut links) = (HashMap::new(), Vec::new());
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let path = normal(&entry.path()?);
        let start = entry.raw_file_position();
        // `docker save` links a layer that an image has twice.
        match entry.link_name()? {
            Some(target) if entry.header().entry_type().is_symlink() => {
                links.push((normal(&path.with_file_name("").join(target)), path));
            }
            Some(target) => links.push((normal(&target), path)),
            None => drop(entries.insert(path, start..start.saturating_add(entry.size()))),
        }
        if entries.len() + links.len() > MAX_ENTRIES {
            return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} entries")));
        }
    }
    for (target, path) in links {
        entries.extend(entries.get(&target).cloned().map(|range| (path, range)));
    }
    Ok(entries)
}

fn normal(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut path, component| {
        match component {
            Component::Normal(name) => path.push(name),
            Component::ParentDir => drop(path.pop()),
            _ => {}
        }
        path
    })
}

struct Part {
    file: Arc<File>,
    left: Range<u64>,
}

impl Read for Part {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.left.end - self.left.start).min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..wanted], self.left.start)?;
        self.left.start += length as u64;
        Ok(length)
    }
}
