//! Where a graft's paths lie in a child. None may lie within another, or a link that one plants
//! could lead the other anywhere.

use std::{collections::HashMap, path::Path};

use coppice_proto::{Reason, v1::Graft};
use tonic::Result;

use super::Files;
use crate::limits::{self, MAX_GRAFT_PATHS, MAX_PATH_BYTES};

/// With its paths in their plain form, and without those that another includes.
pub fn checked(mut graft: Graft) -> Result<Graft> {
    if !(1..=MAX_GRAFT_PATHS).contains(&graft.paths.len()) {
        let message = format!("a graft has 1 to {MAX_GRAFT_PATHS} paths");
        return Err(Reason::InvalidArgument.error(message));
    }
    let mut paths = graft.paths.iter().map(|path| plain(path)).collect::<Result<Vec<_>>>()?;
    paths.sort_by(|a, b| Path::new(a).cmp(Path::new(b)));
    paths.dedup_by(|inner, outer| Path::new(inner).starts_with(outer));
    graft.paths = paths;
    Ok(graft)
}

fn plain(path: &str) -> Result<String> {
    limits::length("path of a graft", path, MAX_PATH_BYTES)?;
    let names: Vec<_> = path.split('/').filter(|name| !["", "."].contains(name)).collect();
    if !path.starts_with('/') || path.contains('\0') || names.is_empty() || names.contains(&"..") {
        let message =
            format!("a graft's path is absolute, below `/` and without `..`: {path:.128?}");
        return Err(Reason::InvalidArgument.error(message));
    }
    Ok(format!("/{}", names.join("/")))
}

/// The root, as a parent, is empty.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or_default()
}

/// Each path without the child's own links above it, found before anything is written. `None` for
/// one that those links put within another.
pub async fn places(
    files: &mut Files,
    paths: &[String],
    is_leftover: bool,
) -> Result<Vec<Option<String>>> {
    if let [only] = paths {
        return Ok(vec![Some(only.clone())]);
    }
    let (mut targets, mut places) = (HashMap::<String, String>::new(), Vec::new());
    for path in paths {
        let ((parent, name), mut reached) = (split(path), String::new());
        for step in parent.split('/').skip(1) {
            let next = format!("{reached}/{step}");
            if !targets.contains_key(&next) {
                targets.insert(next.clone(), target(files, &next).await?);
            }
            reached.clone_from(&targets[&next]);
        }
        places.push(format!("{reached}/{name}"));
    }
    if is_leftover && places != paths {
        let message = "it was cut short, and a link above its paths may have come from it";
        return Err(Reason::GuestRefused.error(message));
    }
    Ok(outermost(&places))
}

/// Where it leads if it is a link, and otherwise itself.
async fn target(files: &mut Files, path: &str) -> Result<String> {
    let target = match files.stat(path).await {
        Err(error) if Reason::of(&error) == Some(Reason::FileNotFound) => String::new(),
        info => info?.link_target,
    };
    limits::length("target of a link", &target, MAX_PATH_BYTES)?;
    Ok(if target.is_empty() { path.into() } else { target.trim_end_matches('/').into() })
}

/// Of equal ones, the first.
fn outermost(places: &[String]) -> Vec<Option<String>> {
    let is_covered = |(index, place): (usize, &String)| {
        places.iter().enumerate().any(|(other_index, other)| {
            Path::new(place).starts_with(other) && (other != place || other_index < index)
        })
    };
    places.iter().enumerate().map(|it| (!is_covered(it)).then(|| it.1.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(given: &[&str]) -> Result<Vec<String>> {
        let paths = given.iter().map(|&path| path.into()).collect();
        checked(Graft { paths, ..Graft::default() }).map(|graft| graft.paths)
    }

    #[test]
    fn a_path_within_another_is_left_to_that_one() {
        let given = ["/a/b/c", "//a/./b/", "/a/b.txt", "/a/b", "/a/b-2/c", "/a/b/d/e"];
        assert_eq!(paths(&given).unwrap(), ["/a/b", "/a/b-2/c", "/a/b.txt"]);
        let places = ["/a/b/c", "/a/b", "/a/bc", "/a/b"].map(String::from);
        assert_eq!(outermost(&places), [None, Some("/a/b".into()), Some("/a/bc".into()), None]);
    }

    #[test]
    fn paths_that_do_not_name_one_place_below_the_root_are_refused() {
        for bad in ["", "/", "/.", "a", "~/a", "/a/../b", "/a\0", &"/a".repeat(MAX_PATH_BYTES)] {
            assert!(paths(&[bad]).is_err(), "{bad:.20}");
        }
        assert!(paths(&[]).is_err() && paths(&["/a"; MAX_GRAFT_PATHS + 1]).is_err());
    }
}
