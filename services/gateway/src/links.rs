//! The ways to the other services. A broken connection comes out of them with a `Reason`.

use std::{error::Error, sync::Arc};

use coppice_proto::{
    Link, Reason,
    internal::{
        catalog_client::CatalogClient, layer_store_client::LayerStoreClient,
        node_client::NodeClient, scheduler_client::SchedulerClient,
    },
};
use http::Request;
use http_body_util::BodyExt;
use tonic::{ConnectError, Result, Status, body::Body};
use tower::ServiceExt;

use crate::Gateway;

/// Internal methods that change nothing which a caller can see, or which a repeat would not.
const HARMLESS: [&str; 18] = [
    "Catalog/Keep",
    "Catalog/List",
    "Catalog/Resolve",
    "Gateway/ListHolds",
    "Gateway/ReadBuild",
    "Gateway/StopWork",
    "LayerStore/Put",
    "LayerStore/Read",
    "Node/Hold",
    "Node/Settle",
    "Node/Store",
    "Scheduler/AcquireLease",
    "Scheduler/Admit",
    "Scheduler/Describe",
    "Scheduler/ListLeases",
    "Scheduler/Place",
    "Scheduler/Pulse",
    "Scheduler/RenewLease",
];

impl Gateway {
    pub(crate) fn scheduler(&self) -> SchedulerClient<Link> {
        SchedulerClient::new(explained("the scheduler", self.peers().scheduler()))
    }

    pub(crate) fn catalog(&self) -> CatalogClient<Link> {
        CatalogClient::new(explained("snapshotd", self.peers().snapshotd()))
    }

    pub(crate) fn layer_store(&self) -> LayerStoreClient<Link> {
        LayerStoreClient::new(explained("snapshotd", self.peers().snapshotd()))
    }

    pub(crate) fn node_link(&self, id: &str) -> Result<Link> {
        Ok(explained("the node", self.peers().node(id)?))
    }

    /// That node if it is registered, and otherwise another.
    pub(crate) fn any_node_link(&self, preferred_id: &str) -> Result<Link> {
        Ok(explained("the node", self.peers().node_or_any(preferred_id)?))
    }

    pub(crate) fn node(&self, id: &str) -> Result<NodeClient<Link>> {
        self.node_link(id).map(NodeClient::new)
    }

    /// A node that the scheduler chose. If it has left since, another may do.
    pub(crate) fn chosen_node(&self, id: &str) -> Result<NodeClient<Link>> {
        self.node(id).map_err(|error| unsent(error.message().into()))
    }
}

pub fn explained(peer: &'static str, link: Link) -> Link {
    Link::new(tower::service_fn(move |request: Request<Body>| {
        let method = request.uri().path().strip_prefix("/coppice.internal.v1.");
        let harmless = method.is_some_and(|method| HARMLESS.contains(&method));
        let explain = move |error| explain(peer, harmless, error);
        let response = link.clone().oneshot(request);
        async move {
            let response = response.await.map_err(explain)?;
            Result::<_>::Ok(response.map(|body| Body::new(body.map_err(explain))))
        }
    }))
}

fn explain(peer: &str, harmless: bool, error: Status) -> Status {
    if Reason::of(&error).is_some() {
        return error;
    }
    if caused_by::<ConnectError>(&error) {
        return unsent(format!("cannot connect to {peer}: {}", error.message()));
    }
    let reason = if harmless { Reason::Unavailable } else { Reason::NodeUnreachable };
    reason.error(format!("the connection to {peer} broke: {}", error.message()))
}

#[derive(Debug, thiserror::Error)]
#[error("the request was never sent")]
struct Unsent;

fn unsent(message: String) -> Status {
    let mut error = Reason::Unavailable.error(message);
    error.set_source(Arc::new(Unsent));
    error
}

/// Whether a node turned a grant down, or never heard of it, so that another grant is worth a try.
pub fn is_refusal(error: &Status) -> bool {
    Reason::of(error) == Some(Reason::NoCapacity) || caused_by::<Unsent>(error)
}

fn caused_by<E: Error + 'static>(error: &Status) -> bool {
    std::iter::successors(error.source(), |&it| it.source()).any(|it| it.is::<E>())
}

#[cfg(test)]
mod tests {
    use coppice_proto::v1::SandboxRef;
    use tokio::{io::AsyncReadExt, net::UnixListener};

    use super::*;

    #[tokio::test]
    async fn a_call_is_retryable_only_if_nothing_can_have_happened() {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("node");
        let node = || NodeClient::new(explained("the node", Link::unix(socket.clone())));
        let refused = node().delete(SandboxRef::default()).await.unwrap_err();
        assert_eq!((Reason::of(&refused), is_refusal(&refused)), (Some(Reason::Unavailable), true));

        let listener = UnixListener::bind(&socket).unwrap();
        tokio::spawn(async move {
            while let Ok((mut connection, _)) = listener.accept().await {
                // More than the preface and settings, so the request has been sent.
                connection.read_exact(&mut [0; 100]).await.unwrap();
            }
        });
        let cut = node().delete(SandboxRef::default()).await.unwrap_err();
        assert_eq!((Reason::of(&cut), is_refusal(&cut)), (Some(Reason::NodeUnreachable), false));
        let cut = node().settle(SandboxRef::default()).await.unwrap_err();
        assert_eq!((Reason::of(&cut), is_refusal(&cut)), (Some(Reason::Unavailable), false));
    }
}
