//! The only public door. It checks callers and arguments, answers reads from the records, and
//! sends the rest to the service that owns it.

mod admin;
mod auth;
mod builds;
mod launch;
pub mod limits;
mod routing;
mod sandboxes;
mod server;
mod snapshots;
mod templates;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use coppice_proto::{
    Link,
    internal::{catalog_client::CatalogClient, scheduler_client::SchedulerClient},
};
use coppice_records::Records;
use tonic::service::Routes;

pub use auth::Caller;

/// The template of a request that names none.
pub const DEFAULT_TEMPLATE: &str = "base";

#[derive(Clone)]
pub struct Gateway {
    config: Arc<Config>,
    builds: Arc<builds::Builds>,
    /// Built on first use. Its handlers hold a gateway whose own cell stays empty.
    routes: Arc<OnceLock<Routes>>,
}

pub struct Config {
    pub records: Records,
    pub scheduler: Link,
    pub snapshotd: Link,
    /// By node id.
    pub nodes: BTreeMap<String, Link>,
}

impl Gateway {
    pub fn new(config: Config) -> Self {
        Self { config: Arc::new(config), builds: Arc::default(), routes: Arc::default() }
    }

    fn records(&self) -> &Records {
        &self.config.records
    }

    fn scheduler(&self) -> SchedulerClient<Link> {
        SchedulerClient::new(self.config.scheduler.clone())
    }

    fn catalog(&self) -> CatalogClient<Link> {
        CatalogClient::new(self.config.snapshotd.clone())
    }
}
