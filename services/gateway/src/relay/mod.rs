//! Calls for a guest: the way to its node, and waking it first if need be.

mod replay;
mod wake;

use std::{sync::Arc, time::Duration};

use coppice_proto::{
    Link, Reason,
    v1::{Priority, Sandbox},
};
use coppice_relay::{Hop, Router};
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Extensions, Result, Status, body::Body};
use tower::ServiceExt;

use self::replay::Recording;
pub use self::wake::Wakes;
use crate::{Caller, Gateway, call::WaitLimit, routing::Found};

/// A sandbox can fall asleep again between its waking and the call's arrival.
const REPLAYS: usize = 3;

/// How long, and at what priority, a call waits for its sandbox to wake.
pub type Patience = (WaitLimit, Priority);

#[derive(Clone)]
pub struct NodeHop {
    gateway: Gateway,
    sandbox_id: String,
    node: Link,
    patience: Patience,
    queued: Arc<Mutex<Duration>>,
}

impl Router for Gateway {
    type Hop = NodeHop;

    async fn route(&self, call: &Extensions, sandbox_id: &str) -> Result<NodeHop> {
        self.hop(&Caller::of(call)?, sandbox_id, (WaitLimit::of(call), Priority::Normal)).await
    }
}

impl Gateway {
    pub(crate) async fn hop(
        &self,
        caller: &Caller,
        id: &str,
        patience: Patience,
    ) -> Result<NodeHop> {
        self.hop_to(caller.own(self.routed(id).await?)?, patience, Arc::default()).await
    }

    async fn hop_to(
        &self,
        mut found: Found,
        patience: Patience,
        queued: Arc<Mutex<Duration>>,
    ) -> Result<NodeHop> {
        if holds(&found, Sandbox::wakes_on_call) {
            let began = Instant::now();
            found = self.wake(found, patience).await?;
            *queued.lock() += began.elapsed();
        }
        let node = self.holder_link(&found.value)?;
        Ok(NodeHop {
            gateway: self.clone(),
            sandbox_id: found.value.id().into(),
            node,
            patience,
            queued,
        })
    }
}

impl NodeHop {
    /// A node wakes a sandbox that has only just fallen asleep, if it has room. If not, the call did
    /// nothing, and is sent again once the sandbox has been through the queue.
    async fn send(mut self, request: Request<Body>) -> Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let recording = Recording::new(body);
        let mut replays = 0;
        loop {
            let request = Request::from_parts(head.clone(), recording.play());
            let response = self.node.clone().oneshot(request).await?;
            let refusal = Status::from_header_map(response.headers());
            let no_room = refusal.as_ref().and_then(Reason::of) == Some(Reason::NoCapacity);
            if !no_room || replays == REPLAYS || !recording.rewind() {
                return Ok(response);
            }
            replays += 1;
            let now = self.gateway.record(&self.sandbox_id).await?;
            self = self.gateway.hop_to(now, self.patience, self.queued.clone()).await?;
        }
    }
}

impl Hop for NodeHop {
    fn link(&self) -> Link {
        let hop = self.clone();
        Link::new(tower::service_fn(move |request| hop.clone().send(request)))
    }

    fn queued(&self) -> Duration {
        *self.queued.lock()
    }

    fn is_trusted(&self) -> bool {
        true
    }
}

pub fn holds(found: &Found, test: impl FnOnce(&Sandbox) -> bool) -> bool {
    found.value.sandbox.as_ref().is_some_and(test)
}
