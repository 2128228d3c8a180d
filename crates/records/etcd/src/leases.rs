//! etcd's leases: one for each session, and one that clears away this process's receipts and markers.

use std::time::Duration;

use tokio::{
    sync::Mutex,
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tonic::Code;

use crate::{RETRY_AFTER, connection::Connection, failure::Failure};

const DAY: Duration = Duration::from_secs(86_400);

/// A lease that is never renewed. It is replaced while it still has days to run, so that a receipt
/// outlasts an outage.
pub struct Scratch {
    connection: Connection,
    current: Mutex<Option<(i64, Instant)>>,
}

impl Scratch {
    pub fn new(connection: Connection) -> Self {
        Self { connection, current: Mutex::default() }
    }

    pub async fn lease(&self) -> Result<i64, Failure> {
        let mut current = self.current.lock().await;
        if let Some((lease, _)) = current.filter(|(_, granted)| granted.elapsed() < DAY) {
            return Ok(lease);
        }
        Ok(current.insert(grant(&self.connection, 3 * DAY).await?).0)
    }

    /// etcd may have lost it, as it does when it is restored from a backup.
    pub async fn forget(&self, lease: i64) {
        self.current.lock().await.take_if(|(current, _)| *current == lease);
    }
}

/// Returns the lease, and a time no later than the start of its `ttl`.
pub async fn grant(connection: &Connection, ttl: Duration) -> Result<(i64, Instant), Failure> {
    let seconds = ttl.as_secs_f64().ceil() as i64;
    let granted = connection.ask(|mut client| async move {
        let asked = Instant::now();
        Ok((client.lease_grant(seconds, None).await?.id(), asked))
    });
    granted.await
}

/// Returns when the lease is gone, or has only an eighth of its `ttl` left for certain.
pub async fn keep_alive(connection: Connection, lease: i64, ttl: Duration, mut renewed: Instant) {
    loop {
        sleep_until(renewed + ttl / 5).await;
        match timeout_at(renewed + ttl * 7 / 8, renew(&connection, lease)).await {
            Ok(Some(asked)) => renewed = asked,
            Ok(None) | Err(_) => return,
        }
    }
}

async fn renew(connection: &Connection, lease: i64) -> Option<Instant> {
    loop {
        let asked = Instant::now();
        match connection.once(|mut it| async move { it.lease_keep_alive(lease).await }).await {
            Ok(_) => return Some(asked),
            Err(Failure::Refused(Code::NotFound, _)) => return None,
            Err(_) => sleep(RETRY_AFTER).await,
        }
    }
}
