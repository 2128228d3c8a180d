//! Calls for a guest: the way to its node, and waking it first if need be.

mod replay;
mod wake;

use std::{sync::Arc, time::Duration};

use coppice_proto::{
    Link, Reason,
    v1::{Sandbox, SandboxState},
};
use coppice_relay::{Hop, Router};
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tonic::{Extensions, Result, Status, body::Body};
use tower::ServiceExt;

use self::replay::Recording;
pub use self::wake::Wakes;
use crate::{Caller, Gateway, call::WaitLimit, routing::Found};

/// How long a call waits for the store before it goes by the mirror.
const STORE_PATIENCE: Duration = Duration::from_millis(500);
/// A sandbox can fall asleep again between its waking and the call's arrival.
const REPLAYS: usize = 3;

#[derive(Clone)]
pub struct NodeHop {
    gateway: Gateway,
    found: Found,
    node: Link,
    limit: WaitLimit,
    queued: Arc<Mutex<Duration>>,
}

impl Router for Gateway {
    type Hop = NodeHop;

    async fn route(&self, call: &Extensions, sandbox_id: &str) -> Result<NodeHop> {
        self.hop(&Caller::of(call)?, sandbox_id, WaitLimit::of(call)).await
    }
}

impl Gateway {
    pub(crate) async fn hop(&self, caller: &Caller, id: &str, limit: WaitLimit) -> Result<NodeHop> {
        let mut found = caller.own(self.routed(id).await?)?;
        // A pause can cut its calls short, so a refusal does not show that a replay is safe.
        if holds(&found, |it| it.lifecycle.is_some_and(|it| it.auto_resume)) {
            found = timeout(STORE_PATIENCE, self.latest(id)).await.unwrap_or(Ok(found))?;
        }
        self.hop_to(found, limit, Arc::default()).await
    }

    async fn hop_to(
        &self,
        mut found: Found,
        limit: WaitLimit,
        queued: Arc<Mutex<Duration>>,
    ) -> Result<NodeHop> {
        if holds(&found, Sandbox::wakes_on_call) {
            let began = Instant::now();
            found = self.wake(found, limit).await?;
            *queued.lock() += began.elapsed();
        }
        let node = self.holder_link(&found.value)?;
        Ok(NodeHop { gateway: self.clone(), found, node, limit, queued })
    }
}

impl NodeHop {
    /// A sandbox falls asleep only with no call open. So if the node says that it is paused, and it
    /// was asleep, the call did nothing and can be sent again.
    async fn send(mut self, request: Request<Body>) -> Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let recording = Recording::new(body);
        let mut replays = 0;
        loop {
            let request = Request::from_parts(head.clone(), recording.play());
            let response = self.node.clone().oneshot(request).await?;
            let refusal = Status::from_header_map(response.headers());
            let paused = refusal.as_ref().and_then(Reason::of) == Some(Reason::SandboxPaused);
            if !paused {
                return Ok(response);
            }
            let now = self.gateway.record(self.found.value.id()).await?;
            let woke = now.value.state() == SandboxState::Running
                && now.value.epoch > self.found.value.epoch;
            if !woke && !holds(&now, |it| it.asleep) {
                return Ok(response);
            }
            if replays == REPLAYS || !recording.rewind() {
                return Err(Reason::Unavailable.error("the sandbox fell asleep as the call came"));
            }
            replays += 1;
            self = self.gateway.hop_to(now, self.limit, self.queued.clone()).await?;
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
