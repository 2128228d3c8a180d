//! Calls to the scheduler that leads. Each has one small message and is safe to repeat, so it is
//! kept, and sent again until a leader answers.

use coppice_proto::{OrInternal, Reason, Role};
use coppice_records::keys;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tokio::time::{Instant, sleep};
use tonic::{Result, Status, body::Body, metadata::MetadataValue};
use tower::ServiceExt;

use crate::{PATIENCE, Peers, RETRY_AFTER, none_in_reach, until};

const STANDBY_HEADER: &str = "coppice-standby";

/// What a scheduler that does not lead answers. `Peers::scheduler` then looks for the one that does.
pub fn standing_by() -> Status {
    let mut status = Reason::Unavailable.error("this scheduler does not lead");
    status.metadata_mut().insert(STANDBY_HEADER, MetadataValue::from_static("true"));
    status
}

pub async fn call(peers: Peers, request: Request<Body>) -> Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let message = body.collect().await.or_internal("reading a request")?.to_bytes();
    let (office, key) = (&peers.0.leader, keys::leader());
    let mut deadline = None;
    loop {
        let leader = office.get(&key);
        let term = leader.as_ref().map(|leader| leader.revision);
        let replaced = || until(office, &key, |now| now != term);
        if let Some(leader) = leader {
            let link = peers.contact(Role::Scheduler, &leader).link.clone();
            let request = Request::from_parts(head.clone(), Body::new(Full::new(message.clone())));
            // A leader whose machine has died neither answers nor refuses.
            tokio::select! {
                biased;
                answer = link.oneshot(request) => match answer {
                    Ok(answer) if answer.headers().contains_key(STANDBY_HEADER) => {}
                    Ok(answer) => return Ok(answer),
                    Err(error) => tracing::debug!(error = error.message(), "the leader failed"),
                },
                () = replaced() => {}
            }
        }
        if Instant::now() >= *deadline.get_or_insert_with(|| Instant::now() + PATIENCE) {
            return Err(none_in_reach(Role::Scheduler));
        }
        tokio::select! {
            () = replaced() => {}
            () = sleep(RETRY_AFTER) => {}
        }
    }
}
