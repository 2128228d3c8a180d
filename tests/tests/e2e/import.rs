use std::{fs, io::Write};

use coppice_client::{Command, Reason, v1};
use coppice_tests::{SandboxExt, assert_fails, tenant};
use flate2::{Compression, write::GzEncoder};

/// One static program, and no shell, users or directories.
fn tiny_tar() -> Vec<u8> {
    let program = fs::read("/bin/busybox").expect("busybox-static is installed");
    let mut header = tar::Header::new_gnu();
    header.set_size(program.len() as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_data(&mut header, "busybox", &program[..]).unwrap();
    archive.into_inner().unwrap()
}

fn tiny() -> v1::ImportOptions {
    let resources = Some(v1::Resources { cpus: 1, memory_mib: 256, disk_mib: 64 });
    v1::ImportOptions { name: "tiny".into(), resources, ..<_>::default() }
}

#[tokio::test]
async fn a_gzipped_tar_of_one_program_becomes_a_template() {
    let tenant = tenant().await;
    let mut gzipped = GzEncoder::new(Vec::new(), Compression::fast());
    gzipped.write_all(&tiny_tar()).unwrap();
    let template = tenant.import(tiny(), &gzipped.finish().unwrap()[..]).await.unwrap();
    assert!(template.disk_only && !template.shared);
    let sandbox = tenant.create("tiny").await.unwrap();
    assert_eq!(sandbox.info().await.unwrap().resources, tiny().resources);
    assert_eq!(sandbox.sh(Command::argv(["/busybox", "id", "-u"])).await, "0");
    assert_eq!(sandbox.exec("echo there is no shell").await.unwrap().exit.code, 127);
    sandbox.write_file("/note", "kept").await.unwrap();
    assert_eq!(sandbox.child().await.sh(Command::argv(["/busybox", "cat", "/note"])).await, "kept");
}

#[tokio::test]
async fn what_is_not_a_tar_is_refused() {
    let tenant = tenant().await;
    let text = "not an archive\n".repeat(1000);
    assert_fails(tenant.import(tiny(), text.as_bytes()).await, Reason::InvalidArgument);
    assert_fails(tenant.get_snapshot("tiny").await, Reason::SnapshotNotFound);
}

#[tokio::test]
async fn a_tar_that_is_cut_short_is_refused() {
    let tenant = tenant().await;
    assert_fails(tenant.import(tiny(), &tiny_tar()[..100_000]).await, Reason::InvalidArgument);
    assert_fails(tenant.get_snapshot("tiny").await, Reason::SnapshotNotFound);
}
