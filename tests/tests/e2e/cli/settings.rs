//! Finding the server: `client.env`, `env` and `doctor`.

use std::{fs, io::ErrorKind, net::TcpListener, os::unix::fs::PermissionsExt, process::Command};

use coppice_tests::{Server, paths, tenant};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::{Cli, assert_says, text};

fn with_client_env(contents: &str) -> (Cli, TempDir) {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("client.env"), contents).unwrap();
    let cli =
        Cli { variables: vec![] }.with("COPPICE_DATA_DIR", directory.path().to_str().unwrap());
    (cli, directory)
}

#[tokio::test]
async fn the_local_key_opens_the_local_server_and_goes_nowhere_else() {
    let (tenant, url) = (tenant().await, Server::shared().url());
    let saved = format!("\u{feff}COPPICE_URL=\"{url}\"\r\n\r\nCOPPICE_API_KEY={}", tenant.api_key);
    let (cli, _directory) = with_client_env(&saved);
    assert_eq!(cli.ok(&["ls", "-q"]).await, "");

    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    other.set_nonblocking(true).unwrap();
    let cli = cli.with("COPPICE_URL", &format!("http://{}", other.local_addr().unwrap()));
    assert_says(&cli.fails(1, &["ls"]).await, &["COPPICE_API_KEY is not set"]);
    assert_eq!(other.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[tokio::test]
async fn a_profile_keeps_its_key_private_and_sends_it_only_to_its_own_url() {
    let (tenant, url, home) = (tenant().await, Server::shared().url(), TempDir::new().unwrap());
    let bare = || Cli { variables: vec![] }.with("HOME", home.path().to_str().unwrap());
    let cli = bare().with("COPPICE_DATA_DIR", "/no/server");
    let key = format!("\u{feff}{}\r\n", tenant.api_key);
    let added = cli.run(&["profile", "add", "lab", &url], key.as_bytes()).await;
    assert!(added.status.success(), "{added:?}");
    let file = home.path().join(".config/coppice/profiles/lab.env");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_says(&cli.fails(1, &["ls"]).await, &["/no/server"]);
    assert_says(&cli.fails(1, &["ls", "--profile", "../lab"]).await, &["a profile's name"]);

    let elsewhere = bare().with("COPPICE_URL", "http://127.0.0.1:0");
    assert_eq!(elsewhere.ok(&["ls", "--profile", "lab"]).await, "");
    cli.ok(&["profile", "use", "lab"]).await;
    assert_says(&elsewhere.fails(1, &["ls"]).await, &["COPPICE_API_KEY is not set"]);
    assert_eq!(cli.ok(&["profile", "ls"]).await, format!("lab\tyes\t{url}\t-"));
    assert_eq!(cli.json(&["env"]).await["COPPICE_API_KEY"], tenant.api_key);
    assert_eq!(cli.json(&["ls"]).await, serde_json::json!([]));
    cli.ok(&["profile", "rm", "lab"]).await;
    assert_says(&cli.fails(1, &["ls"]).await, &["/no/server"]);

    let script = cli.ok(&["completions", "bash"]).await
        + "\nCOMP_WORDS=(coppice port); COMP_CWORD=1; _coppice coppice port coppice; echo $COMPREPLY";
    fs::write(&file, script).unwrap();
    assert_eq!(text(&Command::new("bash").arg(file).output().unwrap().stdout), "port-forward\n");
}

#[tokio::test]
async fn a_shell_reads_back_from_env_exactly_what_the_file_holds() {
    let mut variables = Server::shared().variables();
    assert!(variables.iter().any(|(name, _)| name == "E2B_API_URL"));
    variables.push(("AWKWARD".into(), r##"it's $(echo a) `echo b` \ "c"#d"##.into()));
    let lines: Vec<_> = variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let (cli, _directory) = with_client_env(&lines.join("\n"));

    let script = format!("{}\nenv", cli.ok(&["env"]).await);
    let exported = text(&Command::new("sh").args(["-c", &script]).output().unwrap().stdout);
    for line in lines {
        assert!(exported.lines().any(|exported| exported == line), "{line} is not exported");
    }
}

#[tokio::test]
async fn doctor_names_the_hypervisor_and_leaves_nothing_behind() {
    let tenant = tenant().await;
    let report = Cli::of(&tenant).ok(&["doctor"]).await;
    assert_says(&report, &[&tenant.name, &format!("Why {}", paths::hypervisor()), "ran a command"]);
    assert!(tenant.list().await.unwrap().is_empty());
}

#[tokio::test]
async fn doctor_gives_each_failure_a_cause_and_a_remedy() {
    let tenant = tenant().await;
    let doctor = async |name, value| {
        // With no assets, `coppiced check` stops before it boots a guest.
        let cli = Cli::of(&tenant).with("COPPICE_ASSETS", "/no/assets");
        cli.with(name, value).fails(1, &["doctor"]).await
    };
    assert_says(&doctor("COPPICE_API_KEY", "wrong").await, &["FAILED  key", "Remedy"]);
    assert_says(&doctor("COPPICE_URL", "no scheme").await, &["http://HOST:PORT"]);

    let variables = tenant.variables();
    let (_, e2b_url) = variables.iter().find(|(name, _)| name == "E2B_API_URL").unwrap();
    assert_says(&doctor("COPPICE_URL", e2b_url).await, &["FAILED  server", "--listen"]);

    // Bound but not listening, so the port is this test's and refuses connections.
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", closed.local_addr().unwrap());
    let report = doctor("COPPICE_URL", &url).await;
    assert_says(&report, &[&url, "refused", "start coppiced", "coppiced check", "/no/assets"]);
}
