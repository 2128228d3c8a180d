//! Sends spans to a collector, from threads of its own. Their queue is bounded, and drops spans
//! while the collector is slow or dead.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use opentelemetry::{
    Context, KeyValue,
    trace::{Link, SpanKind, TraceId, TracerProvider},
};
use opentelemetry_otlp::{WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{
        BatchConfigBuilder, BatchSpanProcessor, Sampler, SamplingResult, SdkTracerProvider,
        ShouldSample, SpanData, SpanExporter,
    },
};
use tokio::runtime::{self, Handle};
use tonic::transport::{ClientTlsConfig, Endpoint};
use tracing::{Level, Metadata, Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{Layer, filter::filter_fn, registry::LookupSpan};

use crate::{Config, Error, call, phases};

const SEND_EVERY: Duration = Duration::from_secs(1);
const SEND_WITHIN: Duration = Duration::from_secs(5);
const MAX_QUEUED_SPANS: usize = 8192;

/// Process-wide, like the subscriber that it describes.
static ON: AtomicBool = AtomicBool::new(false);

pub fn are_on() -> bool {
    ON.load(Ordering::Relaxed)
}

pub fn provider(service_name: &str, config: &Config) -> Result<Option<SdkTracerProvider>, Error> {
    if !(0.0..=1.0).contains(&config.sample_ratio) {
        return Err(Error::Ratio(config.sample_ratio));
    }
    let Some(url) = config.otlp_endpoint.as_deref().map(str::trim).filter(|it| !it.is_empty())
    else {
        return Ok(None);
    };
    let batches = BatchConfigBuilder::default()
        .with_max_queue_size(MAX_QUEUED_SPANS)
        .with_scheduled_delay(SEND_EVERY);
    let processor = BatchSpanProcessor::builder(Exporter::new(url)?);
    let provider = SdkTracerProvider::builder()
        .with_resource(Resource::builder().with_service_name(service_name.to_owned()).build())
        .with_sampler(Sampler::parent_based(OnlyRequests(config.sample_ratio)))
        .with_span_processor(processor.with_batch_config(batches.build()).build());
    ON.store(true, Ordering::Relaxed);
    Ok(Some(provider.build()))
}

pub fn layer<S>(provider: &SdkTracerProvider) -> impl Layer<S> + use<S>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    tracing_opentelemetry::layer()
        .with_tracer(provider.tracer("coppice"))
        .with_context_activation(false)
        .with_location(false)
        .with_target(false)
        .with_threads(false)
        .with_tracked_inactivity(false)
        .with_filter(filter_fn(belongs_in_a_trace).with_max_level_hint(LevelFilter::INFO))
}

fn belongs_in_a_trace(metadata: &Metadata<'_>) -> bool {
    let least = if metadata.is_span() { Level::INFO } else { Level::WARN };
    match metadata.target() {
        call::TARGET => metadata.name() != call::UNTRACED,
        phases::TARGET => true,
        target => target.starts_with("coppice") && *metadata.level() <= least,
    }
}

/// Lets a share of requests begin a trace, and no chore.
#[derive(Clone, Debug)]
struct OnlyRequests(f64);

impl ShouldSample for OnlyRequests {
    fn should_sample(
        &self,
        parent: Option<&Context>,
        trace_id: TraceId,
        name: &str,
        kind: &SpanKind,
        attributes: &[KeyValue],
        links: &[Link],
    ) -> SamplingResult {
        let ratio = if *kind == SpanKind::Server { self.0 } else { 0.0 };
        Sampler::TraceIdRatioBased(ratio)
            .should_sample(parent, trace_id, name, kind, attributes, links)
    }
}

/// Has a runtime of its own, so that it outlives the program's and takes none of its time.
#[derive(Debug)]
struct Exporter {
    otlp: opentelemetry_otlp::SpanExporter,
    runtime: Handle,
}

impl Exporter {
    fn new(url: &str) -> Result<Self, Error> {
        let endpoint = Endpoint::from_shared(url.to_owned()).map_err(|_| Error::Endpoint)?;
        let endpoint = match endpoint.uri().scheme_str() {
            Some("http") => endpoint,
            Some("https") => endpoint
                .tls_config(ClientTlsConfig::new().with_native_roots())
                .map_err(Error::setup)?,
            _ => return Err(Error::Endpoint),
        };
        let driver = runtime::Builder::new_current_thread().enable_all().build();
        let driver = driver.map_err(Error::setup)?;
        let runtime = driver.handle().clone();
        thread::Builder::new()
            .name("traces".into())
            .spawn(move || driver.block_on(std::future::pending::<()>()))
            .map_err(Error::setup)?;

        let _inside = runtime.enter();
        let channel = endpoint.connect_timeout(SEND_WITHIN).timeout(SEND_WITHIN).connect_lazy();
        let otlp = opentelemetry_otlp::SpanExporter::builder().with_tonic().with_channel(channel);
        let otlp = otlp.with_timeout(SEND_WITHIN).build().map_err(Error::setup)?;
        Ok(Self { otlp, runtime: runtime.clone() })
    }
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let spans = batch.len() as u64;
        // The batch processor calls this on a thread that does nothing else.
        let sent = self.runtime.block_on(self.otlp.export(batch));
        sent.inspect_err(|_| metrics::counter!("coppice_spans_unsent_total").increment(spans))
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}
