//! What a builder VM makes of a tar.

use std::{fs, io};

use coppice_client::{Command, Reason, v1};
use coppice_tests::{SandboxExt, assert_fails, tenant};
use tar::{Builder, EntryType, Header};

fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(1234);
    header.set_gid(56);
    header.set_mtime(1_000_000);
    header
}

fn options() -> v1::ImportOptions {
    let resources = Some(v1::Resources { cpus: 1, memory_mib: 256, disk_mib: 64 });
    v1::ImportOptions { name: "unpacked".into(), resources, ..<_>::default() }
}

fn archive() -> io::Result<Vec<u8>> {
    let mut tar = Builder::new(Vec::new());
    let busybox = fs::read("/bin/busybox")?;
    let mut program = header(EntryType::Regular, 0o755, busybox.len() as u64);
    tar.append_data(&mut program, "busybox", &busybox[..])?;
    tar.append_data(&mut header(EntryType::Directory, 0o2750, 0), "real", io::empty())?;
    tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), "link", "/../real")?;
    tar.append_pax_extensions([
        ("SCHILY.xattr.user.note", &b"two\nlines"[..]),
        ("mtime", b"77.5"),
    ])?;
    tar.append_data(&mut header(EntryType::Regular, 0o4755, 2), "link/setuid", &b"hi"[..])?;
    tar.append_link(&mut header(EntryType::Link, 0o4755, 0), "hard", "./real/setuid")?;
    let mut device = header(EntryType::Char, 0o666, 0);
    device.set_device_major(1)?;
    device.set_device_minor(3)?;
    tar.append_data(&mut device, "unlisted/null", io::empty())?;
    tar.append_data(&mut header(EntryType::Fifo, 0o600, 0), "fifo", io::empty())?;
    tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), "replaced", "/busybox")?;
    tar.append_data(&mut header(EntryType::Regular, 0o400, 1), "replaced", &b"x"[..])?;
    tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), "etc/resolv.conf", "/run/missing")?;
    tar.into_inner()
}

#[tokio::test]
async fn a_tar_keeps_its_owners_modes_links_devices_attributes_and_times() {
    let tenant = tenant().await;
    tenant.import(options(), &archive().unwrap()[..]).await.unwrap();
    let sandbox = tenant.create("unpacked").await.unwrap();
    let stat = ["/busybox", "stat", "-c", "%A %u:%g %h %t,%T %Y"];
    let paths = ["/real", "/link", "/hard", "/unlisted/null", "/fifo", "/replaced"];
    let expected = [
        "drwxr-s--- 1234:56 2 0,0 1000000",
        "lrwxrwxrwx 1234:56 1 0,0 1000000",
        "-rwsr-xr-x 1234:56 2 0,0 77",
        "crw-rw-rw- 1234:56 1 1,3 1000000",
        "prw------- 1234:56 1 0,0 1000000",
        "-r-------- 1234:56 1 0,0 1000000",
    ];
    assert_eq!(sandbox.sh(Command::argv(stat.into_iter().chain(paths))).await, expected.join("\n"));
    assert_eq!(super::stat(&sandbox, "/hard").await.unwrap().attributes["note"], "two\nlines");
    assert!(sandbox.read_file("/etc/resolv.conf").await.unwrap().starts_with(b"nameserver"));
}

mod heavy {
    use super::*;

    #[tokio::test]
    async fn a_tar_that_does_not_fit_says_so() {
        let mut tar = Builder::new(Vec::new());
        let data = vec![1; 65 << 20];
        tar.append_data(&mut header(EntryType::Regular, 0o644, 65 << 20), "large", &data[..])
            .unwrap();
        let imported = tenant().await.import(options(), &tar.into_inner().unwrap()[..]).await;
        assert!(assert_fails(imported, Reason::GuestFull).contains("/large"));
    }
}
