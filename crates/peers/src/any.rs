//! Calls that any instance of a service can serve. They may be long streams, so one moves to another
//! instance only if none of its body has been read.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use coppice_proto::{Reason, Role};
use http::{Request, Response};
use http_body::Frame;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tonic::{Result, Status, body::Body};
use tower::ServiceExt;

use crate::{Contact, PATIENCE, Peers, none_in_reach};

/// How long an instance that failed a call is the last choice.
const SHUNNED_FOR: Duration = Duration::from_secs(10);
/// The one call whose repeat would answer otherwise, so that `UNAVAILABLE` would mislead.
const NOT_REPEATABLE: &str = ".Catalog/Delete";

pub async fn call(peers: Peers, role: Role, request: Request<Body>) -> Result<Response<Body>> {
    let contacts = timeout(PATIENCE, choices(&peers, role)).await.unwrap_or_default();
    let (head, mut body) = request.into_parts();
    let mut failure = none_in_reach(role);
    for contact in contacts {
        let unread = Arc::new(Mutex::new(Some(body)));
        let lent = Body::new(Lent { unread: unread.clone(), taken: None });
        match contact.link.clone().oneshot(Request::from_parts(head.clone(), lent)).await {
            Ok(answer) => return Ok(answer),
            Err(error) => {
                *contact.failed_at.lock() = Some(Instant::now());
                // Without a reason, it may have run.
                if Reason::of(&error).is_none() && head.uri.path().ends_with(NOT_REPEATABLE) {
                    return Err(error);
                }
                let cause = format!("{} is out of reach: {}", role.name(), error.message());
                failure = Reason::Unavailable.error(cause);
            }
        }
        let Some(returned) = unread.lock().take() else { break };
        body = returned;
    }
    Err(failure)
}

/// Waits until there is one. The best comes first.
async fn choices(peers: &Peers, role: Role) -> Vec<Arc<Contact>> {
    let mut changes = peers.0.registrations.changes();
    let mut registered = peers.registered(role);
    while registered.is_empty() {
        changes.next().await;
        registered = peers.registered(role);
    }
    let first = peers.next_turn() % registered.len();
    registered.rotate_left(first);
    let mut contacts: Vec<_> = registered.iter().map(|it| peers.contact(role, it)).collect();
    contacts.sort_by_cached_key(|it| it.failed_at.lock().filter(|at| at.elapsed() < SHUNNED_FOR));
    contacts
}

/// A body that its owner can take back until it is first read.
struct Lent {
    unread: Arc<Mutex<Option<Body>>>,
    taken: Option<Body>,
}

impl http_body::Body for Lent {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let Self { unread, taken } = &mut *self;
        if taken.is_none() {
            *taken = unread.lock().take();
        }
        match taken {
            Some(body) => Pin::new(body).poll_frame(context),
            None => Poll::Ready(Some(Err(Status::cancelled("the call went elsewhere")))),
        }
    }
}
