use std::{fmt, sync::Arc, time::Duration};

use tokio_util::task::TaskTracker;

use crate::{Raw, Result, Settings, gateways::Gateways};

/// Long enough for a gateway to restart, or a scheduler to be elected.
const PATIENCE: Duration = Duration::from_secs(30);

/// One HTTP/2 connection, shared by clones and made again when it is lost.
#[derive(Clone)]
pub struct Client {
    pub(crate) gateways: Arc<Gateways>,
    pub(crate) patience: Duration,
    /// Owns what this client starts.
    pub(crate) lease_id: Option<Arc<str>>,
    /// The deletion of what cancelled calls had started.
    pub(crate) sweeps: TaskTracker,
}

impl Client {
    /// `url` may name several gateways, with commas between, and they are tried in random order.
    /// `https` trusts the system's roots.
    pub async fn connect(url: &str, api_key: &str) -> Result<Self> {
        Self::connect_with(&Settings::new(url, api_key)).await
    }

    /// Fails at once if no gateway accepts a connection.
    pub async fn connect_with(settings: &Settings) -> Result<Self> {
        let gateways = Arc::new(Gateways::connect(settings).await?);
        let sweeps = TaskTracker::new();
        // A closed tracker still takes tasks, and can be waited for at any time.
        sweeps.close();
        Ok(Self { gateways, patience: PATIENCE, lease_id: None, sweeps })
    }

    /// Connects as [`Settings::from_env`] says.
    pub async fn from_env() -> Result<Self> {
        Self::connect_with(&Settings::from_env()?).await
    }

    /// A clone whose calls go on retrying for this long, in place of 30 seconds. Zero: no retries.
    #[must_use]
    pub fn with_patience(&self, patience: Duration) -> Self {
        Self { patience, ..self.clone() }
    }

    /// A clone whose new sandboxes belong to a lease, such as one that another process holds.
    #[must_use]
    pub fn with_lease(&self, lease_id: &str) -> Self {
        Self { lease_id: Some(lease_id.into()), ..self.clone() }
    }

    /// Waits until the sandboxes of cancelled creates and forks are deleted, which happens in the
    /// background. A program without a lease should call it before it exits.
    pub async fn swept(&self) {
        self.sweeps.wait().await;
    }

    /// The generated clients, on this connection and with this key.
    pub fn raw(&self) -> Raw {
        Raw(self.gateways.clone().link())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Client")
    }
}
