//! A node can have more layers in use than it may have files open.

use std::{
    collections::VecDeque,
    fs::File,
    io,
    path::PathBuf,
    sync::{Arc, Weak},
};

use coppice_layers::Source;
use parking_lot::Mutex;

type Slot = Mutex<Option<Arc<File>>>;

/// Closes the file that was opened longest ago. Opening it again costs about as much as a read.
pub struct Descriptors {
    limit: usize,
    open: Mutex<VecDeque<Weak<Slot>>>,
}

impl Descriptors {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, open: Mutex::default() })
    }

    pub fn source(self: &Arc<Self>, path: PathBuf) -> Arc<dyn Source> {
        Arc::new(Reopening { path, slot: Arc::default(), descriptors: self.clone() })
    }

    fn admit(&self, slot: &Arc<Slot>) {
        let mut open = self.open.lock();
        open.push_back(Arc::downgrade(slot));
        if open.len() > self.limit
            && let Some(oldest) = open.pop_front().and_then(|slot| slot.upgrade())
        {
            drop(open);
            oldest.lock().take();
        }
    }
}

struct Reopening {
    path: PathBuf,
    slot: Arc<Slot>,
    descriptors: Arc<Descriptors>,
}

impl Reopening {
    fn file(&self) -> io::Result<Arc<File>> {
        let mut slot = self.slot.lock();
        if let Some(file) = &*slot {
            return Ok(file.clone());
        }
        let file = slot.insert(Arc::new(File::open(&self.path)?)).clone();
        drop(slot);
        self.descriptors.admit(&self.slot);
        Ok(file)
    }
}

impl Source for Reopening {
    fn size(&self) -> io::Result<u64> {
        self.file()?.size()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        Source::read(&*self.file()?, offset, buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn more_files_than_the_limit_stay_readable_with_few_descriptors() {
        let (directory, descriptors) = (tempfile::tempdir().unwrap(), Descriptors::new(3));
        let sources = Vec::from_iter((0..20).map(|number| {
            let path = directory.path().join(number.to_string());
            fs::write(&path, [number]).unwrap();
            descriptors.source(path)
        }));
        for number in (0..20).chain(0..20) {
            let mut byte = [0];
            sources[usize::from(number)].read(0, &mut byte).unwrap();
            assert_eq!(byte, [number]);
        }
        let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let targets = links.filter_map(|link| fs::read_link(link.path()).ok());
        assert_eq!(targets.filter(|target| target.starts_with(directory.path())).count(), 3);
    }
}
