//! What `coppiced` serves only when asked to: TLS on its API, and metrics.

use std::{
    fs,
    io::{self, Write},
    net::TcpStream,
};

use coppice_client::{Client, ClientEnv, Settings};
use coppice_tests::Server;

fn get(address: &str, path: &str) -> String {
    let mut socket = TcpStream::connect(address).unwrap();
    write!(socket, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    io::read_to_string(socket).unwrap()
}

#[tokio::test]
async fn the_api_can_have_tls_and_the_metrics_include_the_disk_servers() {
    let directory = tempfile::tempdir().unwrap();
    let [chain, key] = ["chain.pem", "key.pem"].map(|name| directory.path().join(name));
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    fs::write(&chain, own.cert.pem()).unwrap();
    fs::write(&key, own.signing_key.serialize_pem()).unwrap();
    let server = Server::start(&[
        &format!("--tls-cert={}", chain.display()),
        &format!("--tls-key={}", key.display()),
        "--metrics=127.0.0.1:0",
    ]);

    let settings = ClientEnv::read(&server.data_dir().join("client.env")).unwrap().settings();
    let settings = Settings { ca_file: Some(chain), ..settings.unwrap() };
    assert!(settings.url.starts_with("https://"), "{}", settings.url);
    let client = Client::connect_with(&settings).await.unwrap();
    assert_eq!(client.describe().await.unwrap().nodes.len(), 1);

    let log = server.log();
    let (address, _) = log.split_once("metrics at http://").unwrap().1.split_once('/').unwrap();
    assert!(get(address, "/healthz").contains(" 200 "));
    assert!(
        get(address, "/metrics").contains(r#"coppice_cache_hits_total{process="disk-server"}"#)
    );
}
