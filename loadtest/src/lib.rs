//! What the benchmarks share. `docs/benchmarks.md` gives their method.

pub mod report;
pub mod samples;
