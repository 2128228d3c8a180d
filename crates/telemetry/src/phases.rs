//! Times each phase under the name of the request that it serves.

use std::{fmt, sync::Arc, time::Instant};

use tracing::{
    Span, Subscriber,
    field::{Field, Visit},
    level_filters::LevelFilter,
    span::{Attributes, Id},
};
use tracing_subscriber::{
    Layer, Registry,
    filter::filter_fn,
    layer::Context,
    registry::{LookupSpan, SpanRef},
};

use crate::call;

pub const TARGET: &str = "phase";

pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    let wanted = filter_fn(|it| it.is_span() && [TARGET, call::TARGET].contains(&it.target()));
    Phases.with_filter(wanted.with_max_level_hint(LevelFilter::INFO))
}

/// Of the request that the caller is serving, if metrics are on.
pub fn current_operation() -> Option<Arc<str>> {
    Span::current().with_subscriber(|(id, subscriber)| {
        operation_of(&subscriber.downcast_ref::<Registry>()?.span(id)?)
    })?
}

fn operation_of<'a>(span: &SpanRef<'a, impl LookupSpan<'a>>) -> Option<Arc<str>> {
    span.scope().find_map(|it| it.extensions().get::<OperationName>()?.0.clone())
}

struct Phases;

struct OperationName(Option<Arc<str>>);

struct Timing {
    began: Instant,
    /// A span stays open while a child of it does, so its close can come long after its work.
    left: Option<Instant>,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Phases {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        if span.metadata().target() == TARGET {
            span.extensions_mut().insert(Timing { began: Instant::now(), left: None });
        } else {
            let mut name = OperationName(None);
            attributes.record(&mut name);
            span.extensions_mut().insert(name);
        }
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id).filter(|span| span.metadata().target() == TARGET)
            && let Some(timing) = span.extensions_mut().get_mut::<Timing>()
        {
            timing.left = Some(Instant::now());
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let Some(span) = context.span(&id) else { return };
        let Some(Timing { began, left }) = span.extensions_mut().remove() else { return };
        let operation =
            operation_of(&span).map_or("background".into(), metrics::SharedString::from);
        metrics::histogram!("coppice_phase_seconds", "operation" => operation, "phase" => span.name())
            .record(left.unwrap_or_else(Instant::now) - began);
    }
}

impl Visit for OperationName {
    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "operation" {
            self.0 = Some(value.into());
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}
