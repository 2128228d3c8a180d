//! A packed layer's bytes: from its file in `layers/` while there is one, and otherwise fetched.

use std::{
    io,
    sync::{Arc, OnceLock},
    time::Instant,
};

use coppice_layers::Source;
use parking_lot::Mutex;

use super::{
    blocks::{PIECE_BYTES, Slot},
    remote::Remote,
};

pub struct Blob {
    id: u128,
    size: OnceLock<u64>,
    /// With the time of the last read.
    file: Mutex<(Option<Arc<dyn Source>>, Instant)>,
    remote: Arc<Remote>,
}

impl Blob {
    pub fn new(id: &str, remote: Arc<Remote>) -> Arc<Self> {
        let id = u128::from_str_radix(id, 16).expect("layer ids are checked on arrival");
        Arc::new(Self {
            id,
            size: OnceLock::new(),
            file: Mutex::new((None, Instant::now())),
            remote,
        })
    }

    pub fn set_file(&self, file: Option<Arc<dyn Source>>) {
        self.file.lock().0 = file;
    }

    pub fn last_read(&self) -> Instant {
        self.file.lock().1
    }

    /// The space is freed when the result is dropped.
    pub fn drop_pieces(&self) -> Vec<Arc<Slot>> {
        self.remote.blocks.remove((self.id, 0)..=(self.id, u64::MAX))
    }

    fn file(&self) -> Option<Arc<dyn Source>> {
        let mut file = self.file.lock();
        file.1 = Instant::now();
        file.0.clone()
    }

    /// `None` without a file, as when it has just been trimmed, or if the file is cut short or unreadable.
    fn local<T>(&self, use_it: impl FnOnce(&dyn Source) -> io::Result<T>) -> Option<io::Result<T>> {
        let outcome = use_it(&*self.file()?);
        let is_lost = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof)
                || error.raw_os_error() == Some(libc::EIO)
        };
        (!outcome.as_ref().is_err_and(is_lost)).then_some(outcome)
    }
}

impl Source for Blob {
    fn size(&self) -> io::Result<u64> {
        self.local(|file| file.size()).unwrap_or_else(|| {
            let outcome =
                if self.size.get().is_some() { Ok(()) } else { self.read_afresh(0, &mut [0]) };
            outcome.and(self.size.get().copied().ok_or(io::ErrorKind::UnexpectedEof.into()))
        })
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let local = self.local(|file| file.read(offset, buffer));
        let local = local.inspect(|_| self.remote.figures.hits.increment(1));
        local.unwrap_or_else(|| self.remote.read(self.id, &self.size, offset, buffer))
    }

    fn read_afresh(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (first, last) = (offset / PIECE_BYTES, (offset + buffer.len() as u64) / PIECE_BYTES);
        self.remote.blocks.remove((self.id, first)..=(self.id, last));
        self.remote.read(self.id, &self.size, offset, buffer)
    }
}
