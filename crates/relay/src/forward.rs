//! Streams on their way through.

use std::future::ready;

use coppice_proto::{
    Reason, Replies,
    v1::{CommandEvent, Exit, Outcome, command_event::Event},
};
use futures::{Stream, StreamExt, stream};
use tonic::{Status, Streaming};

use crate::Hop;

/// The first message of a request stream, which says what the call is about.
pub async fn peek<T>(requests: &mut Streaming<T>) -> tonic::Result<T> {
    requests.message().await?.ok_or_else(|| Reason::InvalidArgument.error("the stream is empty"))
}

/// A peeked stream, whole again. If it breaks, it ends early.
pub fn resume<T: Send>(first: T, rest: Streaming<T>) -> impl Stream<Item = T> + Send {
    stream::once(ready(first)).chain(rest.scan((), |(), next| ready(next.ok())))
}

pub fn replies<T: Send + 'static>(hop: impl Hop, replies: Streaming<T>) -> Replies<T> {
    follow(hop, replies, |_, error| Err(error))
}

pub fn events(hop: impl Hop, events: Streaming<CommandEvent>) -> Replies<CommandEvent> {
    follow(hop, events, guest_stopped_or)
}

pub fn guest_stopped_or(hop: &impl Hop, error: Status) -> tonic::Result<CommandEvent> {
    const KILLED: i32 = 9;
    let exit = Exit { outcome: Outcome::GuestStopped.into(), code: 128 + KILLED, signal: KILLED };
    if hop.guest_stopped() {
        Ok(CommandEvent { event: Some(Event::Exit(exit)) })
    } else {
        Err(error)
    }
}

fn follow<H: Hop, T: Send + 'static>(
    hop: H,
    replies: Streaming<T>,
    last_word: fn(&H, Status) -> tonic::Result<T>,
) -> Replies<T> {
    let replies = stream::unfold(Some((hop, replies)), move |open| async move {
        let (hop, mut replies) = open?;
        match hop.hear(replies.message()).await {
            Ok(reply) => Some((Ok(reply?), Some((hop, replies)))),
            Err(error) => Some((last_word(&hop, error), None)),
        }
    });
    replies.fuse().boxed()
}
