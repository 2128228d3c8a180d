//! One request being served, from its arrival to the end of its response.

use std::time::Instant;

use coppice_proto::Reason;
use http::{HeaderMap, Request, StatusCode};
use opentelemetry::trace::{Status, TraceContextExt};
use tracing::{Span, field::Empty, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::{
    operation::{Operation, Tracing},
    phases, propagation, traces,
};

/// Of a request's span.
pub const TARGET: &str = "rpc";
/// The name of a request's span that serves only logs and phases.
pub const UNTRACED: &str = "call";

const OK: &str = "OK";
/// An error without a reason: a broken connection, or a call that no handler took.
const FAILED: &str = "FAILED";

pub struct Call {
    pub span: Span,
    operation: &'static str,
    sampled: bool,
    /// Passed on within this process, by a server that counts it already.
    relayed: bool,
    arrived: Instant,
    outcome: Option<&'static str>,
}

impl Call {
    pub fn begin<B>(request: &Request<B>) -> Self {
        let operation = Operation::of(request);
        let (span, sampled) = traced_span(operation, request.headers()).unwrap_or_else(|| {
            (info_span!(target: TARGET, parent: None, UNTRACED, operation = operation.name), false)
        });
        let operation = operation.name;
        let relayed = phases::current_operation().is_some_and(|outer| *outer == *operation);
        Self { span, operation, sampled, relayed, arrived: Instant::now(), outcome: None }
    }

    pub fn saw_head(&mut self, status: StatusCode, headers: &HeaderMap) {
        if status.is_client_error() {
            self.outcome = Some("HTTP_4XX");
        } else if status.is_server_error() {
            self.outcome = Some("HTTP_5XX");
        } else {
            self.saw_trailers(headers);
        }
    }

    pub fn saw_trailers(&mut self, trailers: &HeaderMap) {
        self.outcome = match trailers.get("grpc-status") {
            None => return,
            Some(code) if code == "0" => Some(OK),
            Some(_) => {
                let status = tonic::Status::from_header_map(trailers);
                Some(status.as_ref().and_then(Reason::of).map_or(FAILED, Reason::name))
            }
        };
    }

    pub fn saw_end(&mut self) {
        self.outcome.get_or_insert(OK);
    }

    pub fn failed(&mut self) {
        self.outcome = Some(FAILED);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let (operation, outcome) = (self.operation, self.outcome.unwrap_or("CANCELLED"));
        if !self.relayed {
            metrics::histogram!("coppice_request_seconds", "operation" => operation)
                .record(self.arrived.elapsed());
            metrics::counter!("coppice_requests_total", "operation" => operation, "outcome" => outcome)
            .increment(1);
        }
        if self.sampled {
            // A span ends when it was last left.
            let _entered = self.span.enter();
            self.span.set_attribute("outcome", outcome);
            if self.outcome.is_some_and(|outcome| outcome != OK) {
                self.span.set_status(Status::error(outcome));
            }
        }
    }
}

/// With whether it is sampled.
fn traced_span(operation: Operation, headers: &HeaderMap) -> Option<(Span, bool)> {
    if !traces::are_on() || operation.tracing == Tracing::Never {
        return None;
    }
    let parent = propagation::parent(headers);
    match &parent {
        Some(parent) if !parent.span().span_context().is_sampled() => return None,
        None if operation.tracing == Tracing::OnlyContinues => return None,
        _ => {}
    }
    let name = operation.name;
    let span = info_span!(
        target: TARGET,
        parent: None,
        "request",
        operation = name,
        otel.name = name,
        otel.kind = "server",
        trace_id = Empty
    );
    if let Some(parent) = parent {
        _ = span.set_parent(parent);
    }
    let ids = span.context().span().span_context().clone();
    if ids.is_sampled() {
        span.record("trace_id", tracing::field::display(ids.trace_id()));
    }
    Some((span, ids.is_sampled()))
}
