//! Each mistake gets an error that names its cause.

use std::{fs, os::unix::fs::symlink, process::Command};

use coppice_client::{Client, Reason, v1};
use coppice_tests::{Server, assert_fails, paths, sandbox, tenant};

#[tokio::test]
async fn an_unknown_sandbox_or_template_is_named() {
    let tenant = tenant().await;
    let unknown = Client::sandbox(&tenant, "aaaaabbbbbcccccddddd");
    for message in [
        assert_fails(unknown.info().await, Reason::SandboxNotFound),
        assert_fails(unknown.exec("true").await, Reason::SandboxNotFound),
        assert_fails(unknown.pause().await, Reason::SandboxNotFound),
        assert_fails(unknown.fork(1).await, Reason::SandboxNotFound),
        assert_fails(unknown.delete().await, Reason::SandboxNotFound),
        assert_fails(tenant.create(unknown.id()).await, Reason::SnapshotNotFound),
    ] {
        assert!(message.contains(unknown.id()), "{message}");
    }
}

#[tokio::test]
async fn a_size_that_no_node_could_hold_is_named() {
    let tenant = tenant().await;
    for (cpus, memory_mib, named) in [(4096, 0, "4096"), (0, 999_999_999, "999999999")] {
        let resources = Some(v1::Resources { cpus, memory_mib, disk_mib: 0 });
        let created = tenant.create_with(v1::CreateRequest { resources, ..<_>::default() }).await;
        let message = assert_fails(created, Reason::ImpossibleSize);
        assert!(message.contains(named), "{message}");
    }
    assert_eq!(tenant.list().await.unwrap(), []);
}

#[tokio::test]
async fn a_request_outside_the_stated_limits_is_refused() {
    let sandbox = sandbox().await;
    for count in [0, 101] {
        assert!(assert_fails(sandbox.fork(count).await, Reason::InvalidArgument).contains("100"));
    }
    let request = v1::CreateSnapshotRequest { name: "Not/a name".into(), ..<_>::default() };
    assert_fails(sandbox.snapshot_with(request).await, Reason::InvalidArgument);
    let filter = v1::ListSandboxesRequest { page_token: "nonsense".into(), ..<_>::default() };
    assert_fails(sandbox.tenant.list_with(filter).await, Reason::InvalidArgument);
}

#[tokio::test]
async fn a_wrong_or_missing_key_is_named_and_not_repeated() {
    for key in ["wrong-secret", ""] {
        let client = Client::connect(&Server::shared().url(), key).await.unwrap();
        let message = assert_fails(client.create("base").await, Reason::Unauthenticated);
        assert!(message.contains("API key") && !message.contains("wrong-secret"), "{message}");
    }
}

/// Runs `coppiced` through `launcher`, on an empty data directory, and returns its complaint.
fn refusal(launcher: &[&str], assets: &std::path::Path) -> String {
    let data = tempfile::tempdir().unwrap();
    let output = Command::new("timeout")
        .arg("60")
        .args(launcher)
        .arg(paths::program("coppiced"))
        .args(["--listen", "127.0.0.1:0", "--hypervisor", &paths::hypervisor()])
        .env("COPPICE_DATA_DIR", data.path())
        .env("COPPICE_ASSETS", assets)
        .output()
        .unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(1), "{complaint}");
    complaint
}

#[test]
fn a_missing_privilege_is_named() {
    for (capability, name) in [("-sys_admin", "CAP_SYS_ADMIN"), ("-net_admin", "CAP_NET_ADMIN")] {
        let complaint = refusal(&["setpriv", "--bounding-set", capability], &paths::assets());
        assert!(complaint.contains(name), "{complaint}");
    }
}

#[test]
fn a_missing_hypervisor_or_kernel_is_named() {
    let assets = tempfile::tempdir().unwrap();
    for name in ["vmlinux", "initramfs.cpio", "base.tar"] {
        symlink(paths::assets().join(name), assets.path().join(name)).unwrap();
    }
    // In a mount namespace where QEMU is not installed.
    let hide = "mount -t tmpfs none /usr/local/bin && mount -t tmpfs none /usr/bin && exec \"$@\"";
    let complaint = refusal(&["unshare", "--mount", "sh", "-c", hide, "sh"], assets.path());
    assert!(complaint.contains(&paths::hypervisor()), "{complaint}");

    fs::remove_file(assets.path().join("vmlinux")).unwrap();
    let complaint = refusal(&[], assets.path());
    assert!(complaint.contains("vmlinux"), "{complaint}");
}
