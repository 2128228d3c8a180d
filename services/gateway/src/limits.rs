//! The API's stated limits. Messages are held to gRPC's usual 4 MiB before they get here.

use std::{collections::BTreeMap, time::Duration};

use coppice_net::Policy;
use coppice_proto::{
    Reason, ids,
    time::{self, Span},
    v1::{AcquireLeaseRequest, Network, Priority, Queueing, SandboxOptions},
};
use tonic::Result;

pub const MAX_FORK: u32 = 100;
pub const MAX_BATCH: u32 = 1000;
/// For room. A longer one is cut to this.
pub const MAX_WAIT: Duration = Duration::from_secs(3600);
pub const MAX_GRAFT_PATHS: usize = 256;
pub const MAX_GRAFT_BYTES: u64 = 1 << 30;
pub const MAX_PATH_BYTES: usize = 4096;
pub const MAX_NODE_ID_BYTES: usize = 255;
/// Of a lease's time to live, and of its grace.
pub const MAX_LEASE_TIME: Duration = Duration::from_secs(86_400);
pub const MAX_NAME_BYTES: usize = 128;
/// A name, a colon and a tag.
pub const MAX_REFERENCE_BYTES: usize = 2 * MAX_NAME_BYTES + 1;
/// Of one template.
pub const MAX_TAGS: usize = 100;
pub const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;
pub const MAX_PROXY_HOST_BYTES: usize = 255;
/// Of a timeout or a retention.
pub const MAX_DAYS: i64 = 3650;
pub const MAX_LABELS: usize = 256;
pub const MAX_LABEL_BYTES: usize = 64 << 10;
pub const MAX_VARIABLES: usize = 1024;
pub const MAX_ENV_BYTES: usize = 512 << 10;
/// Linux starts no program with a longer one.
pub const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;

type Pairs = BTreeMap<String, String>;

fn require(holds: bool, complaint: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Reason::InvalidArgument.error(complaint())) }
}

pub(crate) fn length(what: &str, text: &str, most: usize) -> Result<()> {
    require(text.len() <= most, || format!("the {what} is longer than {most} bytes"))
}

pub(crate) fn name(what: &str, name: &str) -> Result<()> {
    length(what, name, MAX_NAME_BYTES)?;
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    require(name.starts_with(plain) && name.chars().all(|c| plain(c) || "._-".contains(c)), || {
        format!("the {what} {name:?} must match [a-z0-9][a-z0-9._-]*")
    })
}

/// Of a template or snapshot to look up.
pub(crate) fn reference(text: &str) -> Result<()> {
    length("template", text, MAX_REFERENCE_BYTES)
}

/// Empty means no name.
pub(crate) fn template_name(text: &str) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    name("template name", text)?;
    let id = text.strip_prefix(ids::SNAPSHOT_PREFIX).is_some_and(ids::is_random);
    require(!id, || format!("the template name {text} looks like a snapshot's id"))
}

pub(crate) fn tags(tags: &[String]) -> Result<()> {
    require((1..=MAX_TAGS).contains(&tags.len()), || format!("give 1 to {MAX_TAGS} tags"))?;
    tags.iter().try_for_each(|tag| {
        name("tag", tag)?;
        let is_id = tag.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        require(!is_id, || format!("the tag {tag} looks like a build's id"))
    })
}

pub(crate) fn upload_key(key: &str) -> Result<()> {
    let plain = key.bytes().all(|byte| byte.is_ascii_alphanumeric());
    require(plain && (1..=MAX_NAME_BYTES).contains(&key.len()), || {
        format!("an upload's key has 1 to {MAX_NAME_BYTES} letters and digits")
    })
}

pub(crate) fn count(what: &str, count: u32, most: u32) -> Result<()> {
    require((1..=most).contains(&count), || format!("a {what}'s count is 1 to {most}, not {count}"))
}

pub(crate) fn queueing(queueing: Option<Queueing>) -> Result<()> {
    let Queueing { priority, max_wait } = queueing.unwrap_or_default();
    require(Priority::try_from(priority).is_ok(), || format!("there is no priority {priority}"))?;
    span("longest wait", max_wait)
}

pub(crate) fn lease(request: &AcquireLeaseRequest) -> Result<()> {
    if !request.name.is_empty() {
        name("lease name", &request.name)?;
    }
    at_least_a_second("time to live", request.ttl)?;
    span("grace", request.grace)?;
    let mut times = request.ttl.into_iter().chain(request.grace).map(time::duration);
    require(times.all(|time| time <= MAX_LEASE_TIME), || {
        "a lease's time to live and its grace are each at most a day".into()
    })
}

pub(crate) fn lease_id(id: &str) -> Result<()> {
    length("lease id", id, MAX_NAME_BYTES)
}

pub(crate) fn filters(texts: [&String; 3]) -> Result<()> {
    texts.into_iter().try_for_each(|text| length("filter", text, MAX_REFERENCE_BYTES))
}

pub(crate) fn labels(labels: &Pairs) -> Result<()> {
    pairs("labels", labels, MAX_LABELS, MAX_LABEL_BYTES)
}

fn at_least_a_second(what: &str, given: Option<Span>) -> Result<()> {
    span(what, given)?;
    require(given.is_none_or(|it| it.seconds >= 1), || format!("the {what} is at least a second"))
}

pub(crate) fn span(what: &str, span: Option<Span>) -> Result<()> {
    let Span { seconds, nanos } = span.unwrap_or_default();
    let valid = (0..=MAX_DAYS * 86_400).contains(&seconds) && (0..1_000_000_000).contains(&nanos);
    require(valid, || format!("the {what} must be between zero and {MAX_DAYS} days"))
}

pub(crate) fn network(network: Option<&Network>) -> Result<()> {
    let Some(network) = network else { return Ok(()) };
    length("proxy host", &network.proxy_host, MAX_PROXY_HOST_BYTES)?;
    require(network.proxy_host.bytes().all(|byte| byte.is_ascii_graphic()), || {
        format!("the proxy host {:?} is no host name", network.proxy_host)
    })?;
    let policy = Policy::try_from(network);
    policy.map(drop).map_err(|error| Reason::InvalidArgument.error(error.to_string()))
}

/// What a sandbox inherits counts too, or generations of forks could grow without bound.
pub(crate) fn options(options: &SandboxOptions, mut labels: Pairs, mut env: Pairs) -> Result<()> {
    span("timeout", options.timeout)?;
    span("paused retention", options.lifecycle.and_then(|it| it.paused_retention))?;
    at_least_a_second("idle pause", options.lifecycle.and_then(|it| it.idle_pause))?;
    network(options.network.as_ref())?;
    queueing(options.queueing)?;
    lease_id(&options.lease_id)?;

    labels.extend(options.labels.clone());
    self::labels(&labels)?;
    env.extend(options.env.clone());
    pairs("environment variables", &env, MAX_VARIABLES, MAX_ENV_BYTES)?;
    options.env.iter().try_for_each(|(name, value)| variable(name, value))
}

fn pairs(what: &str, pairs: &Pairs, most: usize, most_bytes: usize) -> Result<()> {
    let bytes: usize = pairs.iter().map(|(key, value)| key.len() + value.len()).sum();
    require(pairs.len() <= most && bytes <= most_bytes, || {
        format!("there can be at most {most} {what}, of {most_bytes} bytes in all")
    })
}

/// Values may be secrets, so no complaint repeats one.
fn variable(name: &str, value: &str) -> Result<()> {
    let shown = name.split('=').next().unwrap_or_default();
    require(!name.is_empty() && !name.contains(['=', '\0']), || {
        format!("the name of environment variable `{shown:.64}` is empty or holds `=` or NUL")
    })?;
    require(!value.contains('\0') && name.len() + value.len() <= MAX_VARIABLE_BYTES, || {
        format!(
            "environment variable `{shown:.64}` holds NUL or is over {MAX_VARIABLE_BYTES} bytes"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(range: std::ops::Range<usize>) -> Pairs {
        range.map(|number| (number.to_string(), String::new())).collect()
    }

    #[test]
    fn inherited_labels_count_toward_the_limit() {
        let added = SandboxOptions { labels: numbered(0..2), ..SandboxOptions::default() };
        assert!(options(&added, numbered(0..MAX_LABELS), Pairs::new()).is_ok());
        assert!(options(&added, numbered(1..MAX_LABELS + 1), Pairs::new()).is_err());
    }

    #[test]
    fn a_bad_variable_is_named_without_its_value() {
        for (name, value) in [("TOKEN=hunter2", ""), ("TOKEN", "hunter2\0")] {
            let refusal = variable(name, value).unwrap_err();
            assert!(refusal.message().contains("TOKEN") && !refusal.message().contains("hunter2"));
        }
    }

    #[test]
    fn a_template_name_can_be_neither_a_path_nor_an_id() {
        for bad in ["a/b", "..", "Base", &ids::snapshot(), &"a".repeat(MAX_NAME_BYTES + 1)] {
            assert!(template_name(bad).is_err(), "{bad}");
        }
        for good in ["", "snap-test", "py3.12_slim"] {
            assert!(template_name(good).is_ok(), "{good}");
        }
    }
}
