//! The accept loop of the servers that drive their own connections.

use std::{net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use socket2::SockRef;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

/// Room for a whole cluster that reconnects at once. The kernel caps it at `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

pub struct Accepted {
    pub socket: TcpStream,
    pub address: SocketAddr,
    /// Dropping it lets another connection in.
    pub slot: OwnedSemaphorePermit,
    /// Cancelled when the connection should finish its requests and close.
    pub stop: CancellationToken,
}

/// Runs `converse` for each connection until `shutdown`, then gives those a moment to finish.
/// While no slot is free, new connections wait in the kernel's queue.
pub async fn serve<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    slots: Arc<Semaphore>,
    shutdown: impl Future,
    converse: impl Fn(Accepted) -> F,
) {
    // Listening again changes only the queue's length.
    if let Err(error) = SockRef::from(&listener).listen(BACKLOG) {
        tracing::warn!(%error, "cannot lengthen the queue of connections");
    }
    let (mut shutdown, mut connections) = (pin!(shutdown), JoinSet::new());
    let stop = CancellationToken::new();
    loop {
        let accepted = tokio::select! {
            _ = &mut shutdown => break,
            Some(_) = connections.join_next() => continue,
            accepted = accept(&listener, &slots, &stop) => accepted,
        };
        connections.spawn(converse(accepted));
    }
    drop(listener);
    stop.cancel();
    let _ = timeout(SHUTDOWN_GRACE, connections.join_all()).await;
}

/// Safe to cancel.
async fn accept(
    listener: &TcpListener,
    slots: &Arc<Semaphore>,
    stop: &CancellationToken,
) -> Accepted {
    let slot = slots.clone().acquire_owned().await.expect("nothing closes the semaphore");
    loop {
        match listener.accept().await {
            Ok((socket, address)) => return Accepted { socket, address, slot, stop: stop.clone() },
            Err(error) => {
                // Most likely out of descriptors, which trying again at once will not cure.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(ACCEPT_BACKOFF).await;
            }
        }
    }
}
