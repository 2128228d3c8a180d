//! Walks a directory depth first, sorted by name.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use coppice_proto::{
    CHUNK_BYTES,
    v1::{ListFilesRequest, ListFilesResponse},
};
use prost::Message;
use tonic::Result;

use super::{Batches, info, paths::Caller};
use crate::{accounts::Accounts, errors::Explain};

pub struct Listing {
    accounts: Accounts,
    walk: Walk,
}

impl Listing {
    pub fn open(caller: Caller, request: &ListFilesRequest) -> Result<Self> {
        let path = caller.resolve(&request.path)?;
        info::require_directory(&path)?;
        let walk = Walk::new(&path, request.depth.max(1) as usize).at(&path)?;
        Ok(Self { accounts: caller.accounts, walk })
    }
}

impl Batches for Listing {
    type Batch = ListFilesResponse;

    fn next_batch(&mut self) -> Result<(ListFilesResponse, bool)> {
        let (mut entries, mut bytes) = (Vec::new(), 0);
        // What has gone since its directory was read is left out.
        for entry in
            self.walk.by_ref().filter_map(|path| info::describe(&path, &self.accounts).ok())
        {
            bytes += entry.encoded_len();
            entries.push(entry);
            if bytes >= CHUNK_BYTES / 4 {
                return Ok((ListFilesResponse { entries }, true));
            }
        }
        Ok((ListFilesResponse { entries }, false))
    }
}

/// Follows a link only at its root.
struct Walk {
    /// For each open directory, its remaining entries in reverse and whether each is a directory.
    levels: Vec<Vec<(PathBuf, bool)>>,
    depth: usize,
}

impl Walk {
    fn new(root: &Path, depth: usize) -> io::Result<Self> {
        Ok(Self { levels: vec![entries(root)?], depth })
    }
}

impl Iterator for Walk {
    type Item = PathBuf;

    fn next(&mut self) -> Option<PathBuf> {
        loop {
            let Some((path, is_directory)) = self.levels.last_mut()?.pop() else {
                self.levels.pop();
                continue;
            };
            if is_directory && self.levels.len() < self.depth {
                self.levels.extend(entries(&path));
            }
            return Some(path);
        }
    }
}

fn entries(directory: &Path) -> io::Result<Vec<(PathBuf, bool)>> {
    let mut entries = fs::read_dir(directory)?
        .map(|entry| {
            entry.map(|entry| (entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir())))
        })
        .collect::<io::Result<Vec<_>>>()?;
    entries.sort_by(|(a, _), (b, _)| b.as_os_str().cmp(a.as_os_str()));
    Ok(entries)
}
