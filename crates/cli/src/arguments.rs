//! Arguments that several commands share.

use std::{collections::BTreeMap, env};

use clap::{Args, ValueEnum, value_parser};
use coppice_client::{time, v1};

use crate::network::Rules;

pub type Pair = (String, String);

#[derive(Args)]
pub struct Size {
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    memory_mib: Option<u32>,
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    disk_mib: Option<u32>,
}

impl From<Size> for v1::Resources {
    fn from(size: Size) -> Self {
        Self {
            cpus: size.cpus.unwrap_or_default(),
            memory_mib: size.memory_mib.unwrap_or_default(),
            disk_mib: size.disk_mib.unwrap_or_default(),
        }
    }
}

#[derive(Args)]
pub struct Options {
    /// How long until it ends, such as 90s or 2h [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = span)]
    timeout: Option<time::Span>,
    /// A variable for every command. NAME alone takes its value from here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<Pair>,
    /// A label to find it by
    #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = pair)]
    labels: Vec<Pair>,
    /// Delete it when this lease ends
    #[arg(long, value_name = "LEASE_ID")]
    lease: Option<String>,
    /// Pause at the timeout instead of ending
    #[arg(long)]
    pause_on_timeout: bool,
    /// Resume when a command, file or port call finds it paused
    #[arg(long)]
    auto_resume: bool,
    /// Sleep after this long without a command or connection, and wake on the next call
    #[arg(long, value_name = "DURATION", value_parser = span)]
    idle_pause: Option<time::Span>,
    /// Delete it once it has been paused for this long
    #[arg(long, value_name = "DURATION", value_parser = span)]
    paused_retention: Option<time::Span>,
    #[command(flatten)]
    queueing: Queueing,
    #[command(flatten)]
    rules: Rules,
}

impl From<Options> for v1::SandboxOptions {
    fn from(options: Options) -> Self {
        let Options { pause_on_timeout, auto_resume, idle_pause, paused_retention, .. } = options;
        let lifecycle = v1::Lifecycle {
            pause_on_timeout,
            auto_resume,
            idle_pause,
            paused_retention,
            pause_disk_only: false,
        };
        Self {
            timeout: options.timeout,
            labels: options.labels.into_iter().collect(),
            env: options.env.into_iter().collect(),
            queueing: Some(options.queueing.into()),
            // Left unset, these three are inherited by a fork.
            lease_id: options.lease.unwrap_or_default(),
            lifecycle: Some(lifecycle).filter(|lifecycle| *lifecycle != <_>::default()),
            network: options.rules.applied_to(<_>::default()),
        }
    }
}

#[derive(Args, Clone, Copy)]
pub struct Queueing {
    /// Its place among your requests that wait for room
    #[arg(long, default_value = "normal")]
    priority: Priority,
    /// How long to wait for room. 0s: do not wait [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = span)]
    max_wait: Option<time::Span>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Priority {
    Low,
    Normal,
    High,
}

impl From<Queueing> for v1::Queueing {
    fn from(Queueing { priority, max_wait }: Queueing) -> Self {
        let priority = match priority {
            Priority::Low => v1::Priority::Low,
            Priority::Normal => v1::Priority::Normal,
            Priority::High => v1::Priority::High,
        };
        Self { priority: priority.into(), max_wait }
    }
}

#[derive(Args)]
pub struct Labelled {
    /// Only those with this label
    #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = pair)]
    labels: Vec<Pair>,
}

impl From<Labelled> for BTreeMap<String, String> {
    fn from(Labelled { labels }: Labelled) -> Self {
        labels.into_iter().collect()
    }
}

pub fn span(text: &str) -> Result<time::Span, humantime::DurationError> {
    humantime::parse_duration(text).map(time::span)
}

pub fn pair(text: &str) -> Result<Pair, &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err("expected NAME=VALUE"),
    }
}

pub fn variable(text: &str) -> Result<Pair, &'static str> {
    if text.contains('=') {
        return pair(text);
    }
    let value = env::var(text).map_err(|_| "expected NAME=VALUE, or a NAME that is set here")?;
    Ok((text.into(), value))
}
