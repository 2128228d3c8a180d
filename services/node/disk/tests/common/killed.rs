use std::{
    env, future,
    os::unix::{fs::MetadataExt, net::UnixStream},
    process::{Child, Command, Stdio},
};

use super::*;

/// Makes the test below act as the server that it kills.
const SERVE_IN: &str = "COPPICE_TEST_SERVE_IN";

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
fn a_server_starts_over_the_remains_of_a_killed_one() {
    if let Some(root) = env::var_os(SERVE_IN) {
        return Runtime::new().unwrap().block_on(async {
            let server = Server::start(config(root.as_ref(), Arc::default())).await.unwrap();
            server.run(future::pending()).await.unwrap();
        });
    }
    let mut node = Node::start();
    node.stop();
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg("remains_of_a_killed_one").env(SERVE_IN, node.root.path()).stdout(Stdio::null());
    let server = KillOnDrop(command.spawn().unwrap());
    eventually("it listens", || UnixStream::connect(node.path("socket")).is_ok());
    node.connect();

    let volume = node.attach(&Stacks::default());
    volume.write(0, b"sealed");
    let stacks = node.seal(&volume);
    eventually("the layer is cached", || node.list("cache/layers") == stacks.disk);
    volume.open().write_all_at(b"not even synced", 0).unwrap();
    // A ublk device has a second node, which outlives its server. A FUSE file is its own.
    let remains = volume.disk.display().to_string().replace("/dev/ublkb", "/dev/ublkc");
    let identity = || fs::metadata(&remains).ok().map(|metadata| metadata.ino());
    let before = identity();
    // Linux 6.12 can wedge a ublk device whose server dies while starting it.
    let nodes = || fs::read_dir("/dev").unwrap().count();
    eventually("no spare device is being made", || {
        let earlier = nodes();
        std::thread::sleep(std::time::Duration::from_secs(1));
        nodes() == earlier
    });
    drop(server);

    node.restart();
    eventually("the old disk is gone", || identity() != before);
    assert!(node.list("cache/writable").is_empty());
    assert_eq!(node.attach(&stacks).read(0, 7), b"sealed\0");
    node.stop();
    assert!(node.list("files").is_empty());
}
