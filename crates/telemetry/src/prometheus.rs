//! Keeps the process's metrics, and serves them.

use std::{net::SocketAddr, sync::OnceLock, thread, time::Duration};

use axum::{Router, routing::get};
use http::header::CONTENT_TYPE;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use tokio::{net::TcpListener, task::spawn_blocking};

use crate::{Config, Error, child, process};

const SECONDS: [f64; 18] = [
    0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
    30.0, 60.0, 300.0,
];
/// A histogram keeps every sample until it is folded, whether or not anyone scrapes.
const FOLD_EVERY: Duration = Duration::from_secs(5);

/// Process-wide, like the recorder that it reads.
static METRICS: OnceLock<PrometheusHandle> = OnceLock::new();

pub fn install() -> Result<(), Error> {
    let powers_of_four: Vec<f64> = (0..19).map(|power| 4_f64.powi(power)).collect();
    let metrics = PrometheusBuilder::new()
        .set_buckets(&powers_of_four)
        .and_then(|it| it.set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &SECONDS))
        .and_then(PrometheusBuilder::install_recorder)
        .map_err(Error::setup)?;
    let metrics = METRICS.get_or_init(|| metrics);
    let fold = || {
        loop {
            thread::sleep(FOLD_EVERY);
            metrics.run_upkeep();
        }
    };
    thread::Builder::new().name("metrics".into()).spawn(fold).map(drop).map_err(Error::setup)
}

/// Serves `/metrics` and `/healthz` in the background, if the configuration gives an address, and
/// returns the address that it bound. Call it once the program is ready for work.
pub async fn serve(config: &Config) -> Result<Option<SocketAddr>, Error> {
    let Some(address) = config.metrics_address else { return Ok(None) };
    let refused = |error| Error::Listen(address, error);
    let listener = TcpListener::bind(address).await.map_err(refused)?;
    let bound = listener.local_addr().map_err(refused)?;
    let metrics = async || {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4")], child::added_to(render().await).await)
    };
    let routes = Router::new().route("/metrics", get(metrics)).route("/healthz", get("ok\n"));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(Some(bound))
}

pub async fn render() -> String {
    let render = || {
        process::measure();
        METRICS.get().map(PrometheusHandle::render)
    };
    spawn_blocking(render).await.ok().flatten().unwrap_or_default()
}
