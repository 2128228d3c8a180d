//! What is in the directory, and who may open it.
//!
//! A file's name is its inode number, which is random and so cannot be guessed.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    ffi::OsStr,
    sync::{Arc, OnceLock},
};

use coppice_layers::{Disk, Stack};
use fuser::{INodeNo, Notifier};
use parking_lot::RwLock;

/// How many memory files without users stay, so that the kernel keeps their pages.
const IDLE_MEMORY_FILES: usize = 256;

#[derive(Clone)]
pub enum Content {
    Disk(Arc<Disk>),
    Memory { stack: Arc<Stack>, size: u64 },
}

impl Content {
    pub fn size(&self) -> u64 {
        match self {
            Self::Disk(disk) => disk.size(),
            Self::Memory { size, .. } => *size,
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
    content: Content,
    key: Option<MemoryKey>,
    /// Once for each grant.
    users: Vec<u32>,
}

impl Files {
    pub(super) fn notify_through(&self, kernel: Notifier) {
        let _ = self.kernel.set(kernel);
    }

    pub fn add_disk(self: &Arc<Self>, disk: Arc<Disk>, uid: u32) -> Grant {
        let (inode, content) = (new_inode(), Content::Disk(disk));
        self.table.write().files.insert(inode, File { content, key: None, users: vec![uid] });
        Grant { files: self.clone(), inode, uid }
    }

    /// The same layers give the same file, and so the same pages.
    pub fn add_memory(
        self: &Arc<Self>,
        layers: &[String],
        stack: Arc<Stack>,
        size: u64,
        uid: u32,
    ) -> Grant {
        let key: MemoryKey = (layers.into(), size);
        let mut table = self.table.write();
        let inode = *table.memory.entry(key.clone()).or_insert_with(new_inode);
        let mut users = table.files.remove(&inode).map(|file| file.users).unwrap_or_default();
        users.push(uid);
        // Always the caller's stack, whose layers are pinned. An idle file's may not be.
        let content = Content::Memory { stack, size };
        table.files.insert(inode, File { content, key: Some(key), users });
        table.idle.retain(|&idle| idle != inode);
        Grant { files: self.clone(), inode, uid }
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
        self.table.read().files.get(&inode).is_some_and(|file| file.users.contains(&uid))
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
    uid: u32,
}

impl Grant {
    pub fn name(&self) -> String {
        name_of(self.inode)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.files.remove(|table| {
            let file = table.files.get_mut(&self.inode).expect("a granted file is never removed");
            let own = file.users.iter().position(|&uid| uid == self.uid);
            file.users.swap_remove(own.expect("each grant added its uid"));
            if file.key.is_none() {
                return vec![self.inode];
            }
            if file.users.is_empty() {
                table.idle.push_back(self.inode);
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
