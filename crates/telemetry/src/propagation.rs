//! A trace crosses a hop in W3C's `traceparent` header.

use coppice_proto::Link;
use http::{HeaderMap, HeaderValue, Request};
use opentelemetry::{
    Context,
    propagation::{Extractor, TextMapPropagator},
    trace::TraceContextExt,
};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tonic::body::Body;
use tower::util::MapRequest;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::traces;

const HEADER: &str = "traceparent";
/// Keeps the next service from beginning a trace halfway through a request, or for a chore.
const NOT_SAMPLED: HeaderValue =
    HeaderValue::from_static("00-00000000000000000000000000000001-0000000000000001-00");

/// Calls through the returned link continue the trace of the span that they are made in.
pub fn traced(link: Link) -> Link {
    if !traces::are_on() {
        return link;
    }
    Link::new(MapRequest::new(link, |mut request: Request<Body>| {
        request.headers_mut().insert(HEADER, current_header().unwrap_or(NOT_SAMPLED));
        request
    }))
}

fn current_header() -> Option<HeaderValue> {
    let context = Span::current().context();
    let span = context.span();
    let ids = Some(span.span_context()).filter(|ids| ids.is_sampled())?;
    format!("00-{}-{}-01", ids.trace_id(), ids.span_id()).try_into().ok()
}

/// The caller's span: in this process if there is one, or else from the header.
pub fn parent(headers: &HeaderMap) -> Option<Context> {
    let valid = |context: Context| {
        let valid = context.span().span_context().is_valid();
        valid.then_some(context)
    };
    valid(Span::current().context()).or_else(|| {
        valid(TraceContextPropagator::new().extract_with_context(&Context::new(), &Parent(headers)))
    })
}

/// Leaves out `tracestate`, which would carry a caller's text into every span.
struct Parent<'a>(&'a HeaderMap);

impl Extractor for Parent<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).filter(|_| key == HEADER)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        vec![HEADER]
    }
}
