//! An image means here what it means to `umoci unpack`.

use std::{fs::File, io, process};

use coppice_client::{Command, v1};
use coppice_tests::{
    Registry, SandboxExt, Server, TestImage,
    image::{Packing, header},
    registry::Auth,
};
use tar::EntryType::{self, Char, Directory, Fifo, Link, Regular, Symlink};

/// Describes each entry under `t`, in the guest and on the host alike.
const DESCRIBE: &str = r#"
    cd / && busybox find t | busybox sort | while read -r path; do
        if [ -d "$path" ]; then format='%N %F %a %u:%g %Y'; else format='%N %F %a %u:%g %Y %h %s %t:%T'; fi
        busybox stat -c "$format" "$path"
        if [ -f "$path" ]; then busybox sha256sum "$path"; fi
    done
"#;
/// `cap_net_raw=ep`, as the kernel stores it.
const CAPABILITY: [u8; 20] = [1, 0, 0, 2, 0, 0x20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// A path, its kind, mode and owner, and its content or target.
type Entry<'a> = (&'a str, EntryType, u32, u64, &'a str);

fn append(tar: &mut tar::Builder<File>, entries: &[Entry]) -> io::Result<()> {
    entries.iter().try_for_each(|&(path, kind, mode, owner, content)| {
        let mut entry = header(kind, mode, if kind == Regular { content.len() as u64 } else { 0 });
        entry.set_uid(owner);
        entry.set_gid(owner * 2);
        entry.set_mtime(1_600_000_000 + path.len() as u64);
        entry.set_device_major(1)?;
        entry.set_device_minor(3)?;
        match kind {
            Link | Symlink => tar.append_link(&mut entry, path, content),
            _ => tar.append_data(&mut entry, path, content.as_bytes()),
        }
    })
}

fn tricky_image() -> TestImage {
    let directory = |path| (path, Directory, 0o755, 0, "");
    let file = |path, content| (path, Regular, 0o644, 0, content);
    let long_name = format!("t/{}", "long näme ".repeat(20) + "x");
    let mut image = TestImage::busybox();
    image.add(Packing::Gzip, |tar| {
        let directories =
            ["t", "t/opaque", "t/opaque/old", "t/gone", "t/becomes-file", "t/real", "t/chowned"];
        append(tar, &directories.map(directory))?;
        let files = [
            "t/opaque/old/a",
            "t/opaque/b",
            "t/gone/a",
            "t/becomes-file/a",
            "t/becomes-dir",
            "t/chowned/kept",
        ];
        append(tar, &files.map(|path| file(path, "lower")))?;
        append(
            tar,
            &[
                file("t/removed", "x"),
                file("t/linked", "shared"),
                file(&long_name, "long"),
                ("t/setuid", Regular, 0o6755, 70_000, "s"),
                ("t/sticky", Directory, 0o1777, 5, ""),
                ("t/twin", Link, 0o644, 0, "t/linked"),
                ("t/through", Symlink, 0o777, 9, "/t/real"),
                ("t/null", Char, 0o666, 0, ""),
                ("t/pipe", Fifo, 0o600, 3, ""),
            ],
        )?;
        tar.append_pax_extensions([
            ("SCHILY.xattr.user.note", &b"kept"[..]),
            ("SCHILY.xattr.security.capability", &CAPABILITY),
        ])?;
        let busybox = std::fs::read("/bin/busybox")?;
        tar.append_data(
            &mut header(Regular, 0o755, busybox.len() as u64),
            "t/busybox",
            &busybox[..],
        )
    });
    image.add(Packing::Gzip, |tar| {
        append(
            tar,
            &[
                file("t/opaque/before-the-marker", "upper"),
                file("t/opaque/.wh..wh..opq", ""),
                file("t/opaque/after-the-marker", "upper"),
                file("t/.wh.gone", ""),
                file("t/.wh.removed", ""),
                file("t/.wh.never-there", ""),
                file("t/becomes-file", "now a file"),
                directory("t/becomes-dir"),
                ("t/chowned", Directory, 0o700, 11, ""),
                file("t/through/inside", "via a link"),
                ("t/third", Link, 0o644, 0, "t/linked"),
                file("t/twin", "no longer shared"),
            ],
        )
    });
    image.add(Packing::Plain, |_| Ok(()));
    image
}

fn on_host(command: &mut process::Command) -> String {
    let output = command.output().expect("umoci or busybox is missing: run `make test-packages`");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

#[tokio::test]
async fn the_tree_in_a_sandbox_equals_umocis() {
    let (registry, image) = (Registry::start(Auth::Open), tricky_image());
    let server = Server::start(&["--allow-private", &registry.address]);
    let sandbox =
        server.client().await.create_from_image(registry.push("tree", &image)).await.unwrap();

    let (layout, bundle) =
        (format!("{}:latest", image.path().display()), image.path().join("bundle"));
    on_host(process::Command::new("umoci").args(["unpack", "--image", &layout]).arg(&bundle));
    // In a chroot, absolute links lead where they do in the guest.
    let expected = on_host(
        process::Command::new("chroot")
            .arg(bundle.join("rootfs"))
            .args(["/bin/sh", "-c", DESCRIBE]),
    );
    let found = sandbox.sh(Command::argv(["sh", "-c", DESCRIBE])).await;
    assert!(expected.contains("t/real/inside") && !expected.contains("t/opaque/b "), "{expected}");
    for (found, expected) in found.lines().zip(expected.lines()) {
        assert_eq!(found, expected);
    }
    assert_eq!(found.lines().count(), expected.lines().count());

    let request = v1::PathRequest {
        sandbox_id: sandbox.id().into(),
        path: "/t/busybox".into(),
        ..<_>::default()
    };
    let info = sandbox.client().raw().files().stat(request).await.unwrap().into_inner();
    assert_eq!(info.attributes, [("note".into(), "kept".into())].into());
    let capable = Command::argv(["/t/busybox", "grep", "CapEff", "/proc/self/status"]).user("1000");
    assert_eq!(sandbox.sh(capable).await, "CapEff:\t0000000000002000");
}
