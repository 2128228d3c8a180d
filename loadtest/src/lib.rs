//! What the benchmarks share. `docs/performance.md` gives their method.

pub mod plot;
pub mod report;
pub mod row;
pub mod samples;
