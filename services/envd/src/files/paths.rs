//! What a request's path and user mean.

use std::{
    fs,
    os::unix::fs::chown,
    path::{Component, Path, PathBuf},
};

use coppice_proto::Reason;
use tonic::Result;

use crate::{
    accounts::{Accounts, User},
    errors::{Explain, invalid},
    identity::Identity,
};

/// The user of one call, with the accounts that name files' owners.
pub struct Caller {
    pub accounts: Accounts,
    pub user: User,
    default_directory: String,
}

impl Caller {
    pub fn new(identity: &Identity, user: &str) -> Result<Self> {
        let accounts = Accounts::load();
        Ok(Self {
            user: accounts.user(identity.user(user))?,
            accounts,
            default_directory: identity.directory.clone(),
        })
    }

    /// An empty path is where commands start.
    pub fn resolve(&self, path: &str) -> Result<PathBuf> {
        resolve(if path.is_empty() { &self.default_directory } else { path }, &self.user.home)
    }

    /// For calls that destroy, where a forgotten path must not mean the user's home.
    pub fn resolve_named(&self, path: &str) -> Result<PathBuf> {
        if path.is_empty() { Err(invalid("the path is empty")) } else { self.resolve(path) }
    }

    pub fn make_parents(&self, path: &Path) -> Result<()> {
        let missing: Vec<_> =
            path.ancestors().skip(1).take_while(|parent| !parent.is_dir()).collect();
        missing.into_iter().rev().try_for_each(|parent| self.make_directory(parent).map(drop))
    }

    /// Returns false if the directory exists.
    pub fn make_directory(&self, path: &Path) -> Result<bool> {
        match fs::create_dir(path) {
            Err(_) if path.is_dir() => Ok(false),
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                Err(not_a_directory(path))
            }
            made => made
                .and_then(|()| chown(path, Some(self.user.uid), Some(self.user.gid)))
                .map(|()| true)
                .at(path),
        }
    }
}

pub fn not_a_directory(path: &Path) -> tonic::Status {
    Reason::GuestRefused.error(format!("{} is not a directory", path.display()))
}

/// Makes a path absolute, and takes out `.` and `..` without looking at the disk.
pub fn resolve(path: &str, home: &Path) -> Result<PathBuf> {
    if path.len() >= libc::PATH_MAX as usize || path.contains('\0') {
        return Err(invalid("a path must be under 4096 bytes and hold no NUL byte"));
    }
    let path = Path::new(path);
    Ok(clean(&home.join(path.strip_prefix("~").unwrap_or(path))))
}

pub fn clean(path: &Path) -> PathBuf {
    let mut clean = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relative_paths_and_the_tilde_start_at_home() {
        let cases = [
            ("", "/home/a"),
            ("~", "/home/a"),
            ("~/x/", "/home/a/x"),
            ("~x", "/home/a/~x"),
            ("./x/../y", "/home/a/y"),
            ("/../etc//x", "/etc/x"),
        ];
        for (path, expected) in cases {
            assert_eq!(resolve(path, "/home/a".as_ref()).unwrap().to_str(), Some(expected));
        }
    }
}
