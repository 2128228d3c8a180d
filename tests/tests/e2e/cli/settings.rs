//! Finding the server: `client.env`, `env` and `doctor`.

use std::{fs, io::ErrorKind, net::TcpListener, process::Command};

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
