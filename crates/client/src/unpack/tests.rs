use EntryType::{Directory, Fifo, GNULongName, Link, Regular, Symlink};
use tempfile::TempDir;

use super::*;

/// Kind, name, and a link's target or a file's contents. Names are written unchecked.
fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let data = if matches!(kind, Link | Symlink) {
            header.set_link_name_literal(text).unwrap();
            ""
        } else {
            text
        };
        header.set_entry_type(kind);
        header.set_mode(0o4555);
        header.set_mtime(1);
        header.set_size(data.len() as u64);
        header.set_cksum();
        tar.append(&header, data.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

fn mode(path: PathBuf) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o7777
}

#[test]
fn no_archive_changes_anything_outside_its_destination() {
    let outside = TempDir::new().unwrap();
    let (secret, root) = (outside.path().join("secret"), outside.path().join("root"));
    fs::write(&secret, "mine").unwrap();
    let (absolute, modes) =
        (secret.to_str().unwrap(), [mode(secret.clone()), mode(outside.path().into())]);
    let attacks: &[&[_]] = &[
        &[(Regular, "../secret", "x")],
        &[(Regular, absolute, "x")],
        &[(Symlink, "up", ".."), (Regular, "up/secret", "x")],
        &[(Symlink, "up", ".."), (Directory, "up", "")],
        &[(Symlink, "up", ".."), (Directory, "up/", "")],
        &[(Symlink, "up", ".."), (Directory, "up/new", "")],
        &[(Symlink, "up", ".."), (Link, "up/secret", "up")],
        &[(Symlink, "s", "../secret"), (Regular, "s", "x")],
        &[(Link, "h", "../secret"), (Regular, "h", "x")],
        &[(Link, "h", absolute)],
        &[(Symlink, ".", ".."), (Regular, "secret", "x")],
    ];
    for (attack, outward_links) in attacks.iter().flat_map(|it| [(it, false), (it, true)]) {
        let _ = Unpacking { outward_links, ..<_>::default() }.directory(&tar(attack)[..], &root);
        fs::remove_dir_all(&root).unwrap();
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 1, "{attack:?}");
        assert_eq!(fs::read(&secret).unwrap(), b"mine", "{attack:?}");
        assert_eq!([mode(secret.clone()), mode(outside.path().into())], modes, "{attack:?}");
    }
}

#[test]
fn only_links_that_stay_inside_are_kept_and_a_repeat_changes_nothing() {
    let root = TempDir::new().unwrap();
    let tar = tar(&[
        (Directory, "./", ""),
        (Directory, "./a", ""),
        (Regular, "a/file", "text"),
        (Link, "same", "a/file"),
        (Symlink, "a/top", ".."),
        (Symlink, "a/near", "../a/top/same"),
        (Fifo, "pipe", ""),
        (Symlink, "absolute", "/etc/passwd"),
        (Symlink, "a/far", "../.."),
        (Symlink, "sly", "a/top/.."),
        (Link, "moved", "a/top"),
    ]);
    for _ in 0..2 {
        let left_out = Unpacking::default().directory(&tar[..], root.path()).unwrap();
        assert_eq!(left_out, ["absolute", "a/far", "sly", "moved"].map(|it| root.path().join(it)));
        assert_eq!(fs::read(root.path().join("a/near")).unwrap(), b"text");
        assert_eq!(["a", "same"].map(|it| mode(root.path().join(it))), [0o755, 0o555]);
        assert_eq!(fs::read_dir(&root).unwrap().count(), 2);
    }
}

#[test]
fn one_file_goes_to_its_destination_whatever_the_guest_calls_it() {
    let root = TempDir::new().unwrap();
    let tar = tar(&[(Regular, ".bashrc", "first"), (Regular, "more", "second")]);
    let path = root.path().join("result");
    Unpacking::default().file(&tar[..], &path).unwrap();
    assert_eq!((fs::read(&path).unwrap(), mode(path)), (b"first".into(), 0o555));
    assert_eq!(fs::read_dir(&root).unwrap().count(), 1);
    let old = root.path().join("old");
    fs::write(&old, "kept").unwrap();
    assert!(Unpacking::default().file(&tar[..514], &old).is_err());
    assert_eq!(fs::read_to_string(old).unwrap(), "kept");
}

#[test]
fn endless_contents_entries_and_names_are_refused() {
    let (root, long) = (TempDir::new().unwrap(), "x".repeat(100_000));
    let small = Unpacking { max_bytes: 50_000, ..<_>::default() };
    for (entries, rules, why) in [
        (vec![(Regular, "big", &*long)], small, "over 50000 bytes"),
        (vec![(Directory, "again", ""); 20], small, "over 50000 bytes"),
        (vec![(GNULongName, "name", &*long), (Regular, "a", "")], Unpacking::default(), "too long"),
    ] {
        let error = rules.directory(&tar(&entries)[..], root.path()).unwrap_err();
        assert!(matches!(&error, Error::Archive(text) if text.contains(why)), "{error}");
    }
}
