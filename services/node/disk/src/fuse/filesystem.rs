//! Answers the kernel. It caches names and attributes for all users alike but asks about every
//! open, so that is where access is decided.

use std::{
    ffi::OsStr,
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_layers::BLOCK_BYTES;
use fuser::{
    AccessFlags, Errno, FallocateFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags,
    Generation, INodeNo, KernelConfig, LockOwner, OpenAccMode, OpenFlags, ReplyAttr, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite, Request, RequestId, SetAttr,
    WriteFlags,
};

use super::{
    files::{Content, inode_of, name_of},
    requests::Requests,
};

/// Attributes never change, and the kernel is told when a name goes.
const FOREVER: Duration = Duration::from_secs(365 * 24 * 60 * 60);
/// A restored guest touches scattered pages. Less costs round trips, and more costs page cache for
/// little gain: `docs/storage.md` has the counts.
const READ_AHEAD_BYTES: u32 = 32 << 10;
const MAX_REQUEST_BYTES: u32 = 1 << 20;
/// Read-ahead counts against this limit, which all VMs share.
const MAX_BACKGROUND_REQUESTS: u16 = 1024;

pub struct Directory(pub Arc<Requests>);

impl Directory {
    fn attributes(&self, ino: INodeNo) -> Result<FileAttr, Errno> {
        let (kind, perm, size) = match self.0.files.content(ino) {
            Some(Content::Disk(disk)) => (FileType::RegularFile, 0o600, disk.size()),
            Some(Content::Memory(memory)) => (FileType::RegularFile, 0o400, memory.size),
            None if ino == INodeNo::ROOT => (FileType::Directory, 0o711, 0),
            None => return Err(Errno::ENOENT),
        };
        let time = SystemTime::UNIX_EPOCH;
        Ok(FileAttr {
            ino,
            size,
            blocks: size / 512,
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind,
            perm,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: BLOCK_BYTES as u32,
            flags: 0,
        })
    }

    fn admit(&self, request: &Request, ino: INodeNo, writing: bool) -> Result<FopenFlags, Errno> {
        let content = self.0.files.content(ino).ok_or(Errno::ENOENT)?;
        if !request.uid().is_some_and(|uid| uid == 0 || self.0.files.is_granted(ino, uid)) {
            return Err(Errno::EACCES);
        }
        match content {
            Content::Disk(_) => Ok(FopenFlags::FOPEN_DIRECT_IO),
            // A shared mapping would change the cached pages of every other VM.
            Content::Memory(_) if writing => Err(Errno::EACCES),
            Content::Memory(_) => Ok(FopenFlags::FOPEN_KEEP_CACHE),
        }
    }
}

impl Filesystem for Directory {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // A value that the kernel refuses leaves its default.
        let _ = config.set_max_readahead(READ_AHEAD_BYTES);
        let _ = config.set_max_write(MAX_REQUEST_BYTES);
        let _ = config.set_max_background(MAX_BACKGROUND_REQUESTS);
        let _ = config.add_capabilities(fuser::InitFlags::FUSE_PARALLEL_DIROPS);
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        self.0.interrupt(id);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let inode = inode_of(name).filter(|&inode| inode != INodeNo::ROOT).ok_or(Errno::ENOENT);
        match inode.and_then(|inode| self.attributes(inode)) {
            Ok(attributes) => reply.entry(&FOREVER, &attributes, Generation(0)),
            Err(errno) => reply.error(errno),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.attributes(ino) {
            Ok(attributes) => reply.attr(&FOREVER, &attributes),
            Err(errno) => reply.error(errno),
        }
    }

    fn setattr(
        &self,
        _: &Request,
        _: INodeNo,
        _: SetAttr,
        _: Option<FileHandle>,
        _: bool,
        reply: ReplyAttr,
    ) {
        reply.error(Errno::EPERM);
    }

    fn access(&self, request: &Request, ino: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        if ino == INodeNo::ROOT {
            return reply.ok();
        }
        answer(reply, self.admit(request, ino, mask.contains(AccessFlags::W_OK)).map(drop));
    }

    fn opendir(&self, request: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match request.uid() {
            Some(0) => reply.opened(FileHandle(0), FopenFlags::empty()),
            _ => reply.error(Errno::EACCES),
        }
    }

    fn readdir(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        after: u64,
        mut reply: ReplyDirectory,
    ) {
        let mut inodes = self.0.files.inodes();
        inodes.sort_unstable_by_key(|inode| inode.0);
        for inode in inodes.into_iter().filter(|inode| inode.0 > after) {
            if reply.add(inode, inode.0, FileType::RegularFile, name_of(inode)) {
                break;
            }
        }
        reply.ok();
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.admit(request, ino, flags.acc_mode() != OpenAccMode::O_RDONLY) {
            Ok(flags) => reply.opened(FileHandle(0), flags | FopenFlags::FOPEN_NOFLUSH),
            Err(errno) => reply.error(errno),
        }
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.0.read(request.request_id(), ino, offset, size, reply);
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let length = data.len() as u32;
        let done = move |outcome| match outcome {
            Ok(()) => reply.written(length),
            Err(errno) => reply.error(errno),
        };
        self.0.change(
            request.request_id(),
            ino,
            data,
            move |disk, data| disk.write(offset, data),
            done,
        );
    }

    fn fallocate(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let zeroing = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE;
        if !mode.intersects(zeroing) {
            return reply.error(Errno::EOPNOTSUPP);
        }
        let done = |outcome| answer(reply, outcome);
        self.0.change(
            request.request_id(),
            ino,
            &[],
            move |disk, _| disk.zero(offset, length),
            done,
        );
    }

    /// Every write has reached the layer by the time it returns, and durability is Upload's job.
    /// This answer makes the kernel report success from now on without asking.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }
}

fn answer(reply: ReplyEmpty, outcome: Result<(), Errno>) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(errno) => reply.error(errno),
    }
}
