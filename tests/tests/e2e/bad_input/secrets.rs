use std::{
    fs,
    sync::{Arc, Mutex},
};

use coppice_client::{Client, Command, Options, Reason, v1};
use coppice_tests::{
    Registry, SandboxExt, Server, assert_fails,
    registry::{Auth, BASIC_LOGIN, PASSWORD, TOKEN, USER},
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
    trace_service_server::{TraceService, TraceServiceServer},
};
use tonic::{Request, Response, transport::server::TcpIncoming};

use super::{http, variable};

const VALUE: &str = "a-value-of-the-environment";
const WRONG: &str = "e2b_a-mistyped-secret";

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<String>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<Response<ExportTraceServiceResponse>> {
        *self.0.lock().unwrap() += &format!("{:?}", request.get_ref());
        Ok(Response::new(<_>::default()))
    }
}

#[tokio::test]
async fn no_key_token_password_or_value_reaches_the_most_verbose_log_events_traces_or_metrics() {
    let (registry, collector) = (Registry::start(Auth::Token), Collector::default());
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let flags = [
        &format!("--otlp=http://{}", incoming.local_addr().unwrap()),
        &format!("--allow-private={},{}", registry.address, registry.token_address),
        "--metrics=127.0.0.1:0",
    ];
    let service = TraceServiceServer::new(collector.clone());
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
    let server = Server::start_with_variables(&flags, &[("COPPICE_LOG", "trace")]);

    let key = server.client().await.create_key("tenant", false).await.unwrap().secret;
    let client = Client::connect(&server.url(), &key).await.unwrap();
    let stranger = Client::connect(&server.url(), WRONG).await.unwrap();
    assert_fails(stranger.describe().await, Reason::Unauthenticated);
    for (password, reason) in [(PASSWORD, Reason::ImageNotFound), (WRONG, Reason::RegistryDenied)] {
        let (username, password) = (USER.into(), password.into());
        let image = v1::Image { username, password, ..registry.image("missing") };
        assert_fails(client.create_from_image(image).await, reason);
    }
    let bad = Options::new().env("A", format!("{VALUE}\0"));
    assert_fails(client.start("base", bad).await, Reason::InvalidArgument);
    let sandbox = client.start("base", Options::new().env("A", VALUE)).await.unwrap();
    let traces = || collector.0.lock().unwrap().clone();
    // An exporter may drop spans on a busy machine.
    coppice_tests::eventually("a command is traced", async || {
        sandbox.sh(Command::script("echo $A $B").env("B", VALUE)).await;
        traces().contains("Commands.Exec")
    })
    .await;
    let v1::Sandbox { access_token, traffic_token, .. } = sandbox.info().await.unwrap();

    let (url, named) =
        (variable(&server, "E2B_API_URL"), format!("E2b-Sandbox-Id: {}", sandbox.id()));
    let create = format!(r#"{{"templateID": "base", "envVars": "{VALUE}"}}"#);
    let port = [format!("E2B-Traffic-Access-Token: {traffic_token}"), "E2b-Sandbox-Port: 1".into()];
    for (line, headers, body, answer) in [
        ("POST /sandboxes", vec![format!("X-API-Key: {key}")], &*create, " 400 "),
        ("GET /envs", vec![named.clone(), format!("X-Access-Token: {access_token}")], "", VALUE),
        (&format!("GET /files?path=a&signature={WRONG}"), vec![named.clone()], "", " 401 "),
        (&format!("GET /?token={VALUE}"), [&port[..], &[named]].concat(), "", " 502 "),
    ] {
        let response = http(&url, line, &headers, body.as_bytes()).await;
        assert!(response.contains(answer), "{line}: {response}");
    }
    sandbox.pause().await.unwrap();
    sandbox.delete().await.unwrap();

    coppice_tests::eventually("traces come", async || traces().contains("Sandboxes.Delete")).await;
    let log = server.log();
    let (address, _) = log.split_once("metrics at http://").unwrap().1.split_once('/').unwrap();
    let events = fs::read_dir(server.data_dir().join("events")).unwrap();
    let events: Vec<u8> = events.flat_map(|it| fs::read(it.unwrap().path()).unwrap()).collect();
    let admin = variable(&server, "COPPICE_API_KEY");
    for (place, text, proof) in [
        ("the metrics", &*http(address, "GET /metrics", &[], b"").await, "Sandboxes.Create"),
        ("the log", &log, "DEBUG"),
        ("the traces", &traces(), "Commands.Exec"),
        ("the events", &String::from_utf8_lossy(&events), sandbox.id()),
    ] {
        assert!(text.contains(proof), "{proof} is not in {place}");
        let given = [&*admin, &key, &access_token, &traffic_token];
        for secret in given.into_iter().chain([VALUE, WRONG, PASSWORD, BASIC_LOGIN, TOKEN]) {
            assert!(!text.contains(secret), "{secret} is in {place}");
        }
    }
}
