//! A service's credentials, kept current with its files.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use coppice_proto::Role;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep},
};

use crate::{Error, credentials::Credentials, files::Files};

/// Reading works where change notices do not: on network filesystems, and through swapped links.
const READ_INTERVAL: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(60 * 60);
const WARNING_DAYS: u64 = 14;

#[derive(Clone)]
pub struct Identity {
    pub(crate) role: Role,
    pub(crate) credentials: watch::Receiver<Arc<Credentials>>,
}

impl Identity {
    /// Reads `ca.pem`, `<role>.pem` and `<role>.key`, now and whenever they change.
    pub fn load(directory: &Path, role: Role) -> Result<Self, Error> {
        let files = Files::read(directory, role)?;
        let (current, credentials) = watch::channel(Arc::new(Credentials::new(&files, role)?));
        tokio::spawn(follow(directory.into(), role, files, current));
        Ok(Self { role, credentials })
    }

    pub(crate) fn current(&self) -> Arc<Credentials> {
        self.credentials.borrow().clone()
    }
}

async fn follow(
    directory: PathBuf,
    role: Role,
    mut in_use: Files,
    current: watch::Sender<Arc<Credentials>>,
) {
    let (mut last_problem, mut next_warning) = (None, Instant::now());
    while !current.is_closed() {
        if next_warning <= Instant::now() {
            next_warning += WARNING_INTERVAL;
            if current.borrow().expires_within(Duration::from_secs(WARNING_DAYS * 24 * 60 * 60)) {
                tracing::warn!("this service's certificate ends within {WARNING_DAYS} days");
            }
        }
        sleep(READ_INTERVAL).await;
        let directory = directory.clone();
        let Ok(read) = spawn_blocking(move || Files::read(&directory, role)).await else { return };
        let renewal = read.and_then(|files| {
            if files != in_use {
                current.send_replace(Credentials::new(&files, role)?.into());
                tracing::info!("using renewed certificates");
                in_use = files;
            }
            Ok(())
        });
        let problem = renewal.err().map(|error| error.to_string());
        if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
            tracing::warn!("keeping the certificates in use: {problem}");
        }
        last_problem = problem;
    }
}
