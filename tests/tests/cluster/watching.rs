//! What an operator sees: traces, metrics and logs.

use std::{
    collections::BTreeSet,
    net::TcpListener,
    sync::{Arc, Mutex},
};

use coppice_client::{Command, Options};
use coppice_test_servers::PASSWORD;
use coppice_tests::{Cluster, Party, SandboxExt, cluster::SWITCH, eventually};
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::any_value::Value,
    trace::v1::Span,
};
use tonic::{
    Request, Response,
    transport::{Server, server::TcpIncoming},
};

const OTLP_PORT: u16 = 4317;
const SECRET: &str = "a-value-of-the-environment";

/// Spans, each with the name of the service that sent it.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<(String, Span)>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<Response<ExportTraceServiceResponse>> {
        for batch in request.into_inner().resource_spans {
            let mut attributes = batch.resource.unwrap().attributes.into_iter();
            let name =
                attributes.find(|it| it.key == "service.name").and_then(|it| it.value?.value);
            let Some(Value::StringValue(name)) = name else { panic!("a service has no name") };
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.0.lock().unwrap().extend(spans.map(|span| (name.clone(), span)));
        }
        Ok(Response::new(<_>::default()))
    }
}

impl Collector {
    fn start(cluster: &Cluster) -> Self {
        let listener = cluster.switch().inside(|| TcpListener::bind((SWITCH, OTLP_PORT))).unwrap();
        listener.set_nonblocking(true).unwrap();
        let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener).unwrap());
        let collector = Self::default();
        let service = TraceServiceServer::new(collector.clone());
        tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
        collector
    }

    /// The latest root of this name, and the spans that descend from it.
    fn tree(&self, root: &str) -> Vec<(String, Span)> {
        let spans = self.0.lock().unwrap();
        let is_root = |span: &Span| span.name == root && span.parent_span_id.is_empty();
        let mut tree: Vec<_> = spans.iter().rfind(|it| is_root(&it.1)).into_iter().collect();
        let mut next = 0;
        while let Some(&(_, parent)) = tree.get(next).as_ref() {
            let is_child = |span: &Span| {
                span.trace_id == parent.trace_id && span.parent_span_id == parent.span_id
            };
            tree.extend(spans.iter().filter(|it| is_child(&it.1)));
            next += 1;
        }
        tree.into_iter().cloned().collect()
    }
}

#[tokio::test]
async fn one_trace_crosses_all_services_and_each_serves_metrics_and_none_shows_a_secret() {
    let endpoint = format!("http://{SWITCH}:{OTLP_PORT}");
    let settings = [("telemetry.otlp_endpoint", &*endpoint), ("telemetry.log_format", "json")];
    let cluster = Cluster::start_with(&settings);
    let (collector, client) =
        (Collector::start(&cluster), cluster.client_of(Party::Gateway(2)).await);
    let sandbox = client.start("base", Options::new().env("TOKEN", SECRET)).await.unwrap();
    sandbox.sh(Command::script("true").env("OTHER", SECRET)).await;
    sandbox.child().await.pause().await.unwrap();

    let all = ["gateway", "node", "scheduler", "snapshotd"].map(|role| format!("coppice-{role}"));
    let is_whole = async || {
        let tree = collector.tree("Sandboxes.Create");
        let services: BTreeSet<_> = tree.iter().map(|it| &it.0).collect();
        all.iter().all(|name| services.contains(name))
            && tree.iter().any(|it| it.1.name == "restore")
    };
    eventually("a create's trace has all four services, and its restore", is_whole).await;

    let node = cluster.node_of(&sandbox).await;
    for (service, series) in [
        (Party::Gateway(2), r#"coppice_request_seconds_count{operation="Sandboxes.Create"}"#),
        (cluster.leader(), r#"coppice_request_seconds_count{operation="Scheduler.Admit"}"#),
        (Party::Snapshotd, r#"coppice_request_seconds_count{operation="LayerStore.Put"}"#),
        (node, r#"phase="restore""#),
    ] {
        let page = cluster.metrics(service);
        assert!(page.contains(series), "{service} lacks {series}:\n{page}");
    }

    let mut shown = format!("{:?}", collector.0.lock().unwrap());
    for service in Party::services() {
        let (page, log) = (cluster.metrics(service), cluster.daemon(service).log());
        assert!(page.contains("coppice_process_resident_bytes") && !page.contains(sandbox.id()));
        for line in log.lines().filter(|line| !line.contains(": ready id=")) {
            let entry = serde_json::from_str::<serde_json::Value>(line);
            assert!(entry.is_ok_and(|it| it["level"].is_string()), "{service} logs: {line}");
        }
        shown += &(page + &log);
    }
    let key = cluster.variables().into_iter().find(|it| it.0 == "COPPICE_API_KEY").unwrap().1;
    for secret in [SECRET, PASSWORD, &key, &sandbox.info().await.unwrap().access_token] {
        assert!(!shown.contains(secret), "{secret} is shown");
    }
}
