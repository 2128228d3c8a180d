//! Telemetry is set up once for a process, so each test runs its scene in a child process of its
//! own, and looks at what that logs, serves and sends.

mod collector;
mod services;

use std::{env, net::SocketAddr, process::Stdio, thread};

use coppice_proto::{Link, internal::scheduler_client::SchedulerClient};
use coppice_telemetry::{Config, LogFormat, ServerLayer, init, serve, traced};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    process::Command,
};
use tower::{Layer, ServiceExt};

use crate::{
    collector::Collector,
    services::{Services, call},
};

const ENDPOINT: &str = "TEST_OTLP_ENDPOINT";

/// In the child, plays `scene` and returns nothing. In the parent, returns the child's log.
async fn in_child(
    endpoint: &str,
    config: Config,
    scene: impl AsyncFnOnce(&Config),
) -> Option<String> {
    if let Ok(endpoint) = env::var(ENDPOINT) {
        let config = Config { otlp_endpoint: Some(endpoint), ..config };
        let _guard = init("tested", &config).unwrap();
        scene(&config).await;
        return None;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap()]).stdin(Stdio::null());
    child.env("OTEL_EXPORTER_OTLP_HEADERS", "token=secret");
    let output = child.env(ENDPOINT, endpoint).env("COPPICE_LOG", "").output().await.unwrap();
    let [said, log] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success() && said.contains("1 passed"), "{said}\n{log}");
    Some(log)
}

async fn get(address: SocketAddr, path: &str) -> String {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test]
async fn one_trace_crosses_two_servers_and_heartbeats_and_chores_make_none() {
    let collector = Collector::start();
    let scene = async |_: &Config| {
        let services = Services::start();
        call(&services.front, "/coppice.v1.Sandboxes/Create", None).await;
        call(&services.front, "/coppice.v1.Leases/Renew", None).await;
        call(&services.back, "/coppice.internal.v1.Node/Settle", None).await;
        call(&traced(services.front), "/coppice.v1.Sandboxes/Delete", None).await;
        tracing::info_span!(target: "phase", "chore").in_scope(|| ());
    };
    let Some(log) = in_child(&collector.url, Config::default(), scene).await else { return };

    let lineage = collector.lineage("restore");
    assert_eq!(lineage, ["restore", "Node.Launch", "place", "Sandboxes.Create"]);
    assert_eq!(collector.spans().len(), lineage.len());
    assert_eq!(collector.services(), ["tested"]);
    let line: serde_json::Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
    assert_eq!((&line["level"], &line["message"]), (&"INFO".into(), &"restoring\n\"it\"".into()));
    assert_eq!(line["spans"][0]["operation"], "Node.Launch");
    assert_eq!(line["spans"][0]["trace_id"], collector.trace_ids()[0]);
}

#[tokio::test]
async fn a_callers_trace_is_continued_even_when_no_other_is_sampled() {
    let collector = Collector::start();
    let trace = "0af7651916cd43dd8448eb211c80319c";
    let scene = async |_: &Config| {
        let services = Services::start();
        for parent in [None, Some("nonsense"), Some(&*format!("00-{trace}-b7ad6b7169203331-01"))] {
            call(&services.front, "/coppice.v1.Sandboxes/Create", parent).await;
        }
    };
    let config = Config { sample_ratio: 0.0, ..Config::default() };
    if in_child(&collector.url, config, scene).await.is_some() {
        assert_eq!(collector.trace_ids(), [trace; 4]);
    }
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_no_request_and_no_exit() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let scene = async |_: &Config| {
        let services = Services::start();
        for _ in 0..200 {
            call(&services.front, "/coppice.v1.Sandboxes/Create", None).await;
        }
    };
    let config = Config { log_format: LogFormat::Text, ..Config::default() };
    let url = format!("http://{}", silent.local_addr().unwrap());
    if let Some(log) = in_child(&url, config, scene).await {
        assert_eq!(log.matches(" INFO ").count(), 200);
        assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
    }
}

#[tokio::test]
async fn metrics_name_operations_phases_and_outcomes_and_no_callers_path() {
    let scene = async |config: &Config| {
        let address = serve(config).await.unwrap().unwrap();
        let services = Services::start();
        call(&services.front, "/coppice.v1.Sandboxes/Create", None).await;
        call(&services.front, "/coppice.v1.Sandboxes/made-up", None).await;
        tracing::info_span!(target: "phase", "chore").in_scope(|| ());

        let mut in_process =
            SchedulerClient::new(Link::new(ServerLayer.layer(services::refusing())));
        in_process.place(coppice_proto::internal::PlaceRequest::default()).await.unwrap_err();
        let inner = Link::new(ServerLayer.layer(services::refusing()));
        let mut relaying = SchedulerClient::new(Link::new(ServerLayer.layer(inner)));
        relaying.place(coppice_proto::internal::PlaceRequest::default()).await.unwrap_err();
        let web = axum::Router::new().route("/", axum::routing::get("hello")).layer(ServerLayer);
        for path in ["/", "/made-up"] {
            let request = http::Request::get(path).body(axum::body::Body::empty()).unwrap();
            let response = web.clone().oneshot(request).await.unwrap();
            axum::body::to_bytes(response.into_body(), 100).await.unwrap();
        }

        assert!(get(address, "/healthz").await.contains("200 OK"));
        let metrics = get(address, "/metrics").await;
        for line in [
            r#"coppice_requests_total{operation="Sandboxes.Create",outcome="OK"} 1"#,
            r#"coppice_requests_total{operation="Scheduler.Place",outcome="NO_CAPACITY"} 2"#,
            r#"coppice_requests_total{operation="other",outcome="OK"} 1"#,
            r#"coppice_requests_total{operation="http",outcome="OK"} 1"#,
            r#"coppice_requests_total{operation="http",outcome="HTTP_4XX"} 1"#,
            r#"coppice_request_seconds_bucket{operation="Sandboxes.Create",le="300"} 1"#,
            r#"coppice_phase_seconds_count{operation="Sandboxes.Create",phase="place"} 1"#,
            r#"coppice_phase_seconds_count{operation="Node.Launch",phase="restore"} 2"#,
            r#"coppice_phase_seconds_count{operation="background",phase="chore"} 1"#,
            "coppice_process_resident_bytes ",
            "coppice_process_descriptors ",
            "coppice_process_descriptor_limit ",
        ] {
            assert!(metrics.contains(line), "{line} is not in\n{metrics}");
        }
        assert!(!metrics.contains("made-up"));

        // This process plays its own child.
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("metrics");
        coppice_telemetry::include_child("child", &socket);
        assert!(get(address, "/metrics").await.contains("coppice_process_descriptors "));
        coppice_telemetry::serve_to_parent(&socket).unwrap();
        let both = get(address, "/metrics").await;
        assert_eq!(both.matches("# TYPE").count(), metrics.matches("# TYPE").count());
        for series in [
            "coppice_process_descriptors ",
            r#"coppice_process_descriptors{process="child"} "#,
            r#"coppice_requests_total{process="child",operation="http",outcome="OK"} 1"#,
        ] {
            assert!(both.contains(series), "{series} is not in\n{both}");
        }
    };
    let config = Config { metrics_address: "127.0.0.1:0".parse().ok(), ..Config::default() };
    in_child("", config, scene).await;
}

#[test]
fn mistakes_in_the_configuration_are_named() {
    let error = |config| init("tested", &config).err().unwrap().to_string();
    let ratio = Config { sample_ratio: f64::NAN, ..Config::default() };
    assert!(error(ratio).contains("sample_ratio"));
    let endpoint = Config { otlp_endpoint: Some("collector:4317".into()), ..Config::default() };
    assert!(error(endpoint).contains("otlp_endpoint"));
}
