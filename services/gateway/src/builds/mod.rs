//! Template builds: restore, commands, capture.
//!
//! A build is a client of the native API, as a tenant that no key can belong to. So its sandbox
//! and the snapshots of its steps are out of everyone's sight, and the one transaction that marks
//! it ready is also the first that gives the real tenant anything.
//!
//! It runs on the gateway that created it, which its template's record names.

mod accounts;
mod cache;
mod calls;
mod context;
mod door;
mod finish;
mod holds;
mod job;
mod log;
mod recipe;
mod run;
mod sweep;
mod trim;
mod uploads;
mod workshop;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use self::{holds::Holds, job::Job};

/// The others wait their turn.
const BUILDS_AT_ONCE: usize = 8;
/// No tenant's name can hold a `+`.
const HIDDEN_SUFFIX: &str = "+builds";
/// On a build's sandbox, with the build's id.
const BUILD_LABEL: &str = "build";

/// What this process is building.
pub(crate) struct Builds {
    /// The unfinished ones, by build id.
    jobs: Mutex<HashMap<String, Arc<Job>>>,
    turns: Semaphore,
    holds: Holds,
    cache_grew: Notify,
}

impl Default for Builds {
    fn default() -> Self {
        Self {
            jobs: Mutex::default(),
            turns: Semaphore::new(BUILDS_AT_ONCE),
            holds: Holds::default(),
            cache_grew: Notify::new(),
        }
    }
}

impl Builds {
    fn job(&self, build_id: &str) -> Option<Arc<Job>> {
        self.jobs.lock().get(build_id).cloned()
    }

    /// Of the builds themselves too.
    pub fn held_ids(&self) -> Vec<String> {
        self.jobs.lock().keys().cloned().chain(self.holds.ids()).collect()
    }

    /// Returns once the build has finished.
    pub async fn cancel(&self, build_id: &str, why: &str) {
        if let Some(job) = self.job(build_id) {
            job.cancel(why);
            job.finished.cancelled().await;
        }
    }
}

pub fn is_hidden_tenant(tenant: &str) -> bool {
    tenant.ends_with(HIDDEN_SUFFIX)
}

fn hidden_tenant(tenant: &str) -> String {
    format!("{tenant}{HIDDEN_SUFFIX}")
}
