use std::time::Duration;

use crate::{time, v1};

const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// What a new sandbox is given. A fork inherits its parent's labels and variables, which these add
/// to, and its lifecycle, network and lease unless they are set here.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options(v1::SandboxOptions);

impl Options {
    pub fn new() -> Self {
        Self::default()
    }

    /// How long until it ends, in place of an hour.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = Some(time::span(timeout));
        self
    }

    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.labels.insert(name.into(), value.into());
        self
    }

    /// A variable for every command.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.env.insert(name.into(), value.into());
        self
    }

    /// Its place among this tenant's waiting requests. Give graders [`v1::Priority::High`].
    pub fn priority(mut self, priority: v1::Priority) -> Self {
        self.0.queueing.get_or_insert_default().set_priority(priority);
        self
    }

    /// How long to wait for room before `NO_CAPACITY`, in place of an hour.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.0.queueing.get_or_insert_default().max_wait = Some(time::span(max_wait));
        self
    }

    /// Gives up its room after this long without a command or connection. The next call wakes it.
    pub fn idle_pause(mut self, idle: Duration) -> Self {
        self.0.lifecycle.get_or_insert_default().idle_pause = Some(time::span(idle));
        self
    }

    pub fn pause_on_timeout(mut self) -> Self {
        self.0.lifecycle.get_or_insert_default().pause_on_timeout = true;
        self
    }

    pub fn network(mut self, network: v1::Network) -> Self {
        self.0.network = Some(network);
        self
    }
}

impl From<Options> for v1::SandboxOptions {
    fn from(options: Options) -> Self {
        options.0
    }
}

/// What is left of `max_wait` for a request that was first sent `elapsed` ago.
pub(crate) fn shortened(queueing: Option<v1::Queueing>, elapsed: Duration) -> Option<v1::Queueing> {
    let queueing = queueing.unwrap_or_default();
    let left = queueing.max_wait.map_or(LONGEST_WAIT, time::duration).saturating_sub(elapsed);
    Some(v1::Queueing { max_wait: Some(time::span(left)), ..queueing })
}
