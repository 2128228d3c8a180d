//! Sends a call again when that is safe and may help.

use std::time::Duration;

use coppice_proto::ids;
use tokio::time::{Instant, sleep};
use tonic::Response;

use crate::{Client, Error, Raw, Reason, Result};

const FIRST_DELAY: Duration = Duration::from_millis(10);
const LONGEST_DELAY: Duration = Duration::from_secs(1);

/// `rpc!(service.method)` names a call for [`Client::call`].
macro_rules! rpc {
    ($service:ident . $method:ident) => {
        |raw: $crate::Raw, request| async move { raw.$service().$method(request).await }
    };
}
pub(crate) use rpc;

/// After which failures a call is sent again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Repeat {
    /// Only if it never left, since its request is used up.
    Unsent,
    /// Also if the server says that it had no effect.
    NoEffect,
    /// Also if it may have had one.
    Safe,
    /// Like `Safe`, thanks to a key that the caller's own repeat would not have.
    OwnKey,
}

impl Repeat {
    /// Fills in an idempotency key or command id, unless the caller chose one.
    pub(crate) fn keyed(key: &mut String) -> Self {
        if !key.is_empty() {
            return Self::Safe;
        }
        *key = ids::random();
        Self::OwnKey
    }

    /// `NO_CAPACITY` never passes: the server has already waited as long as the caller allows.
    pub(crate) fn allows(self, error: &Error) -> bool {
        match self {
            _ if matches!(error, Error::Unreachable(_)) => true,
            Self::Unsent => false,
            _ if error.reason() == Some(Reason::Unavailable) => true,
            Self::NoEffect => false,
            Self::Safe | Self::OwnKey => leaves_doubt(error),
        }
    }
}

fn leaves_doubt(error: &Error) -> bool {
    matches!(error, Error::Interrupted(_)) || error.reason() == Some(Reason::NodeUnreachable)
}

/// The waits between attempts, since the last sign of progress.
#[derive(Debug)]
pub(crate) struct Backoff {
    repeat: Repeat,
    patience: Duration,
    spent: Duration,
    attempt_began: Option<Instant>,
    /// An attempt may have had an effect.
    doubt: bool,
}

impl Backoff {
    pub(crate) fn new(repeat: Repeat, patience: Duration) -> Self {
        Self { repeat, patience, spent: Duration::ZERO, attempt_began: None, doubt: false }
    }

    pub(crate) fn progress(&mut self) {
        (self.spent, self.attempt_began) = (Duration::ZERO, None);
    }

    /// Waits for the next attempt, or gives the call's error if there should be none.
    pub(crate) async fn after(&mut self, error: Error) -> Result<()> {
        // Until its connection broke, an attempt may have been waiting in the queue as it should.
        if let Some(began) = self.attempt_began.filter(|_| !matches!(error, Error::Interrupted(_)))
        {
            self.spent += began.elapsed();
        }
        if !self.repeat.allows(&error) || self.spent >= self.patience {
            self.progress();
            return Err(self.verdict(error));
        }
        self.doubt |= leaves_doubt(&error);
        // Jitter keeps a thousand rollouts from coming back at the same moment.
        let delay =
            self.spent.clamp(FIRST_DELAY, LONGEST_DELAY).mul_f32(rand::random_range(0.5..1.0));
        self.spent += delay;
        sleep(delay).await;
        self.attempt_began = Some(Instant::now());
        Ok(())
    }

    /// Whether a call that ends with `error` may have had an effect.
    pub(crate) fn is_in_doubt(&self, error: &Error) -> bool {
        self.doubt || leaves_doubt(error)
    }

    /// What `error` says of its own attempt may not hold for the whole call.
    pub(crate) fn verdict(&self, error: Error) -> Error {
        if self.doubt && self.repeat == Repeat::OwnKey { error.in_doubt() } else { error }
    }
}

impl Client {
    pub(crate) fn backoff(&self, repeat: Repeat) -> Backoff {
        Backoff::new(repeat, self.patience)
    }

    pub(crate) async fn retry<T, Attempt: Future<Output = Result<T>>>(
        &self,
        repeat: Repeat,
        mut attempt: impl FnMut() -> Attempt,
    ) -> Result<T> {
        let mut backoff = self.backoff(repeat);
        loop {
            match attempt().await {
                Ok(reply) => return Ok(reply),
                Err(error) => backoff.after(error).await?,
            }
        }
    }

    /// Makes a call that is safe to repeat.
    pub(crate) async fn call<Q: Clone, R, Reply: Future<Output = tonic::Result<Response<R>>>>(
        &self,
        rpc: impl Fn(Raw, Q) -> Reply,
        request: Q,
    ) -> Result<R> {
        self.call_as(Repeat::Safe, rpc, request).await
    }

    pub(crate) async fn call_as<Q: Clone, R, Reply: Future<Output = tonic::Result<Response<R>>>>(
        &self,
        repeat: Repeat,
        rpc: impl Fn(Raw, Q) -> Reply,
        request: Q,
    ) -> Result<R> {
        self.call_each(repeat, rpc, || request.clone()).await
    }

    /// Makes a new request for each attempt.
    pub(crate) async fn call_each<Q, R, Reply: Future<Output = tonic::Result<Response<R>>>>(
        &self,
        repeat: Repeat,
        rpc: impl Fn(Raw, Q) -> Reply,
        request: impl Fn() -> Q,
    ) -> Result<R> {
        self.retry(repeat, || {
            let reply = rpc(self.raw(), request());
            async { Ok(reply.await?.into_inner()) }
        })
        .await
    }

    /// Deletes something. `gone` is no error after an attempt whose reply was lost.
    pub(crate) async fn remove<Q: Clone, R, Reply: Future<Output = tonic::Result<Response<R>>>>(
        &self,
        rpc: impl Fn(Raw, Q) -> Reply,
        request: Q,
        gone: Reason,
    ) -> Result<()> {
        let mut backoff = self.backoff(Repeat::Safe);
        loop {
            let Err(error) = rpc(self.raw(), request.clone()).await.map(drop).map_err(Error::from)
            else {
                return Ok(());
            };
            if backoff.doubt && error.reason() == Some(gone) {
                return Ok(());
            }
            backoff.after(error).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Started;

    fn broken() -> Error {
        Error::Interrupted("reset".into())
    }

    fn refused() -> Error {
        Error::Unreachable("refused".into())
    }

    #[test]
    fn only_calls_that_are_safe_to_repeat_are_repeated_after_a_lost_reply() {
        let server = |reason: Reason| Error::from(reason.error(""));
        for (error, expected) in [
            (refused(), [true, true, true]),
            (server(Reason::Unavailable), [false, true, true]),
            (broken(), [false, false, true]),
            (server(Reason::NodeUnreachable), [false, false, true]),
            (server(Reason::NoCapacity), [false; 3]),
            (server(Reason::GuestUnresponsive), [false; 3]),
        ] {
            let kinds = [Repeat::Unsent, Repeat::NoEffect, Repeat::Safe];
            assert_eq!(kinds.map(|kind| kind.allows(&error)), expected, "{error}");
        }
    }

    #[tokio::test]
    async fn a_call_with_one_lost_reply_never_claims_to_have_had_no_effect() {
        for (first, safe, started) in
            [(refused(), true, Started::No), (broken(), false, Started::Unknown)]
        {
            let mut backoff = Backoff::new(Repeat::OwnKey, Duration::from_millis(1));
            backoff.after(first).await.unwrap();
            let error = backoff.after(refused()).await.unwrap_err();
            assert_eq!((error.is_retryable(), error.started()), (safe, started));
        }
    }
}
