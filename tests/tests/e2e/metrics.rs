//! What an operator's Prometheus finds.

use coppice_tests::{SandboxExt, Server};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

#[tokio::test]
async fn metrics_time_each_phase_under_its_request_and_name_no_sandbox() {
    let server = Server::start(&["--metrics", "127.0.0.1:0"]);
    let sandbox = server.client().await.create("base").await.unwrap();
    sandbox.child().await.sh("true").await;
    sandbox.pause().await.unwrap();

    let log = server.log();
    let (_, url) = log.split_once("serving metrics at http://").unwrap();
    let mut socket = TcpStream::connect(url.split_once('/').unwrap().0).await.unwrap();
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    let mut metrics = String::new();
    socket.read_to_string(&mut metrics).await.unwrap();

    for series in [
        r#"phase_seconds_count{operation="Sandboxes.Create",phase="queue"}"#,
        r#"phase_seconds_count{operation="Node.Launch",phase="restore"}"#,
        r#"phase_seconds_count{operation="Node.Hold",phase="capture"}"#,
        r#"phase_seconds_count{operation="Node.Pause",phase="upload"}"#,
        r#"request_seconds_count{operation="Commands.Exec"} 1"#,
        r#"requests_total{operation="Sandboxes.Pause",outcome="OK"} 1"#,
        r#"pool_uses_total{pool="hypervisors",result="miss"}"#,
        r#"cache_hits_total{process="disk-server"}"#,
        r#"guest_stall_seconds_count{cause="request"}"#,
        "queue_depth 0",
    ] {
        assert!(metrics.contains(&format!("\ncoppice_{series}")), "{series} is not in\n{metrics}");
    }
    assert!(!metrics.contains(sandbox.id()));
}
