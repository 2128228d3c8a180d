//! An OTLP collector that keeps what it is sent.

use std::sync::Arc;

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::any_value::Value,
    trace::v1::{ResourceSpans, Span},
};
use parking_lot::Mutex;
use tonic::{Request, Response, service::Routes};

use crate::services::listen_at;

pub struct Collector {
    pub url: String,
    received: Received,
}

#[derive(Clone, Default)]
struct Received(Arc<Mutex<Vec<ResourceSpans>>>);

#[async_trait::async_trait]
impl TraceService for Received {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<Response<ExportTraceServiceResponse>> {
        assert_eq!(request.metadata().get("token").unwrap(), "secret");
        self.0.lock().extend(request.into_inner().resource_spans);
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

impl Collector {
    pub fn start() -> Self {
        let received = Received::default();
        let url = listen_at(Routes::new(TraceServiceServer::new(received.clone())), false);
        Self { url, received }
    }

    pub fn spans(&self) -> Vec<Span> {
        let received = self.received.0.lock();
        received.iter().flat_map(|it| &it.scope_spans).flat_map(|it| it.spans.clone()).collect()
    }

    /// The names of a span and its ancestors.
    pub fn lineage(&self, name: &str) -> Vec<String> {
        let spans = self.spans();
        let parent = |child: &&Span| {
            let ids = (&child.trace_id, &child.parent_span_id);
            spans.iter().find(|span| (&span.trace_id, &span.span_id) == ids)
        };
        let line = std::iter::successors(spans.iter().find(|span| span.name == name), parent);
        line.map(|span| span.name.clone()).collect()
    }

    pub fn trace_ids(&self) -> Vec<String> {
        let hex = |span: &Span| span.trace_id.iter().map(|byte| format!("{byte:02x}")).collect();
        self.spans().iter().map(hex).collect()
    }

    pub fn services(&self) -> Vec<String> {
        let received = self.received.0.lock();
        let attributes = received.iter().flat_map(|it| &it.resource).flat_map(|it| &it.attributes);
        let mut names: Vec<_> = attributes
            .filter(|attribute| attribute.key == "service.name")
            .filter_map(|attribute| match attribute.value.clone()?.value? {
                Value::StringValue(name) => Some(name),
                _ => None,
            })
            .collect();
        names.dedup();
        names
    }
}
