//! The cache's metrics. The handles are taken once, since reads count on them.

use metrics::{Counter, Gauge, counter, gauge};

pub struct Figures {
    /// Reads of a packed layer that its file or a cached piece answered.
    pub hits: Counter,
    /// Pieces that were fetched.
    pub misses: Counter,
    pub fetched_bytes: Counter,
    pub failed_fetches: Counter,
    pub uploaded_bytes: Counter,
    /// To make room, as opposed to what was deleted.
    pub evicted_layers: Counter,
    pub evicted_pieces: Counter,
    pub layer_bytes: Gauge,
    pub piece_bytes: Gauge,
}

impl Figures {
    pub fn new(limit: u64) -> Self {
        gauge!("coppice_cache_limit_bytes").set(limit as f64);
        Self {
            hits: counter!("coppice_cache_hits_total"),
            misses: counter!("coppice_cache_misses_total"),
            fetched_bytes: counter!("coppice_cache_fetched_bytes_total"),
            failed_fetches: counter!("coppice_cache_failed_fetches_total"),
            uploaded_bytes: counter!("coppice_cache_uploaded_bytes_total"),
            evicted_layers: counter!("coppice_cache_evictions_total", "kind" => "layer"),
            evicted_pieces: counter!("coppice_cache_evictions_total", "kind" => "piece"),
            layer_bytes: gauge!("coppice_cache_bytes", "kind" => "layer"),
            piece_bytes: gauge!("coppice_cache_bytes", "kind" => "piece"),
        }
    }
}
