//! `cp` and `port-forward`.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
};

use coppice_tests::{SandboxExt, sandbox};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Cli, assert_says, text};

#[tokio::test]
async fn files_and_directories_go_both_ways_as_with_cp() {
    let (sandbox, here) = (sandbox().await, tempfile::tempdir().unwrap());
    let cli = Cli::of(&sandbox.tenant);
    let local = |name: &str| format!("{}/{name}", here.path().display());
    let remote = |name: &str| format!("{}:{name}", sandbox.id());
    fs::create_dir_all(local("src/empty")).unwrap();
    fs::write(local("src/a:b 木"), vec![7; 600_000]).unwrap();
    fs::set_permissions(local("src/a:b 木"), Permissions::from_mode(0o750)).unwrap();
    symlink("../a:b 木", local("src/empty/link")).unwrap();

    for (from, to) in [("src", ""), ("src", "named"), ("src/.", "named"), ("src/a:b 木", "new/")] {
        cli.ok(&["cp", &local(from), &remote(to)]).await;
    }
    let listing =
        sandbox.sh("find src named new ! -type d -printf '%p %m %u\\n'| LC_ALL=C sort").await;
    let expected = "named/a:b 木 750 user\nnamed/empty/link 777 user\nnew/a:b 木 750 user\n\
                    src/a:b 木 750 user\nsrc/empty/link 777 user";
    assert_eq!(listing, expected);

    sandbox.sh("ln -s /etc/passwd named/out").await;
    let left_out = cli.json(&["cp", &remote("named"), &local("")]).await;
    assert_eq!(left_out["left_out"], serde_json::json!([local("named/out")]));
    assert_eq!(fs::read(local("named/empty/link")).unwrap(), vec![7; 600_000]);
    cli.ok(&["cp", "--outward-links", &remote("named"), &local("renamed")]).await;
    assert_eq!(fs::read_link(local("renamed/out")).unwrap().to_str(), Some("/etc/passwd"));
    cli.ok(&["cp", &remote("named/empty/link"), &local("one")]).await;
    assert_eq!(fs::symlink_metadata(local("one")).unwrap().permissions().mode(), 0o100750);

    let tar = cli.run(&["cp", &remote("src"), "-"], b"").await.stdout;
    let unpacked = cli.run(&["cp", "-", &remote("piped")], &tar).await;
    assert!(unpacked.status.success(), "{unpacked:?}");
    sandbox.sh("diff -r src piped").await;

    let large =
        cli.fails(1, &["cp", "--max-size", "100KiB", &remote("src"), &local("large")]).await;
    assert_says(&large, &["over 102400 bytes"]);
    assert_says(&cli.fails(1, &["cp", &remote("none"), &local("")]).await, &["FILE_NOT_FOUND"]);
    assert_says(&cli.fails(1, &["cp", &local("none"), &remote("")]).await, &["No such file"]);
    assert_says(&cli.fails(1, &["cp", "a", "b"]).await, &["SANDBOX:PATH"]);
}

#[tokio::test]
async fn a_forwarded_port_carries_connections_until_its_sandbox_is_gone() {
    let sandbox = sandbox().await;
    let serve = "import os, socket\nserver = socket.create_server(('127.0.0.1', 8000))\n\
                 if os.fork(): exit()\n\
                 while peer := server.accept()[0]: peer.sendall(peer.makefile('rb').read().upper()); peer.close()";
    sandbox.sh(coppice_client::Command::argv(["python3", "-c", serve])).await;
    let (forwarder, mut lines) =
        Cli::of(&sandbox.tenant).follow(&["port-forward", sandbox.id(), ":8001", ":8000"]);
    let mut address =
        async || lines.next_line().await.unwrap().unwrap().split(' ').next().unwrap().to_owned();
    let (closed, open) = (address().await, address().await);
    let exchange = async |address: &str, request: &[u8]| {
        let (mut connection, mut reply) = (TcpStream::connect(address).await.unwrap(), Vec::new());
        connection.write_all(request).await.unwrap();
        connection.shutdown().await.unwrap();
        connection.read_to_end(&mut reply).await.unwrap();
        reply
    };
    assert_eq!(exchange(&closed, b"").await, b"");
    let long = vec![b'x'; 1 << 20];
    let (first, second) = tokio::join!(exchange(&open, &long), exchange(&open, b"short"));
    assert!(first == long.to_ascii_uppercase() && second == b"SHORT");

    sandbox.delete().await.unwrap();
    exchange(&open, b"").await;
    let output = forwarder.wait_with_output().await.unwrap();
    assert_says(&text(&output.stderr), &["PORT_CLOSED", "SANDBOX_NOT_FOUND"]);
}
