use std::{fs::File, io, path::Path, sync::Arc};

use parking_lot::{Mutex, RwLock};
use tempfile::{NamedTempFile, TempPath};

use crate::{
    Error, Source, Stack,
    checked::Table,
    extent::{self, Extent, Place},
    lsmt::{self, HEADER_BYTES, SECTOR_BYTES},
    pack, sparse, wrapper,
    writable::Log,
};

/// A log is copied when more than one part in this many is discarded data.
const TOLERATED_WASTE: u64 = 8;
const CHECK_BYTES: u64 = 256 << 10;

/// An immutable set of changed blocks. Where they are kept can change; what they hold cannot.
pub struct Layer {
    size: u64,
    content: RwLock<Content>,
    /// A sealed disk's file, until it is packed.
    log: Mutex<Option<Log>>,
}

#[derive(Clone)]
struct Content {
    source: Arc<dyn Source>,
    index: Arc<[Extent]>,
    sums: Option<Table>,
    data_bytes: u64,
}

impl Content {
    fn new(source: Arc<dyn Source>, index: Vec<Extent>, sums: Option<Table>) -> Self {
        Self { source, data_bytes: extent::data_bytes(&index), index: index.into(), sums }
    }
}

impl Layer {
    /// Opens a packed layer, or one of overlaybd's. Its data is checked as it is read.
    pub fn open(source: Arc<dyn Source>) -> Result<Self, Error> {
        let source = wrapper::unwrap(source)?;
        let (size, index, sums) = lsmt::load(&*source)?;
        let mut layer = Self::new(size, source, index, None);
        layer.content.get_mut().sums = sums;
        Ok(layer)
    }

    /// Checks all of a packed layer against its checksums, and returns the size of its file.
    pub fn check(source: Arc<dyn Source>) -> Result<u64, Error> {
        let Content { index, sums, .. } = Self::open(source.clone())?.content.into_inner();
        let mut buffer = vec![0; CHECK_BYTES as usize];
        for extent in index.iter().filter(|extent| extent.place != Place::Zeros) {
            for start in (extent.start..extent.end).step_by(buffer.len()) {
                let piece = extent.clip(&(start..start + CHECK_BYTES));
                piece.read(&*source, sums, &mut buffer[..piece.len() as usize])?;
            }
        }
        Ok(source.size()?)
    }

    /// One layer that stands for `layers` in any stack. It reads from them until it is packed.
    pub fn merged(layers: &[Arc<Self>]) -> Self {
        let stack = Stack::default().with(layers);
        let (size, index) = (stack.size(), stack.extents());
        Self::new(size, Arc::new(stack), index, None)
    }

    /// Takes a sparse file as it is: its data has changed, and its holes have not.
    pub fn from_sparse(file: File) -> Result<Self, Error> {
        let (size, index) = sparse::scan(&file)?;
        Ok(Self::new(size, Arc::new(file), index, None))
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        let size = bytes.len() as u64;
        let end = size.next_multiple_of(SECTOR_BYTES);
        let mut padded = bytes.to_vec();
        padded.resize(end as usize, 0);
        let index = (end > 0).then_some(Extent { start: 0, end, place: Place::At(0) });
        Self::new(size, Arc::new(padded), Vec::from_iter(index), None)
    }

    pub(crate) fn new(
        size: u64,
        source: Arc<dyn Source>,
        index: Vec<Extent>,
        log: Option<Log>,
    ) -> Self {
        let content = RwLock::new(Content::new(source, index, None));
        Self { size, content, log: Mutex::new(log) }
    }

    /// The size of the disk or memory that it is a layer of.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// How much data it holds.
    pub fn data_bytes(&self) -> u64 {
        self.content.read().data_bytes
    }

    /// What it does not hold reads as zeros.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let Content { source, index, sums, .. } = self.content.read().clone();
        let extents = extent::within(&index, extent::span(offset, buffer));
        extent::scatter(extents, offset, buffer, |_, extent, piece| match extent {
            Some(extent) => extent.read(&*source, sums, piece),
            None => {
                piece.fill(0);
                Ok(())
            }
        })
    }

    /// Makes the layer a file that [`Layer::open`] reads, and serves reads from there. A sealed
    /// disk's file is finished where it lies if it wastes little; anything else is copied into
    /// `directory`. The file is not synced. After an error the layer is as it was.
    pub fn pack(&self, directory: &Path) -> io::Result<TempPath> {
        let mut log = self.log.lock();
        let Content { source, index, data_bytes, .. } = self.content.read().clone();
        if let Some(Log { file, end, .. }) = &*log {
            let written = end - HEADER_BYTES;
            if written - data_bytes <= written / TOLERATED_WASTE {
                let sums = lsmt::finish(file, *end, self.size, &index)?;
                self.content.write().sums = Some(sums);
                return Ok(log.take().expect("it was just used").path);
            }
        }
        let (file, path) = NamedTempFile::new_in(directory)?.into_parts();
        let (index, sums) = pack::copy(&*source, &index, self.size, &file)?;
        *self.content.write() = Content::new(Arc::new(file), index, Some(sums));
        *log = None;
        Ok(path)
    }

    /// Once the layer is packed, the bytes of its file.
    pub fn source(&self) -> Arc<dyn Source> {
        self.content.read().source.clone()
    }

    /// Serves reads from `source`, which holds the same bytes as [`Layer::source`].
    pub fn relocate(&self, source: Arc<dyn Source>) {
        self.content.write().source = source;
    }

    pub(crate) fn index(&self) -> Arc<[Extent]> {
        self.content.read().index.clone()
    }
}
