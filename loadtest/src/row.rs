//! A line of the table: which samples it shows, beside which, and what they should come to.

use std::fmt;

#[derive(Clone, Debug)]
pub struct Row {
    pub name: String,
    /// The key of its samples.
    pub series: String,
    pub unit: Unit,
    /// What it is called, and the key of its samples.
    pub reference: Option<(&'static str, String)>,
    pub target: Option<Target>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Milliseconds,
    Mebibytes,
    MebibytesPerSecond,
    OperationsPerSecond,
    Percent,
}

/// Bounds the ratio of the medians, or the median of a row without a reference.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

impl Row {
    pub fn new(series: impl Into<String>, name: impl Into<String>) -> Self {
        let (series, name) = (series.into(), name.into());
        Self { name, series, unit: Unit::Milliseconds, reference: None, target: None }
    }

    pub fn unit(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    pub fn beside(self, name: &'static str, series: impl Into<String>) -> Self {
        Self { reference: Some((name, series.into())), ..self }
    }

    pub fn at_most(self, limit: f64) -> Self {
        Self { target: Some(Target::AtMost(limit)), ..self }
    }

    pub fn at_least(self, limit: f64) -> Self {
        Self { target: Some(Target::AtLeast(limit)), ..self }
    }
}

impl Unit {
    /// The percentile at the bad end.
    pub fn tail(self) -> usize {
        if matches!(self, Self::Milliseconds | Self::Mebibytes) { 95 } else { 5 }
    }

    pub fn show(self, value: f64) -> String {
        format!("{} {self}", rounded(value))
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Milliseconds => "ms",
            Self::Mebibytes => "MiB",
            Self::MebibytesPerSecond => "MiB/s",
            Self::OperationsPerSecond => "IOPS",
            Self::Percent => "%",
        })
    }
}

impl Target {
    pub fn limit(self) -> f64 {
        let (Self::AtMost(limit) | Self::AtLeast(limit)) = self;
        limit
    }

    pub fn is_met_by(self, value: f64) -> bool {
        match self {
            Self::AtMost(limit) => value <= limit,
            Self::AtLeast(limit) => value >= limit,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if matches!(self, Self::AtMost(_)) { '≤' } else { '≥' };
        write!(formatter, "{sign} {}", self.limit())
    }
}

/// Three digits, or a whole number.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&step| value.abs() < step).count();
    format!("{value:.decimals$}")
}
