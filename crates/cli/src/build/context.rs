//! The directory that `COPY` reads from.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Seek},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context as _, Result, ensure};
use glob::Pattern;
use sha2::{Digest, Sha256};
use tar::{Archive, Builder, EntryType, Header};

use super::ignore::{Ignored, within};

pub struct Context {
    root: PathBuf,
    ignored: Ignored,
}

pub struct Upload {
    pub key: String,
    /// Temporary, and at its start.
    pub tar: File,
}

/// What one `COPY` takes.
#[derive(Default)]
pub struct Selection {
    /// The paths that its sources matched.
    pub sources: Vec<String>,
    entries: BTreeSet<PathBuf>,
    texts: Vec<(String, String)>,
}

impl Selection {
    pub fn add_text(&mut self, name: &str, text: String) {
        // Apart from the context's files, which may have the same name.
        let path = format!(".heredoc-{}/{name}", self.texts.len());
        self.sources.push(path.clone());
        self.texts.push((path, text));
    }
}

impl Context {
    pub fn open(root: &Path, dockerfile: &Path) -> Result<Self> {
        let root =
            root.canonicalize().with_context(|| format!("cannot open {}", root.display()))?;
        ensure!(
            root.is_dir(),
            "the context {} is no directory; name a Dockerfile with -f",
            root.display()
        );
        let own = PathBuf::from(format!("{}.dockerignore", dockerfile.display()));
        let Some(path) = [own, root.join(".dockerignore")].into_iter().find(|it| it.exists())
        else {
            return Ok(Self { root, ignored: Ignored::default() });
        };
        let ignored =
            fs::read_to_string(&path).map_err(Into::into).and_then(|it| Ignored::parse(&it));
        Ok(Self { root, ignored: ignored.with_context(|| path.display().to_string())? })
    }

    /// Gives the files and directories that `source` names.
    pub fn select(&self, source: &str, selection: &mut Selection) -> Result<Vec<PathBuf>> {
        let path = within(source.as_ref());
        let matches = if self.root.join(&path).symlink_metadata().is_ok() {
            vec![self.root.join(&path)]
        } else {
            let root = Pattern::escape(&self.root.to_string_lossy());
            glob::glob(&format!("{root}/{}", path.display()))?.collect::<Result<_, _>>()?
        };
        let (mut taken, mut any_ignored) = (Vec::new(), false);
        for found in matches {
            let path = found.strip_prefix(&self.root)?;
            // As in Docker, a link that is named is followed, and links inside a directory are not.
            let real = found.canonicalize().with_context(|| path.display().to_string())?;
            ensure!(real.starts_with(&self.root), "{} leads out of the context", path.display());
            if self.walk(path, real.is_dir(), &mut selection.entries)? {
                selection.sources.push(Path::new(".").join(path).to_string_lossy().into());
                taken.push(real);
            } else {
                any_ignored = true;
            }
        }
        let why =
            if any_ignored { "is left out by .dockerignore" } else { "is not in the context" };
        // As in Docker, a pattern may match nothing.
        ensure!(!taken.is_empty() || source.contains(['*', '?', '[']), "{source} {why}");
        Ok(taken)
    }

    /// Whether anything at or under `path` was taken.
    fn walk(
        &self,
        path: &Path,
        is_directory: bool,
        entries: &mut BTreeSet<PathBuf>,
    ) -> Result<bool> {
        let mut taken = !self.ignored.covers(path);
        if is_directory && (taken || self.ignored.has_exceptions()) {
            let unreadable = || format!("cannot read {}", self.root.join(path).display());
            for child in fs::read_dir(self.root.join(path)).with_context(unreadable)? {
                let child = child.with_context(unreadable)?;
                let kind = child.file_type().with_context(unreadable)?;
                if !kind.is_socket() {
                    taken |= self.walk(&path.join(child.file_name()), kind.is_dir(), entries)?;
                }
            }
        }
        if taken && !path.as_os_str().is_empty() {
            entries.insert(path.into());
        }
        Ok(taken)
    }

    pub fn pack(&self, selection: &Selection) -> Result<Upload> {
        let mut tar = Builder::new(BufWriter::new(tempfile::tempfile()?));
        let named: BTreeSet<_> = selection.sources.iter().map(|it| within(it.as_ref())).collect();
        for path in &selection.entries {
            let appended = append(&mut tar, &self.root.join(path), path, named.contains(path));
            appended.with_context(|| format!("cannot read {}", path.display()))?;
        }
        for (path, text) in &selection.texts {
            let mut header =
                header(EntryType::Regular, 0o644, text.len() as u64, SystemTime::now());
            tar.append_data(&mut header, path, text.as_bytes())?;
        }
        let mut tar = tar.into_inner()?.into_inner()?;
        tar.rewind()?;
        let key = digest(&tar)?;
        tar.rewind()?;
        Ok(Upload { key, tar })
    }
}

/// Files keep their times, but as in Docker a new time alone is no change.
fn digest(tar: &File) -> io::Result<String> {
    let (mut digest, mut buffer) = (Sha256::new(), vec![0; 256 << 10]);
    for entry in Archive::new(BufReader::new(tar)).entries()? {
        let mut entry = entry?;
        let (path, link, header) = (entry.path()?, entry.link_name()?, entry.header());
        let (kind, mode, size) = (header.entry_type().as_byte(), header.mode()?, entry.size());
        digest.update(format!("{path:?} {link:?} {kind} {mode} {size}\n"));
        while let length @ 1.. = entry.read(&mut buffer)? {
            digest.update(&buffer[..length]);
        }
    }
    Ok(hex::encode(digest.finalize()))
}

fn append(
    tar: &mut Builder<impl io::Write>,
    real: &Path,
    name: &Path,
    follow: bool,
) -> io::Result<()> {
    let metadata = if follow { real.metadata()? } else { real.symlink_metadata()? };
    let (mode, time) = (metadata.permissions().mode() & 0o7777, metadata.modified()?);
    let header = |kind, size| header(kind, mode, size, time);
    if metadata.is_symlink() {
        tar.append_link(&mut header(EntryType::Symlink, 0), name, real.read_link()?)
    } else if metadata.is_dir() {
        tar.append_data(&mut header(EntryType::Directory, 0), name, io::empty())
    } else if metadata.is_file() {
        let mut content = File::open(real)?.take(metadata.len());
        tar.append_data(&mut header(EntryType::Regular, metadata.len()), name, &mut content)?;
        if content.limit() > 0 {
            Err(io::Error::other("it shrank while it was read"))
        } else {
            Ok(())
        }
    } else {
        Err(io::Error::other("it is a device or a pipe"))
    }
}

fn header(kind: EntryType, mode: u32, size: u64, time: SystemTime) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs());
    header
}
