//! Talks to one member at a time, and keeps asking it for a linearizable read. When that or any
//! call fails, the member that answers first takes its place. So a dead member costs no share of
//! the calls, and when none answers, calls fail without being sent.

use std::{sync::Arc, time::Duration};

use etcd_client::{Client, ResponseHeader};
use futures::{FutureExt, future::select_ok};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::Code;

use crate::{Config, RETRY_AFTER, failure::Failure, layout::Layout};

const PROBE_EVERY: Duration = Duration::from_millis(500);
const PROBE_WITHIN: Duration = Duration::from_secs(2);
const CONNECT_WITHIN: Duration = Duration::from_secs(3);
const ANSWER_WITHIN: Duration = Duration::from_secs(15);
/// For a call that is safe to repeat. Each is on a new connection.
pub const ATTEMPTS: usize = 3;

#[derive(Clone)]
pub struct Connection {
    pub layout: Layout,
    member: watch::Receiver<Result<Member, Failure>>,
    _supervisor: Arc<AbortOnDropHandle<()>>,
}

#[derive(Clone)]
pub struct Member {
    pub client: Client,
    /// Cancelled once it has failed, which ends all calls to it.
    pub retired: CancellationToken,
}

impl Connection {
    pub async fn open(config: &Config) -> tonic::Result<Self> {
        config.options()?;
        let (sender, member) = watch::channel(Ok(first_to_answer(config).await?));
        let supervisor = AbortOnDropHandle::new(tokio::spawn(supervise(config.clone(), sender)));
        Ok(Self { layout: Layout::new(&config.prefix), member, _supervisor: supervisor.into() })
    }

    /// Waits only while the successor of a failed member is being looked for.
    pub async fn member(&self) -> Result<Member, Failure> {
        let mut member = self.member.clone();
        let settled = member.wait_for(|it| !it.as_ref().is_ok_and(|it| it.retired.is_cancelled()));
        settled.await.map_err(|_| stopping())?.clone()
    }

    /// Returns when no member answers.
    pub async fn down(&self) -> Failure {
        let mut member = self.member.clone();
        let down = member.wait_for(Result::is_err).await.ok().and_then(|it| it.clone().err());
        down.unwrap_or_else(stopping)
    }

    pub async fn once<T, F>(&self, call: impl FnOnce(Client) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        self.member().await?.call(ANSWER_WITHIN, call).await
    }

    /// For a call that is safe to repeat.
    pub async fn ask<T, F>(&self, call: impl Fn(Client) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        for _ in 1..ATTEMPTS {
            match self.once(&call).await {
                Err(Failure::Unsent(_) | Failure::Unanswered(_)) => {}
                outcome => return outcome,
            }
        }
        self.once(call).await
    }
}

impl Member {
    async fn call<T, F>(
        &self,
        within: Duration,
        call: impl FnOnce(Client) -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        // Boxed, or etcd-client's large futures would be part of every caller's.
        let answer = timeout(within, Box::pin(call(self.client.clone())));
        let outcome = match self.retired.run_until_cancelled(answer).await {
            Some(Ok(outcome)) => outcome.map_err(Failure::from),
            _ => Err(Failure::Unanswered("no answer came".into())),
        };
        if let Err(Failure::Unsent(_) | Failure::Unanswered(_)) = outcome {
            self.retired.cancel();
        }
        outcome
    }

    async fn probe(&self, layout: &Layout) -> Result<(), Failure> {
        let read = |mut client: Client| async move { client.get(layout.format(), None).await };
        self.call(PROBE_WITHIN, read).await.map(drop)
    }
}

fn stopping() -> Failure {
    Failure::Unsent("this process is stopping".into())
}

pub fn revision_of(header: Option<&ResponseHeader>) -> i64 {
    header.map_or(0, ResponseHeader::revision)
}

async fn supervise(config: Config, state: watch::Sender<Result<Member, Failure>>) {
    let layout = Layout::new(&config.prefix);
    let mut pause = RETRY_AFTER;
    loop {
        let current = state.borrow().clone();
        if let Ok(member) = &current {
            let healthy = async {
                while member.probe(&layout).await.is_ok() {
                    sleep(PROBE_EVERY).await;
                }
            };
            member.retired.run_until_cancelled(healthy).await;
            member.retired.cancel();
            pause = RETRY_AFTER;
        } else {
            sleep(pause).await;
            pause = PROBE_EVERY.min(pause * 2);
        }
        let found = first_to_answer(&config).await.map_err(|failure| {
            let (Failure::Unsent(cause) | Failure::Unanswered(cause) | Failure::Refused(_, cause)) =
                failure;
            Failure::Unsent(cause)
        });
        match (&current, &found) {
            (Ok(_), Err(Failure::Unsent(cause))) => tracing::warn!(cause, "etcd is out of reach"),
            (Err(_), Ok(_)) => tracing::info!("etcd is in reach again"),
            _ => {}
        }
        state.send_modify(|state| *state = found);
    }
}

async fn first_to_answer(config: &Config) -> Result<Member, Failure> {
    let misconfigured =
        |it: tonic::Status| Failure::Refused(Code::InvalidArgument, it.message().into());
    let (options, layout) = (config.options().map_err(misconfigured)?, Layout::new(&config.prefix));
    let attempts = config.endpoints.iter().map(|url| {
        let (options, layout) = (options.clone(), &layout);
        async move {
            let client = timeout(CONNECT_WITHIN, Client::connect([url], Some(options))).await;
            let client =
                client.map_err(|_| Failure::Unsent(format!("{url} does not answer")))??;
            let member = Member { client, retired: CancellationToken::new() };
            member.probe(layout).await.map(|()| member)
        }
        .boxed()
    });
    let attempts: Vec<_> = attempts.collect();
    select_ok(attempts).await.map(|(member, _)| member)
}
