//! Reply streams on their way back. Each keeps its hop until it ends or is dropped.

use std::{future::ready, pin::pin};

use coppice_proto::{
    OrInternal, Reason, Replies, time,
    v1::{CommandEvent, Exit, Outcome, Started, command_event::Event},
};
use futures::{Stream, StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Result, Status, Streaming, metadata::MetadataValue};

use crate::Hop;

const STARTED_TRAILER: &str = "coppice-started";
const KILLED: i32 = 9;

pub fn forward<T: Send + 'static>(hop: impl Hop, replies: Streaming<T>) -> Replies<T> {
    let replies = stream::try_unfold((hop, replies), |(hop, mut replies)| async move {
        Ok(hop.hear(replies.message()).await?.map(|reply| (reply, (hop, replies))))
    });
    replies.fuse().boxed()
}

/// As `forward`, but lets go of `replies` when the other side leaves, even if nobody reads them.
pub fn forward_until_departure<T: Send + 'static>(
    hop: impl Hop,
    replies: impl Stream<Item = Result<T>> + Send + 'static,
) -> Replies<T> {
    let (sender, mut receiver) = mpsc::channel(1);
    let copy = async move {
        let mut replies = pin!(replies);
        while let Some(reply) = replies.next().await
            && sender.send(reply?).await.is_ok()
        {}
        Ok(())
    };
    let copying = AbortOnDropHandle::new(tokio::spawn(async move { hop.hear(copy).await }));
    Box::pin(async_stream::try_stream! {
        while let Some(reply) = receiver.recv().await {
            yield reply;
        }
        copying.await.or_internal("passing replies on")??;
    })
}

#[derive(PartialEq)]
pub enum Call {
    Exec,
    Attach,
}

/// For an Exec that went no further than here.
pub fn not_started(error: Status) -> Status {
    with_started(error, "false")
}

/// A guest can stop before it says that a command started, and that is still a result.
pub fn begun(command_id: String, events: Replies<CommandEvent>) -> Replies<CommandEvent> {
    let mut unsaid = Some(Started { command_id, ..Started::default() });
    let events = events.flat_map(move |event| {
        let is_exit = matches!(event, Ok(CommandEvent { event: Some(Event::Exit(_)) }));
        let started = unsaid.take().filter(|_| is_exit);
        let started = started.map(|it| Ok(CommandEvent { event: Some(Event::Started(it)) }));
        stream::iter(started.into_iter().chain([event]))
    });
    events.boxed()
}

/// Follows a command to exactly one exit or error.
pub fn command<H: Hop>(
    hop: H,
    answer: Result<Streaming<CommandEvent>>,
    call: Call,
) -> Result<Replies<CommandEvent>> {
    let follower = Follower { hop, call, started: false, exited: false };
    let events = match answer {
        Ok(events) => events,
        Err(error) => return Ok(stream::once(ready(Ok(follower.last_word(error)?))).boxed()),
    };
    let events = stream::unfold(Some((follower, events)), |open| async move {
        let (mut follower, mut events) = open?;
        let heard = follower.hop.hear(events.message()).await;
        if follower.exited {
            return None;
        }
        let cut_short = || Reason::GuestUnresponsive.error("the command's events have no exit");
        Some(match heard.and_then(|event| event.ok_or_else(cut_short)) {
            Ok(event) => (Ok(follower.pass(event)), Some((follower, events))),
            Err(error) => (follower.last_word(error), None),
        })
    });
    Ok(events.fuse().boxed())
}

struct Follower<H> {
    hop: H,
    call: Call,
    started: bool,
    exited: bool,
}

impl<H: Hop> Follower<H> {
    fn pass(&mut self, mut event: CommandEvent) -> CommandEvent {
        self.started = true;
        if let Some(Event::Exit(exit)) = &mut event.event {
            self.exited = true;
            let further = exit.queued.filter(|_| self.hop.is_trusted()).map(time::duration);
            let queued = self.hop.queued().saturating_add(further.unwrap_or_default());
            exit.queued = Some(time::span(queued));
        }
        event
    }

    fn last_word(mut self, error: Status) -> Result<CommandEvent> {
        if !self.hop.guest_stopped() {
            let started = self.has_started(&error);
            return Err(if self.call == Call::Exec { with_started(error, started) } else { error });
        }
        let outcome = Outcome::GuestStopped.into();
        let exit = Exit { outcome, code: 128 + KILLED, signal: KILLED, ..Exit::default() };
        Ok(self.pass(CommandEvent { event: Some(Event::Exit(exit)) }))
    }

    fn has_started(&self, error: &Status) -> &'static str {
        use Reason::*;
        if self.started {
            return "true";
        }
        if self.hop.is_trusted() {
            let said = error.metadata().get(STARTED_TRAILER);
            let known =
                ["true", "false"].into_iter().find(|it| said.is_some_and(|said| said == it));
            return known.unwrap_or("unknown");
        }
        match Reason::of(error) {
            // What envd says in place of starting a command.
            Some(
                InvalidArgument | UserNotFound | FileNotFound | FileExists | GuestRefused
                | GuestFull | IdempotencyConflict,
            ) => "false",
            _ => "unknown",
        }
    }
}

fn with_started(mut error: Status, started: &'static str) -> Status {
    error.metadata_mut().insert(STARTED_TRAILER, MetadataValue::from_static(started));
    error
}

#[cfg(test)]
mod tests {
    use futures::TryStreamExt;

    use super::*;

    #[tokio::test]
    async fn an_exit_always_follows_one_start() {
        let started = Started { command_id: "c".into(), ..Started::default() };
        let whole = [Event::Started(started), Event::Exit(Exit::default())]
            .map(|event| CommandEvent { event: Some(event) });
        for given in [&whole[..], &whole[1..]] {
            let events = stream::iter(Vec::from(given)).map(Ok).boxed();
            assert_eq!(begun("c".into(), events).try_collect::<Vec<_>>().await.unwrap(), whole);
        }
    }
}
