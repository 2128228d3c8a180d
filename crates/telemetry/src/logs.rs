//! Logs go to standard error, one line each.

use std::{
    env,
    io::{IsTerminal, stderr},
};

use tracing::{Level, Metadata};
use tracing_subscriber::{
    EnvFilter, Layer, Registry,
    filter::{FilterExt, filter_fn},
    fmt,
};

use crate::{Error, LogFormat};

const DEFAULT_FILTER: &str = "info,fuser=error,libublk=warn";

pub fn layer(format: LogFormat) -> Result<impl Layer<Registry>, Error> {
    let asked = env::var("COPPICE_LOG").unwrap_or_default();
    let directives = Some(asked.trim()).filter(|it| !it.is_empty()).unwrap_or(DEFAULT_FILTER);
    let filter = EnvFilter::builder().parse(directives).map_err(Error::Filter)?;

    let terminal = stderr().is_terminal();
    // Otherwise a closed standard error makes every log line panic.
    let lines = fmt::layer().with_writer(stderr).log_internal_errors(false);
    let lines = match (format, terminal) {
        (LogFormat::Text, _) | (LogFormat::Auto, true) => lines.with_ansi(terminal).boxed(),
        _ => lines.json().flatten_event(true).with_current_span(false).boxed(),
    };
    Ok(lines.with_filter(filter.and(filter_fn(is_discreet))))
}

/// Libraries' debug lines quote headers, tokens and request bodies, so no filter turns them on.
fn is_discreet(line: &Metadata) -> bool {
    *line.level() <= Level::INFO
        || line.target().starts_with("coppice")
        || line.target() == "access"
}
