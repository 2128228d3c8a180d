//! A sandbox's metrics and logs. A paused sandbox has none, and is not woken for them.

use axum::Json;
use coppice_proto::v1::{
    GetLogsRequest, GetMetricsRequest, LogEntry, Metric, SandboxState,
    monitor_client::MonitorClient,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::request::{Api, Id};
use crate::{
    error::Result,
    wire::{Query, rfc3339},
};

const DEFAULT_LOG_LINES: usize = 1000;

/// In Unix seconds, both ends included.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn metrics(
    api: Api,
    Id(id): Id,
    Query(window): Query<Window>,
) -> Result<Json<Vec<Value>>> {
    if api.sandbox(&id).await?.state() == SandboxState::Paused {
        return Ok(Json(vec![]));
    }
    let request = GetMetricsRequest { sandbox_id: id };
    let samples = MonitorClient::new(api.link).get_metrics(request).await?.into_inner().metrics;
    let window = window.start.unwrap_or(i64::MIN)..=window.end.unwrap_or(i64::MAX);
    let inside = |sample: &&Metric| window.contains(&sample.time.unwrap_or_default().seconds);
    Ok(Json(samples.iter().filter(inside).map(metric).collect()))
}

fn metric(sample: &Metric) -> Value {
    let percent = sample.cpu_used_percent;
    json!({
        "timestamp": rfc3339(sample.time),
        "timestampUnix": sample.time.unwrap_or_default().seconds,
        "cpuCount": sample.cpus,
        "cpuUsedPct": if percent.is_finite() { percent } else { 0.0 },
        "memUsed": sample.memory_used_bytes,
        "memTotal": sample.memory_total_bytes,
        "memCache": sample.memory_cache_bytes,
        "diskUsed": sample.disk_used_bytes,
        "diskTotal": sample.disk_total_bytes,
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogWindow {
    /// In Unix milliseconds.
    start: Option<i64>,
    limit: Option<usize>,
}

pub async fn logs(api: Api, Id(id): Id, Query(window): Query<LogWindow>) -> Result<Json<Value>> {
    let mut entries = Vec::new();
    if api.sandbox(&id).await?.state() == SandboxState::Running {
        let request = GetLogsRequest { sandbox_id: id };
        entries = MonitorClient::new(api.link).get_logs(request).await?.into_inner().entries;
    }
    let (lines, entries): (Vec<_>, Vec<_>) = (entries.iter())
        .filter(|entry| window.start.is_none_or(|start| milliseconds(entry) >= start))
        .take(window.limit.unwrap_or(DEFAULT_LOG_LINES))
        .map(|entry| {
            let (timestamp, message) = (rfc3339(entry.time), &entry.message);
            let level = ["warn", "error"].into_iter().find(|level| *level == entry.level);
            let level = level.unwrap_or("info");
            let line = json!({ "level": level, "logger": "envd", "message": message }).to_string();
            (
                json!({ "timestamp": timestamp, "line": line }),
                json!({ "timestamp": timestamp, "level": level, "message": message, "fields": {} }),
            )
        })
        .unzip();
    Ok(Json(json!({ "logs": lines, "logEntries": entries })))
}

fn milliseconds(entry: &LogEntry) -> i64 {
    let time = entry.time.unwrap_or_default();
    time.seconds.saturating_mul(1000).saturating_add((time.nanos / 1_000_000).into())
}
