//! Arguments that several commands share.

use std::{env, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use coppice_client::{time, v1};
use futures::{StreamExt, stream};

use crate::{network::Rules, text};

const CALLS_AT_ONCE: usize = 16;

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
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Pause at the timeout instead of ending
    #[arg(long)]
    pause_on_timeout: bool,
    /// Resume when a command, file or port call finds it paused
    #[arg(long)]
    auto_resume: bool,
    /// A label to find it by
    #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = pair)]
    labels: Vec<Pair>,
    /// A variable for every command. NAME alone takes its value from here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<Pair>,
    #[command(flatten)]
    rules: Rules,
}

impl From<Options> for v1::SandboxOptions {
    fn from(options: Options) -> Self {
        let Options { pause_on_timeout, auto_resume, .. } = options;
        let lifecycle = v1::Lifecycle { pause_on_timeout, auto_resume, ..<_>::default() };
        Self {
            timeout: options.timeout.map(time::span),
            labels: options.labels.into_iter().collect(),
            env: options.env.into_iter().collect(),
            // Left unset, these two are inherited by a fork.
            lifecycle: (pause_on_timeout || auto_resume).then_some(lifecycle),
            network: options.rules.applied_to(<_>::default()),
        }
    }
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

/// Acts on every id, whether or not others fail.
pub async fn for_each<T>(
    ids: &[String],
    act: impl AsyncFn(&str) -> coppice_client::Result<T>,
) -> Result<()> {
    if let [only] = ids {
        return Ok(act(only).await.map(drop)?);
    }
    let act = &act;
    let mut outcomes =
        stream::iter(ids).map(|id| async move { (id, act(id).await) }).buffered(CALLS_AT_ONCE);
    let mut failed = 0;
    while let Some((id, outcome)) = outcomes.next().await {
        if let Err(error) = outcome {
            text::note(format_args!("{id}: {error}"));
            failed += 1;
        }
    }
    ensure!(failed == 0, "{failed} of {} failed", ids.len());
    Ok(())
}
