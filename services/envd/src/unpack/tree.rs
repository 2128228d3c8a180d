//! The tree that one archive changes: where its names lead, and what its whiteouts remove.

use std::{
    collections::{BTreeMap, HashSet},
    ffi::OsStr,
    fs,
    hash::BuildHasher,
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, lchown},
    },
    path::{Component, Path, PathBuf},
};

use nix::sys::time::TimeSpec;

use super::{Kind, entry};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// AUFS's own records, which old layers carry.
const RESERVED: &[u8] = b".wh..wh.";
const MAX_LINKS: usize = 255;

pub struct Tree<'a> {
    root: &'a Path,
    pub kind: Kind,
    /// Set at the end, because filling a directory changes its time.
    directory_times: BTreeMap<PathBuf, TimeSpec>,
    /// Hashes of the paths that this archive made, and of their ancestors.
    own: HashSet<u64>,
    /// The last parent named and where it led. Most entries share it.
    last_parent: (PathBuf, PathBuf),
}

impl<'a> Tree<'a> {
    pub fn new(root: &'a Path, kind: Kind) -> Self {
        let last_parent = (PathBuf::new(), root.to_owned());
        Self { root, kind, directory_times: BTreeMap::new(), own: HashSet::new(), last_parent }
    }

    /// Follows links, also broken ones, in all but a name's last part, and never above the root.
    pub fn locate(&mut self, name: &Path) -> io::Result<PathBuf> {
        if name.components().any(|part| part == Component::ParentDir) {
            return Err(io::Error::other(format!("{name:?} holds `..`")));
        }
        let (Some(parent), Some(last)) = (name.parent(), name.file_name()) else {
            return Ok(self.root.to_owned());
        };
        if self.last_parent.0 != parent {
            let mut path = self.root.to_owned();
            self.follow(&mut path, parent, &mut 0)?;
            self.last_parent = (parent.to_owned(), path);
        }
        Ok(self.last_parent.1.join(last))
    }

    fn follow(&self, path: &mut PathBuf, name: &Path, links: &mut usize) -> io::Result<()> {
        for part in name.components() {
            match part {
                Component::RootDir => self.root.clone_into(path),
                Component::ParentDir if path != self.root => drop(path.pop()),
                Component::Normal(part) => match path.join(part).read_link() {
                    Ok(_) if *links == MAX_LINKS => return Err(nix::Error::ELOOP.into()),
                    Ok(target) => {
                        *links += 1;
                        self.follow(path, &target, links)?;
                    }
                    Err(_) => path.push(part),
                },
                _ => {}
            }
        }
        Ok(())
    }

    /// Makes missing parents and removes what is in the way. Directories merge: says whether one
    /// was kept.
    pub fn make_room(&mut self, path: &Path, for_directory: bool) -> io::Result<bool> {
        let root = self.root;
        for ancestor in path.ancestors().take_while(|ancestor| *ancestor != root) {
            if !self.own.insert(self.own.hasher().hash_one(ancestor)) {
                break;
            }
        }
        match (fs::symlink_metadata(path), path.parent().filter(|_| path != root)) {
            (Ok(old), _) if old.is_dir() && for_directory => return Ok(true),
            (_, None) => return Err(io::Error::other("the root must be a directory")),
            (Ok(_), _) => self.remove(path)?,
            (Err(_), Some(parent)) => self.enter(parent)?,
        }
        Ok(false)
    }

    /// Obeys an entry of an OCI layer if it is a whiteout, and says whether it was.
    pub fn white_out(&mut self, path: &Path) -> io::Result<bool> {
        let name = path.file_name().unwrap_or_default().as_bytes();
        match (path.parent(), name.strip_prefix(WHITEOUT)) {
            (Some(parent), _) if name == OPAQUE => self.remove_lower_children(parent)?,
            _ if path.iter().any(|part| part.as_bytes().starts_with(RESERVED)) => {}
            (_, Some(b"" | b"." | b"..")) => return Err(io::Error::other("it hides no name")),
            (Some(parent), Some(hidden)) => {
                self.remove_lower(&parent.join(OsStr::from_bytes(hidden)))?
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// A whiteout hides only lower layers, wherever it comes in its own.
    fn remove_lower(&mut self, path: &Path) -> io::Result<()> {
        match fs::symlink_metadata(path) {
            Ok(_) if !self.own.contains(&self.own.hasher().hash_one(path)) => self.remove(path),
            Ok(own) if own.is_dir() => self.remove_lower_children(path),
            _ => Ok(()),
        }
    }

    fn remove_lower_children(&mut self, directory: &Path) -> io::Result<()> {
        if !directory.is_dir() {
            return Ok(());
        }
        fs::read_dir(directory)?.try_for_each(|child| self.remove_lower(&child?.path()))
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        self.enter(path.parent().unwrap_or(self.root))?;
        if !fs::symlink_metadata(path)?.is_dir() {
            return fs::remove_file(path);
        }
        let below = self.directory_times.range(path.to_owned()..).map(|(directory, _)| directory);
        let gone: Vec<_> =
            below.take_while(|directory| directory.starts_with(path)).cloned().collect();
        gone.iter().for_each(|directory| _ = self.directory_times.remove(directory));
        fs::remove_dir_all(path)
    }

    /// Comes before a change within `directory`, which keeps its time unless an entry gives one.
    fn enter(&mut self, directory: &Path) -> io::Result<()> {
        if self.directory_times.contains_key(directory) {
            return Ok(());
        }
        if let Some(parent) = directory.parent().filter(|_| !directory.exists()) {
            self.enter(parent)?;
            fs::create_dir(directory)?;
            if let Kind::Files { user: (uid, gid), .. } = self.kind {
                lchown(directory, Some(uid), Some(gid))?;
            }
        }
        let old = fs::metadata(directory)?;
        self.set_directory_time(directory, TimeSpec::new(old.mtime(), old.mtime_nsec()));
        Ok(())
    }

    pub fn set_directory_time(&mut self, directory: &Path, time: TimeSpec) {
        self.directory_times.insert(directory.to_owned(), time);
    }

    pub fn finish(self) -> io::Result<()> {
        self.directory_times
            .iter()
            .try_for_each(|(directory, time)| entry::set_time(directory, time))
    }
}
