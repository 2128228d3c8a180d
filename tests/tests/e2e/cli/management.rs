use coppice_tests::{Server, tenant};

use super::{Cli, assert_says, text};

#[tokio::test]
async fn a_sandbox_is_started_forked_paused_stored_and_removed() {
    let tenant = tenant().await;
    let cli = Cli::of(&tenant);
    let parent = &cli.ok(&["start", "-e", "WORD=kept", "-l", "role=parent"]).await;
    cli.ok(&["exec", parent, "-c", "echo $WORD > note"]).await;
    let children = cli.ok(&["fork", parent, "-n", "2", "-l", "role=child"]).await;
    let [first, second] = children.lines().collect::<Vec<_>>()[..] else { panic!("{children}") };
    assert_eq!(cli.ok(&["ls", "-q", "-l", "role=parent"]).await, *parent);

    cli.ok(&["pause", first]).await;
    assert_eq!(cli.ok(&["ls", "-q", "--paused"]).await, first);
    assert_says(&cli.fails(125, &["exec", first, "true"]).await, &["SANDBOX_PAUSED"]);
    cli.ok(&["resume", first]).await;

    let snapshot = &cli.ok(&["snapshot", "create", first, "--name", "noted"]).await;
    assert_says(&cli.ok(&["snapshot", "ls"]).await, &[snapshot, "noted", "base"]);
    let removed = cli.fails(1, &["rm", parent, "nothing", first, second]).await;
    assert_says(&removed, &["nothing", "SANDBOX_NOT_FOUND", "1 of 4 failed"]);
    assert_eq!(cli.ok(&["ls", "-q"]).await, "");

    let copy = &cli.ok(&["fork", "--snapshot", "noted"]).await;
    assert_eq!(cli.ok(&["exec", copy, "cat", "note"]).await, "kept");
    cli.ok(&["snapshot", "rm", "noted"]).await;
    assert_says(&cli.fails(1, &["start", "noted"]).await, &["noted", "SNAPSHOT_NOT_FOUND"]);
}

#[tokio::test]
async fn labels_and_errors_cannot_steer_the_terminal() {
    let tenant = tenant().await;
    let cli = Cli::of(&tenant);
    let id = &cli.ok(&["start", "-l", "note=\x1b[2J\nforged\u{202e}"]).await;
    let table = cli.ok(&["ls"]).await;
    assert_says(&table, &[id, r"note=\u{1b}[2J\nforged\u{202e}"]);
    assert_eq!(table.lines().count(), 1);
    assert!(!cli.ok(&["ls", "--json"]).await.contains(['\x1b', '\u{202e}']));
    assert!(!cli.fails(125, &["exec", "-u", "\x1b[2J", id, "true"]).await.contains('\x1b'));
}

#[tokio::test]
async fn network_rules_are_shown_and_replaced() {
    let tenant = tenant().await;
    let cli = Cli::of(&tenant);
    let id = &cli.ok(&["start", "--offline", "--allow", "a.test,*.b.test"]).await;
    assert_eq!(cli.ok(&["network", id]).await, "allow a.test\nallow *.b.test\ndeny  0.0.0.0/0");
    assert_says(&cli.fails(1, &["network", id, "--deny", "10.0.0.0/99"]).await, &["10.0.0.0/99"]);
    let open = "otherwise the public internet is open";
    assert_eq!(cli.ok(&["network", id, "--deny", "c.test"]).await, format!("deny  c.test\n{open}"));
    assert_eq!(cli.ok(&["network", id, "--reset"]).await, open);
}

#[tokio::test]
async fn a_key_works_until_it_is_revoked() {
    let tenant = tenant().await;
    let admin = Cli { variables: Server::shared().variables() };
    let name = format!("{}-friend", tenant.name);
    let secret = admin.ok(&["key", "create", &name]).await;
    let friend = Cli::of(&tenant).with("COPPICE_API_KEY", &secret);
    assert_says(&friend.fails(1, &["key", "ls"]).await, &["FORBIDDEN"]);

    let keys = admin.ok(&["key", "ls"]).await;
    assert!(!keys.contains(&secret));
    let row = keys.lines().find(|row| row.contains(&name)).unwrap();
    admin.ok(&["key", "revoke", row.split('\t').next().unwrap()]).await;
    assert_says(&friend.fails(1, &["ls"]).await, &["UNAUTHENTICATED"]);
}

mod heavy {
    use coppice_client::Client;

    use super::*;

    #[tokio::test]
    async fn a_tar_on_standard_input_becomes_a_template() {
        let tenant = tenant().await;
        let cli = Cli::of(&tenant);
        let unreadable = cli.fails(1, &["import", "/no/such.tar", "tiny"]).await;
        assert_says(&unreadable, &["cannot read /no/such.tar: No such file"]);

        let mut tar = tar::Builder::new(Vec::new());
        tar.append_path_with_name("Cargo.toml", "note").unwrap();
        let import = ["import", "-", "tiny", "--memory-mib", "256", "--disk-mib", "256"];
        let imported = cli.run(&import, &tar.into_inner().unwrap()).await;
        assert!(imported.status.success(), "{imported:?}");
        let id = text(&imported.stdout);
        assert_says(&cli.ok(&["snapshot", "ls"]).await, &[id.trim(), "tiny", "256 MiB"]);

        let sandbox = Client::sandbox(&tenant, cli.ok(&["start", "tiny"]).await);
        assert_eq!(sandbox.read_file("/note").await.unwrap(), std::fs::read("Cargo.toml").unwrap());
    }
}
