use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind::PermissionDenied},
    path::Path,
    thread,
};

use coppice_proto::internal::AttachVolumeRequest;
use nix::unistd::setfsuid;

use crate::{common::*, snapshot};

/// The filesystem uid belongs to one thread, and is the one that FUSE reports.
fn as_user<T: Send>(
    uid: u32,
    action: impl FnOnce() -> io::Result<T> + Send,
) -> Option<io::ErrorKind> {
    let acting = || {
        setfsuid(uid.into());
        action().err().map(|error| error.kind())
    };
    thread::scope(|scope| scope.spawn(acting).join().unwrap())
}

fn open_to_write(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open(path)
}

#[test]
fn a_uid_opens_only_its_own_files_even_when_the_kernel_has_them_cached() {
    let node = Node::start();
    let volume = node.attach(&snapshot(&node));
    let (disk, memory) = (&volume.disk, volume.memory.as_ref().unwrap());
    let _stranger =
        node.try_attach(AttachVolumeRequest { uid: UID + 1, ..request(&snapshot(&node)) });

    assert_eq!(as_user(UID, || open_to_write(disk)), None);
    assert_eq!(as_user(UID, || fs::read(memory)), None);
    for path in [disk, memory] {
        assert_eq!(as_user(UID + 1, || File::open(path)), Some(PermissionDenied));
    }
}

#[test]
fn a_shared_memory_file_closes_to_a_uid_with_its_last_volume() {
    let node = Node::start();
    let stacks = snapshot(&node);
    let [first, second] = [(); 2].map(|()| node.attach(&stacks));
    let other = node.try_attach(AttachVolumeRequest { uid: UID + 1, ..request(&stacks) }).unwrap();
    let open_as = |uid| as_user(uid, || File::open(other.memory.as_ref().unwrap()));

    node.detach(&first);
    assert_eq!(open_as(UID), None);
    node.detach(&second);
    assert_eq!(open_as(UID), Some(PermissionDenied));
    assert_eq!(open_as(UID + 1), None);
}

#[test]
fn nobody_can_write_or_resize_a_memory_file() {
    let node = Node::start();
    let memory = node.attach(&snapshot(&node)).memory.unwrap();
    for uid in [0, UID] {
        assert_eq!(as_user(uid, || open_to_write(&memory)), Some(PermissionDenied));
        let truncate = || Ok(nix::unistd::truncate(&memory, 0)?);
        assert_eq!(as_user(uid, truncate), Some(PermissionDenied));
    }
    assert_eq!(fs::metadata(&memory).unwrap().len(), MEMORY_BYTES);
}

#[test]
fn only_root_lists_the_directory() {
    let node = Node::start();
    let volumes = Vec::from_iter((0..300).map(|_| node.attach(&Default::default())));
    let names = volumes.iter().map(|volume| volume.disk.file_name().unwrap().display().to_string());
    assert_eq!(node.list("files"), sorted(names));
    let files = node.path("files");
    assert_eq!(as_user(UID, || fs::read_dir(files).map(drop)), Some(PermissionDenied));
}
