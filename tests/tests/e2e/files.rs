//! A sandbox's files.

mod heavy;
mod unpack;
mod watches;

use coppice_client::{Reason, Sandbox, v1};
use coppice_tests::{SandboxExt, assert_fails, sandbox};
use futures::{TryStreamExt, stream};

use crate::support::pairs;

fn at(sandbox: &Sandbox, path: &str) -> v1::PathRequest {
    v1::PathRequest { sandbox_id: sandbox.id().into(), path: path.into(), user: String::new() }
}

fn header(path: &str) -> v1::WriteFileRequest {
    v1::WriteFileRequest { path: path.into(), ..<_>::default() }
}

async fn stat(sandbox: &Sandbox, path: &str) -> tonic::Result<v1::FileInfo> {
    Ok(sandbox.client().raw().files().stat(at(sandbox, path)).await?.into_inner())
}

/// Small uploads wait in memory, and large ones on the disk.
fn small_and_large() -> [Vec<u8>; 2] {
    [100, 900_000].map(|length| (0..length).map(|index| (index % 251) as u8).collect())
}

#[tokio::test]
async fn a_new_file_and_its_parents_belong_to_the_user() {
    let sandbox = sandbox().await;
    for contents in small_and_large().into_iter().chain([Vec::new()]) {
        let directory = format!("new/{}", contents.len());
        let info = sandbox.write_file(&format!("~/{directory}/é \"x\""), &contents).await.unwrap();
        assert_eq!(info.path, format!("/home/user/{directory}/é \"x\""));
        assert_eq!(
            (info.kind(), info.size, info.mode),
            (v1::FileKind::File, contents.len() as u64, 0o644)
        );
        assert_eq!([&info.owner, &info.group], ["user"; 2]);
        assert!(sandbox.read_file(&info.path).await.unwrap() == contents);
        assert_eq!(stat(&sandbox, &directory).await.unwrap().owner, "user");
    }
    let attributes = pairs(&[("colour", "red")]);
    let own = v1::WriteFileRequest {
        user: "root".into(),
        mode: Some(0o4710),
        attributes,
        ..header("tool")
    };
    let info = sandbox.upload_with(own.clone(), &b"x"[..]).await.unwrap();
    assert_eq!((&*info.path, &*info.owner, info.mode), ("/root/tool", "root", 0o4710));
    assert_eq!(info.attributes, own.attributes);
    let info = sandbox.write_file("/root/tool", "y").await.unwrap();
    assert_eq!((&*info.owner, info.mode, info.attributes.len()), ("user", 0o710, 0));
}

#[tokio::test]
async fn a_replaced_file_keeps_its_mode_and_links_and_an_unfinished_upload_changes_nothing() {
    let sandbox = sandbox().await;
    sandbox.sh("seq 1000 >file; chmod 750 file; ln file hard; ln -s file soft").await;
    for contents in small_and_large() {
        assert_eq!(sandbox.write_file("soft", &contents).await.unwrap().mode, 0o750);
        for path in ["file", "never/made"] {
            let first = v1::WriteFileRequest { sandbox_id: sandbox.id().into(), ..header(path) };
            let rest =
                v1::WriteFileRequest { data: vec![1; contents.len()].into(), ..<_>::default() };
            let messages = stream::iter([first, rest.clone(), rest]);
            assert_fails(
                sandbox.client().raw().files().write(messages).await,
                Reason::InvalidArgument,
            );
        }
        assert!(sandbox.read_file("hard").await.unwrap() == contents);
    }
    assert_eq!(sandbox.sh("echo *").await, "file hard soft");
    sandbox
        .sh("cp /bin/sleep running; ./running 600 & until [ /proc/$!/exe -ef running ]; do :; done")
        .await;
    sandbox.write_file("running", "#!/bin/sh\necho replaced").await.unwrap();
    assert_eq!(sandbox.sh("./running").await, "replaced");
}

#[tokio::test]
async fn a_read_takes_a_range_and_works_on_files_of_the_kernel() {
    let sandbox = sandbox().await;
    sandbox.write_file("digits", "0123456789").await.unwrap();
    for (offset, length, expected) in
        [(2, Some(3), "234"), (8, Some(9), "89"), (u64::MAX, None, "")]
    {
        let request =
            v1::ReadFileRequest { path: "digits".into(), offset, length, ..<_>::default() };
        let mut data = Vec::new();
        assert_eq!(sandbox.download_with(request, &mut data).await.unwrap().size, 10);
        assert_eq!(data, expected.as_bytes());
    }
    sandbox.write_file("/proc/sys/vm/swappiness", "7").await.unwrap();
    assert_eq!(sandbox.read_file("/proc/sys/vm/swappiness").await.unwrap(), b"7\n");
}

#[tokio::test]
async fn a_call_on_the_wrong_kind_of_file_is_refused_by_name() {
    let sandbox = sandbox().await;
    let busybox = tokio::fs::File::open("/bin/busybox").await.unwrap();
    let program = v1::WriteFileRequest { mode: Some(0o755), ..header("busybox") };
    sandbox.upload_with(program, busybox).await.unwrap();
    sandbox.sh("sudo ./busybox mount -t tmpfs -o size=64k small /mnt").await;
    sandbox.sh("mkfifo pipe; echo old >/mnt/file").await;
    assert!(
        assert_fails(sandbox.read_file("gone").await, Reason::FileNotFound)
            .contains("/home/user/gone")
    );
    assert_fails(stat(&sandbox, "/etc/passwd/below").await, Reason::FileNotFound);
    for path in ["/etc", "pipe", "/dev/zero"] {
        assert_fails(sandbox.read_file(path).await, Reason::GuestRefused);
        assert_fails(sandbox.write_file(path, "x").await, Reason::GuestRefused);
    }
    assert_fails(sandbox.write_file("/etc/passwd/below", "x").await, Reason::GuestRefused);
    assert_fails(sandbox.write_file("a\0b", "x").await, Reason::InvalidArgument);
    let stranger = v1::WriteFileRequest { user: "zed".into(), ..header("file") };
    assert_fails(sandbox.upload_with(stranger, &b""[..]).await, Reason::UserNotFound);
    for (path, length) in [("/mnt/file", 100_000), ("/mnt/file", 900_000), ("/mnt/new", 100_000)] {
        assert_fails(sandbox.write_file(path, vec![1; length]).await, Reason::GuestFull);
    }
    assert_eq!(sandbox.sh("cat /mnt/*").await, "old");
}

#[tokio::test]
async fn directories_are_made_listed_moved_and_removed() {
    let sandbox = sandbox().await;
    let mut files = sandbox.client().raw().files();
    let made = files.make_directory(at(&sandbox, "top/b/deep")).await.unwrap().into_inner();
    assert_eq!((made.kind(), made.mode, &*made.owner), (v1::FileKind::Directory, 0o755, "user"));
    assert_fails(files.make_directory(at(&sandbox, "top")).await, Reason::FileExists);
    assert_fails(files.make_directory(at(&sandbox, "/etc/passwd")).await, Reason::GuestRefused);
    sandbox.sh("cd top; : >a >b/z >b/deep/hidden; ln -s b c; ln -s nowhere d").await;

    let list = async |path: &str, depth| -> Vec<v1::FileInfo> {
        let v1::PathRequest { sandbox_id, path, user } = at(&sandbox, path);
        let request = v1::ListFilesRequest { sandbox_id, path, user, depth };
        let batches = sandbox.client().raw().files().list(request).await.unwrap().into_inner();
        batches.map_ok(|batch| batch.entries).try_concat().await.unwrap()
    };
    let names = |entries: &[v1::FileInfo]| -> Vec<String> {
        entries.iter().map(|entry| entry.path.replace("/home/user/top/", "")).collect()
    };
    let entries = list("top", 2).await;
    assert_eq!(names(&entries), ["a", "b", "b/deep", "b/z", "c", "d"]);
    assert_eq!(
        (entries[4].kind(), &*entries[4].link_target),
        (v1::FileKind::Directory, "/home/user/top/b")
    );
    assert_eq!(
        (entries[5].kind(), &*entries[5].link_target),
        (v1::FileKind::Other, "/home/user/top/nowhere")
    );
    assert_eq!(names(&list("top/c", 0).await), ["c/deep", "c/z"]);

    let v1::PathRequest { sandbox_id, path: source, user } = at(&sandbox, "top/b");
    let request = v1::MoveRequest { sandbox_id, source, destination: "new/place".into(), user };
    assert_eq!(files.r#move(request.clone()).await.unwrap().get_ref().path, "/home/user/new/place");
    assert_fails(files.r#move(request).await, Reason::FileNotFound);
    for path in ["top", "top", "new/place/z"] {
        files.remove(at(&sandbox, path)).await.unwrap();
    }
    assert_fails(files.remove(at(&sandbox, "")).await, Reason::InvalidArgument);
    assert_fails(files.remove(at(&sandbox, "/tmp/..")).await, Reason::GuestRefused);
    assert_eq!(sandbox.sh("echo * new/place/*").await, "new new/place/deep");
}
