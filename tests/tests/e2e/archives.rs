//! Directories in and out as tars. The guest's own `tar` and `find` are the judges.

use coppice_client::{Command, Reason, Sandbox, v1};
use coppice_tests::{SandboxExt, assert_fails, sandbox};
use futures::stream;

const TREE: &str = r#"mkdir -p /src/empty; cd /src; long=$(printf 'n%.0s' {1..120})
    mkdir -p $long/$long; seq 100000 >$long/$long/big; ln $long/$long/big twin; : >$'\xff odd'
    ln -s $long/./$long//big soft; ln -s /etc/passwd away; mkfifo pipe
    echo hi >tool; chown 1234:99 tool; chmod 4750 tool; chmod 700 empty; touch -d @1000 tool empty"#;

async fn describe(sandbox: &Sandbox, directory: &str) -> String {
    let script = r"find . -mindepth 1 ! -type p -printf '%p %y %m %U:%G %n %l %Ts\n' | sort | cat -v
        cksum twin";
    sandbox.sh(Command::script(script).user("root").directory(directory)).await
}

async fn read(sandbox: &Sandbox, path: &str) -> coppice_client::Result<Vec<u8>> {
    let (request, mut tar) = (v1::PathRequest { path: path.into(), ..<_>::default() }, Vec::new());
    sandbox.read_archive(request, &mut tar).await.map(|()| tar)
}

fn into(path: &str, keep_owners: bool) -> v1::WriteArchiveRequest {
    v1::WriteArchiveRequest { path: path.into(), keep_owners, ..<_>::default() }
}

#[tokio::test]
async fn a_directory_goes_out_and_in_with_its_modes_links_and_long_names() {
    let sandbox = sandbox().await;
    let as_root = |script: &str| Command::script(script).user("root");
    sandbox.sh(as_root(TREE)).await;
    let (original, tar) = (describe(&sandbox, "/src").await, read(&sandbox, "/src").await.unwrap());
    sandbox.write_archive(into("/ours", true), &tar[..]).await.unwrap();
    assert_eq!(describe(&sandbox, "/ours").await, original);
    let by_gnu = as_root("mkdir /gnu; tar -C /gnu -xp --numeric-owner").stdin(tar.clone());
    sandbox.sh(by_gnu).await;
    assert_eq!(describe(&sandbox, "/gnu").await, original);

    let gzipped = sandbox.exec(as_root("tar -C /src -cz .")).await.unwrap().stdout;
    sandbox.write_archive(into("new/place", false), &gzipped[..]).await.unwrap();
    assert_eq!(sandbox.sh("find new ! -user user; cat new/place/tool").await, "hi");
    for (path, listing) in [("/src/tool", "tool"), ("/src/away", "away"), ("/src/empty", "")] {
        let list = Command::script("tar -t").stdin(read(&sandbox, path).await.unwrap());
        assert_eq!(sandbox.sh(list).await, listing);
    }

    assert_fails(read(&sandbox, "/src/missing").await, Reason::FileNotFound);
    assert_fails(read(&sandbox, "/src/pipe").await, Reason::GuestRefused);
    assert_fails(
        sandbox.write_archive(into("/src/tool", true), &tar[..]).await,
        Reason::GuestRefused,
    );
    assert_fails(
        sandbox.write_archive(into("/cut", true), &tar[..9000]).await,
        Reason::InvalidArgument,
    );
    let (sandbox_id, data) = (sandbox.id().into(), gzipped);
    let unfinished =
        stream::iter([v1::WriteArchiveRequest { sandbox_id, data, ..into("/cut", true) }]);
    let refused = sandbox.client().raw().files().write_archive(unfinished).await;
    assert!(assert_fails(refused, Reason::InvalidArgument).contains("`finish`"));
}
