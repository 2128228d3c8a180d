//! What is in the directory, and who may open it.
//!
//! A file's name is its inode number, which is random and so cannot be guessed.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    ffi::OsStr,
    io,
    sync::{Arc, OnceLock},
};

use coppice_layers::Stack;
use fuser::{INodeNo, Notifier};
use parking_lot::RwLock;

use crate::{
    throttle::{Drive, Throttle},
    working_set::WorkingSet,
};

/// How many memory files without users stay, so that the kernel keeps their pages.
const IDLE_MEMORY_FILES: usize = 256;

#[derive(Clone)]
pub enum Content {
    Disk(Arc<Drive>),
    Memory(Memory),
}

#[derive(Clone)]
pub struct Memory {
    pub stack: Arc<Stack>,
    pub size: u64,
    pub read_first: Arc<WorkingSet>,
}

impl Content {
    pub fn size(&self) -> u64 {
        match self {
            Self::Disk(disk) => disk.size(),
            Self::Memory(memory) => memory.size,
        }
    }

    /// Memory has none: its pages are read once, for all the VMs that share them.
    pub fn throttle(&self) -> Option<&Throttle> {
        match self {
            Self::Disk(disk) => Some(&disk.throttle),
            Self::Memory(_) => None,
        }
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        match self {
            Self::Disk(disk) => disk.read(offset, buffer),
            Self::Memory(memory) => {
                memory.read_first.record(offset, buffer.len());
                memory.stack.read(offset, buffer)
            }
        }
    }
}

#[derive(Default)]
pub struct Files {
    table: RwLock<Table>,
    kernel: OnceLock<Notifier>,
}

/// A memory file's layers and size.
type MemoryKey = (Arc<[String]>, u64);

#[derive(Default)]
struct Table {
    files: HashMap<INodeNo, File>,
    memory: HashMap<MemoryKey, INodeNo>,
    /// Oldest first.
    idle: VecDeque<INodeNo>,
}

struct File {
    /// A user's, while there is one: only a volume's own layers are sure to stay in storage.
    content: Content,
    key: Option<MemoryKey>,
    /// By grant: its uid, and its own way to read the same bytes.
    users: HashMap<u64, (u32, Content)>,
}

impl Files {
    pub(super) fn notify_through(&self, kernel: Notifier) {
        let _ = self.kernel.set(kernel);
    }

    pub fn add_disk(self: &Arc<Self>, disk: Arc<Drive>, uid: u32) -> Grant {
        self.grant(&mut self.table.write(), new_inode(), None, Content::Disk(disk), uid)
    }

    /// The same layers give the same file, and so the same pages.
    pub fn add_memory(
        self: &Arc<Self>,
        layers: &[String],
        stack: Arc<Stack>,
        size: u64,
        predicted: Vec<u32>,
        uid: u32,
    ) -> (Grant, Memory) {
        let key: MemoryKey = (layers.into(), size);
        let mut table = self.table.write();
        let inode = *table.memory.entry(key.clone()).or_insert_with(new_inode);
        let read_first = match table.files.get(&inode) {
            Some(File { content: Content::Memory(known), .. }) => known.read_first.clone(),
            _ => WorkingSet::new(predicted).into(),
        };
        let memory = Memory { stack, size, read_first };
        table.idle.retain(|&idle| idle != inode);
        (self.grant(&mut table, inode, Some(key), Content::Memory(memory.clone()), uid), memory)
    }

    fn grant(
        self: &Arc<Self>,
        table: &mut Table,
        inode: INodeNo,
        key: Option<MemoryKey>,
        content: Content,
        uid: u32,
    ) -> Grant {
        let mut users = table.files.remove(&inode).map(|file| file.users).unwrap_or_default();
        let id = rand::random();
        let is_first = users.is_empty();
        users.insert(id, (uid, content.clone()));
        table.files.insert(inode, File { content, key, users });
        Grant { files: self.clone(), inode, id, is_first }
    }

    /// Removes the idle memory files that hold any of `layers`.
    pub fn forget(&self, layers: &HashSet<String>) {
        self.remove(|table| {
            let holds = |file: &File| {
                file.key.as_ref().is_some_and(|(ids, _)| ids.iter().any(|id| layers.contains(id)))
            };
            table.idle.iter().copied().filter(|inode| holds(&table.files[inode])).collect()
        });
    }

    pub(super) fn content(&self, inode: INodeNo) -> Option<Content> {
        Some(self.table.read().files.get(&inode)?.content.clone())
    }

    pub(super) fn is_granted(&self, inode: INodeNo, uid: u32) -> bool {
        self.table
            .read()
            .files
            .get(&inode)
            .is_some_and(|file| file.users.values().any(|(user, _)| *user == uid))
    }

    pub(super) fn is_in_use(&self, inode: INodeNo) -> bool {
        self.table.read().files.get(&inode).is_some_and(|file| !file.users.is_empty())
    }

    pub(super) fn inodes(&self) -> Vec<INodeNo> {
        self.table.read().files.keys().copied().collect()
    }

    fn remove(&self, choose: impl FnOnce(&mut Table) -> Vec<INodeNo>) {
        let mut table = self.table.write();
        let inodes = choose(&mut table);
        let removed = Vec::from_iter(inodes.iter().filter_map(|inode| table.files.remove(inode)));
        for key in removed.iter().filter_map(|file| file.key.as_ref()) {
            table.memory.remove(key);
        }
        table.idle.retain(|inode| !inodes.contains(inode));
        // The kernel waits for lookups in progress, and they need the table.
        drop(table);
        for (kernel, inode) in self.kernel.get().into_iter().cycle().zip(inodes) {
            // It fails if the kernel has already forgotten the name.
            let _ = kernel.inval_entry(INodeNo::ROOT, name_of(inode).as_ref());
        }
    }
}

/// Lets one uid open one file, until it is dropped.
pub struct Grant {
    files: Arc<Files>,
    inode: INodeNo,
    id: u64,
    /// The file had no user before.
    pub is_first: bool,
}

impl Grant {
    /// Reads the same bytes from elsewhere.
    pub fn replace(&self, content: Content) {
        let mut table = self.files.table.write();
        let file = table.files.get_mut(&self.inode).expect("a granted file is never removed");
        file.users.entry(self.id).and_modify(|(_, own)| *own = content.clone());
        file.content = content;
    }

    pub fn name(&self) -> String {
        name_of(self.inode)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.files.remove(|table| {
            let file = table.files.get_mut(&self.inode).expect("a granted file is never removed");
            file.users.remove(&self.id);
            if file.key.is_none() {
                return vec![self.inode];
            }
            match file.users.values().next() {
                Some((_, content)) => file.content = content.clone(),
                None => table.idle.push_back(self.inode),
            }
            let excess = table.idle.len().saturating_sub(IDLE_MEMORY_FILES);
            table.idle.iter().copied().take(excess).collect()
        });
    }
}

/// Directory offsets are these numbers too, so they must be positive as signed ones.
fn new_inode() -> INodeNo {
    INodeNo(rand::random_range(1 << 60..1 << 63))
}

pub(super) fn name_of(inode: INodeNo) -> String {
    format!("{:x}", inode.0)
}

pub(super) fn inode_of(name: &OsStr) -> Option<INodeNo> {
    let inode = INodeNo(u64::from_str_radix(name.to_str()?, 16).ok()?);
    (*name == *name_of(inode)).then_some(inode)
}
