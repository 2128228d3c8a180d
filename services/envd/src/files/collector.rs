//! Turns inotify's reports on a directory tree into file events. All of it may wait for the disk.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use coppice_proto::v1::{FileChange, FileEvent};
use nix::{
    errno::Errno,
    sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, InotifyEvent, WatchDescriptor},
};

use super::info;
use crate::accounts::Accounts;

const CHANGES: [(Flags, FileChange); 5] = [
    (Flags::IN_CREATE.union(Flags::IN_MOVED_TO), FileChange::Created),
    (Flags::IN_MODIFY, FileChange::Written),
    (Flags::IN_DELETE.union(Flags::IN_DELETE_SELF), FileChange::Removed),
    (Flags::IN_MOVED_FROM.union(Flags::IN_MOVE_SELF), FileChange::Renamed),
    (Flags::IN_ATTRIB, FileChange::Attributes),
];
/// Leaves out files that have no name, such as an upload in progress.
const NAMED_ONLY: Flags = Flags::from_bits_retain(libc::IN_EXCL_UNLINK);
/// As many as the kernel queues, so that one pass ends under any flood and misses nothing older.
const MAX_REPORTS: usize = 16_384;

pub struct Collector {
    pub inotify: Inotify,
    root: PathBuf,
    recursive: bool,
    /// Set if events carry a description.
    accounts: Option<Accounts>,
    /// Relative to the root.
    directories: HashMap<WatchDescriptor, PathBuf>,
}

/// Takes an event, or `None` where some were lost.
type Sink<'a> = &'a mut dyn FnMut(Option<FileEvent>);

impl Collector {
    pub fn new(root: PathBuf, recursive: bool, accounts: Option<Accounts>) -> nix::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        let mut collector =
            Self { inotify, root, recursive, accounts, directories: HashMap::new() };
        collector.watch_tree(PathBuf::new(), None)?;
        Ok(collector)
    }

    /// Returns whether reports may remain.
    pub fn collect(&mut self, sink: Sink) -> bool {
        let mut count = 0;
        while count <= MAX_REPORTS {
            let Ok(reports) = self.inotify.read_events() else { return false };
            count += reports.len();
            reports.into_iter().for_each(|report| self.translate(report, sink));
        }
        true
    }

    fn translate(&mut self, report: InotifyEvent, sink: Sink) {
        if report.mask.contains(Flags::IN_Q_OVERFLOW) {
            return sink(None);
        }
        if report.mask.contains(Flags::IN_IGNORED) {
            self.directories.remove(&report.wd);
        }
        let Some(directory) = self.directories.get(&report.wd) else { return };
        let name = match report.name {
            Some(name) => directory.join(name),
            None if directory.as_os_str().is_empty() => ".".into(),
            // Its parent reports the same change.
            None => return,
        };
        let Some(&(_, change)) = CHANGES.iter().find(|(flags, _)| report.mask.intersects(*flags))
        else {
            return;
        };
        sink(Some(self.event(&name, change)));
        if !self.recursive || !report.mask.contains(Flags::IN_ISDIR) {
            return;
        }
        if change == FileChange::Renamed {
            for (descriptor, _) in self.directories.extract_if(|_, path| path.starts_with(&name)) {
                let _ = self.inotify.rm_watch(descriptor);
            }
        } else if change == FileChange::Created {
            let is_new = report.mask.contains(Flags::IN_CREATE);
            if self.watch_tree(name, if is_new { Some(&mut *sink) } else { None }).is_err() {
                sink(None);
            }
        }
    }

    /// A new directory may fill before it is watched, so `sink` hears of what is in it already.
    fn watch_tree(&mut self, top: PathBuf, mut sink: Option<Sink>) -> nix::Result<()> {
        let flags =
            CHANGES.iter().fold(NAMED_ONLY | Flags::IN_ONLYDIR, |all, (flags, _)| all | *flags);
        let mut pending = vec![top];
        while let Some(directory) = pending.pop() {
            let path = self.root.join(&directory);
            match self.inotify.add_watch(&path, flags) {
                Err(Errno::ENOENT | Errno::ENOTDIR) if path != self.root => continue,
                descriptor => self.directories.insert(descriptor?, directory.clone()),
            };
            if !self.recursive {
                break;
            }
            for entry in fs::read_dir(path).into_iter().flatten().flatten() {
                let name = directory.join(entry.file_name());
                if let Some(sink) = &mut sink {
                    sink(Some(self.event(&name, FileChange::Created)));
                    if entry.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
                        sink(Some(self.event(&name, FileChange::Written)));
                    }
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(name);
                }
            }
        }
        Ok(())
    }

    fn event(&self, name: &Path, change: FileChange) -> FileEvent {
        let exists = !matches!(change, FileChange::Removed | FileChange::Renamed);
        let accounts = self.accounts.as_ref().filter(|_| exists);
        let info =
            accounts.and_then(|accounts| info::describe(&self.root.join(name), accounts).ok());
        FileEvent { name: name.display().to_string(), change: change.into(), info }
    }
}
