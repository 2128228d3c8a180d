//! Calls on their way into a guest.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use coppice_proto::{Link, Reason, refusals, v1::EndCause};
use coppice_relay::{Hop, Router};
use futures::FutureExt;
use tokio::{
    net::TcpStream,
    sync::{OwnedSemaphorePermit, watch},
    time::timeout,
};
use tonic::{Extensions, Result, Status};

use crate::{
    Node,
    guest::{Line, distrust},
    sandbox::OpenCall,
};

/// A dying guest can break its connection a moment before its VM ends.
const DYING: Duration = Duration::from_secs(2);

/// Why a guest went away.
#[derive(Clone, Copy, PartialEq)]
pub enum Departure {
    Paused,
    Asleep,
    RolledBack,
    Ended(EndCause),
}

pub struct GuestHop {
    link: Link,
    /// Weak, so that the line closes with its guest.
    line: Weak<Line>,
    visit: Visit,
    _direct_tunnel: Option<OwnedSemaphorePermit>,
}

/// One call's hold on a running guest.
pub struct Visit {
    pub sandbox_id: String,
    pub departure: watch::Receiver<Option<Departure>>,
    /// How long the sandbox took to wake.
    pub queued: Duration,
    pub _open: OpenCall,
}

impl Router for Node {
    type Hop = GuestHop;

    async fn route(&self, _: &Extensions, sandbox_id: &str) -> Result<GuestHop> {
        let (line, visit) = self.ask(sandbox_id, |owner| owner.reach().boxed()).await?;
        let link = visit.hear(line.link()).await?;
        Ok(GuestHop { link, line: Arc::downgrade(&line), visit, _direct_tunnel: None })
    }
}

impl Visit {
    async fn departed(&self) -> Status {
        let departure =
            self.departure.clone().wait_for(Option::is_some).await.ok().and_then(|it| *it);
        match departure.unwrap_or(Departure::Ended(EndCause::Lost)) {
            Departure::Paused => refusals::sandbox_paused(&self.sandbox_id),
            Departure::Asleep => Reason::NodeUnreachable
                .error(format!("sandbox {} left its node during the call", self.sandbox_id)),
            Departure::RolledBack => Reason::GuestRefused
                .error(format!("sandbox {} was rolled back during the call", self.sandbox_id)),
            Departure::Ended(cause) => refusals::sandbox_ended(&self.sandbox_id, cause),
        }
    }

    async fn hear<T>(&self, answer: impl Future<Output = Result<T>>) -> Result<T> {
        let error = tokio::select! {
            biased;
            answer = answer => match answer {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            },
            departed = self.departed() => return Err(departed),
        };
        if Reason::of(&error).is_some() {
            return Err(distrust(error));
        }
        Err(timeout(DYING, self.departed()).await.unwrap_or_else(|_| distrust(error)))
    }
}

impl Hop for GuestHop {
    fn link(&self) -> Link {
        self.link.clone()
    }

    async fn hear<T: Send>(&self, answer: impl Future<Output = Result<T>> + Send) -> Result<T> {
        self.visit.hear(answer).await
    }

    async fn dial(&mut self, port: u32) -> Option<TcpStream> {
        let (socket, place) = self.line.upgrade()?.dial(port).await?;
        self._direct_tunnel = Some(place);
        Some(socket)
    }

    fn queued(&self) -> Duration {
        self.visit.queued
    }

    fn guest_stopped(&self) -> bool {
        *self.visit.departure.borrow() == Some(Departure::Ended(EndCause::GuestStopped))
    }
}
