use std::{fs, os::unix::fs::MetadataExt};

use nix::unistd::{getgid, getuid};
use tar::{Builder, EntryType, Header};
use tempfile::{TempDir, tempdir};

use super::*;

/// Each word is a `file`, `directory/`, `link->target` or `hard=>target`.
fn archive(entries: &str, time: u64) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    for entry in entries.split_whitespace() {
        let mut header = Header::new_gnu();
        header.set_mode(0o755);
        header.set_uid(getuid().as_raw().into());
        header.set_gid(getgid().as_raw().into());
        header.set_mtime(time);
        header.set_size(0);
        let (kind, (name, target)) = match (entry.split_once("->"), entry.split_once("=>")) {
            (Some(link), _) => (EntryType::Symlink, link),
            (_, Some(link)) => (EntryType::Link, link),
            _ if entry.ends_with('/') => (EntryType::Directory, (entry, "")),
            _ => (EntryType::Regular, (entry, "")),
        };
        header.set_entry_type(kind);
        header.set_link_name_literal(target).unwrap();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_cksum();
        tar.append(&header, io::empty()).unwrap();
    }
    tar.into_inner().unwrap()
}

/// Layer N has the time N.
fn stack(layers: &[&str]) -> TempDir {
    let root = tempdir().unwrap();
    for (layer, time) in layers.iter().zip(1..) {
        unpack(&archive(layer, time)[..], root.path(), Kind::Layer).unwrap();
    }
    root
}

fn listing(root: &TempDir) -> String {
    let (mut names, mut pending) = (Vec::new(), vec![root.path().to_owned()]);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
            let (path, is_directory) = (entry.path(), entry.file_type().unwrap().is_dir());
            let name = path.strip_prefix(root).unwrap().display();
            names.push(format!("{name}{}", if is_directory { "/" } else { "" }));
            pending.extend(is_directory.then_some(path));
        }
    }
    names.sort();
    names.join(" ")
}

fn metadata(root: &TempDir, name: &str) -> fs::Metadata {
    fs::symlink_metadata(root.path().join(name)).unwrap()
}

#[test]
fn a_whiteout_removes_only_what_lower_layers_made() {
    let upper = ".wh.file .wh.tree .wh.link .wh.absent no/.wh.parent new .wh.new .wh..wh.plnk/1";
    let root = stack(&["file tree/deep/file kept/file link->kept", upper]);
    assert_eq!(listing(&root), "kept/ kept/file new");
}

#[test]
fn an_opaque_directory_spares_its_own_layer_in_either_order() {
    for upper in ["d/.wh..wh..opq d/sub/new d/same", "d/sub/new d/same d/.wh..wh..opq"] {
        let root = stack(&["d/old d/same d/sub/old beside", upper]);
        assert_eq!(listing(&root), "beside d/ d/same d/sub/ d/sub/new");
    }
}

#[test]
fn files_directories_and_links_replace_each_other() {
    let root = stack(&["a b/c/d e/f g->e", "a/ a/x b/c/y b g/ g/z"]);
    assert_eq!(listing(&root), "a/ a/x b e/ e/f g/ g/z");
}

#[test]
fn links_in_parents_lead_to_places_under_the_root() {
    let lower = "usr/lib/old usr/lib/gone lib->/usr/lib usr/up->../../made";
    let root = stack(&[lower, "lib/new lib/.wh.gone usr/up/file hard=>lib/old"]);
    assert_eq!(
        listing(&root),
        "hard lib made/ made/file usr/ usr/lib/ usr/lib/new usr/lib/old usr/up"
    );
    assert_eq!(metadata(&root, "hard").ino(), metadata(&root, "usr/lib/old").ino());
}

#[test]
fn a_directory_keeps_its_time_unless_a_layer_lists_it() {
    let root = stack(&[
        "./ added/ emptied/ emptied/x listed/",
        "added/y/z emptied/.wh.x listed/ listed/y",
    ]);
    let times = [".", "added", "emptied", "listed"].map(|name| metadata(&root, name).mtime());
    assert_eq!(times, [1, 1, 1, 2]);
}

#[test]
fn only_a_layer_may_be_empty_lack_its_end_or_hide_files() {
    let (root, whole) = (tempdir().unwrap(), archive(".wh.a b", 1));
    for length in [0, 1024] {
        assert!(unpack(&whole[..length], root.path(), Kind::Layer).is_ok());
    }
    assert_eq!(listing(&root), "b");
    for (length, kind) in [(0, Kind::Root), (1024, Kind::Root), (600, Kind::Layer)] {
        let error = unpack(&whole[..length], root.path(), kind).unwrap_err();
        assert!(error.message().contains("truncated"), "{error}");
    }
    assert_eq!(listing(&root), ".wh.a b");
}

#[test]
fn entries_that_make_no_sense_are_refused() {
    for layer in
        ["a/../b", "d/.wh...", "loop->loop loop/file", "hard=>missing", "file file/below", "."]
    {
        let error =
            unpack(&archive(layer, 1)[..], tempdir().unwrap().path(), Kind::Layer).unwrap_err();
        assert_eq!(Reason::of(&error), Some(Reason::InvalidArgument), "{layer}");
    }
}

#[test]
fn files_stay_in_their_directory_whatever_links_are_there_or_come() {
    let outer = stack(&["secret inside/"]);
    let (inside, outside) = (outer.path().join("inside"), outer.path().display());
    std::os::unix::fs::symlink(outer.path(), inside.join("old")).unwrap();
    fs::hard_link(outer.path().join("secret"), inside.join("twin")).unwrap();
    let kind = Kind::Files { user: (getuid().as_raw(), getgid().as_raw()), keep_owners: false };
    let send = |entries: &str| unpack(&archive(entries, 7)[..], &inside, kind);
    send(&format!("./ old/a up->.. up/b new->{outside} new/c {outside}/d twin .wh.e")).unwrap();
    for refused in ["../f", "hard=>up/secret", "hard=>../secret", "hard=>old/secret"] {
        assert!(send(refused).is_err(), "{refused}");
    }
    let listing = listing(&outer);
    let beside: Vec<_> = listing.split(' ').filter(|name| !name.starts_with("inside/")).collect();
    assert_eq!(beside, ["secret"]);
    assert!(listing.contains("inside/b") && listing.contains("inside/.wh.e"), "{listing}");
    assert_eq!(["secret", "inside"].map(|name| metadata(&outer, name).mtime() == 7), [false; 2]);
}
