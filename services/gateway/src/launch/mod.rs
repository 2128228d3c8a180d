//! Create, batch and fork, which are all one thing: find the source, queue for room, and start a
//! child in each seat as it is granted.

mod child;
mod order;
mod plan;
mod run;
mod source;
mod survey;
mod unfinished;

use coppice_proto::{
    OrInternal, Replies,
    v1::{ForkResult, Sandbox, fork_result},
};
use futures::{StreamExt, stream};
use tokio::sync::{mpsc, oneshot};
use tonic::Result;
use tracing::Instrument;

pub use self::{order::Order, source::Source, unfinished::Attempts};
use crate::Gateway;

impl Gateway {
    /// Returns once the source is captured and the children are queued. The work is a task of its
    /// own, so that a caller who hangs up leaves nothing half done.
    pub(crate) async fn launch(&self, order: Order) -> Result<Replies<ForkResult>> {
        let (results, mut received) = mpsc::channel(order.count as usize);
        let (accepted, acceptance) = oneshot::channel();
        let outbox = Outbox { gateway: self.clone(), results, claimable: order.keyed.is_some() };
        tokio::spawn(self.clone().carry_out(order, accepted, outbox).in_current_span());
        acceptance.await.or_internal("starting sandboxes")??;
        let deliveries = stream::poll_fn(move |context| received.poll_recv(context));
        Ok(deliveries.map(|delivery| delivery.map(Delivery::hand_over)).boxed())
    }

    pub(crate) async fn launch_one(&self, order: Order) -> Result<Sandbox> {
        let first = self.launch(order).await?.next().await.transpose()?;
        match first.and_then(|it| it.result).ok_or("no result").or_internal("creating a sandbox")? {
            fork_result::Result::Sandbox(sandbox) => Ok(sandbox),
            fork_result::Result::Failure(failure) => Err(failure.into()),
        }
    }

    fn discard_later(&self, id: String, node_id: String) {
        let gateway = self.clone();
        tokio::spawn(async move {
            if let Err(error) = gateway.discard(&id, &node_id).await {
                tracing::warn!(sandbox = id, "deleting an unclaimed sandbox: {}", error.message());
            }
        });
    }
}

/// Results on their way to the caller. It has room for all of them.
struct Outbox {
    gateway: Gateway,
    results: mpsc::Sender<Result<Delivery>>,
    /// With an idempotency key, a repeat can still claim a child that nobody heard of.
    claimable: bool,
}

impl Outbox {
    fn send(&self, index: u32, child: Result<Sandbox>) {
        let result = match child {
            Ok(sandbox) => fork_result::Result::Sandbox(sandbox),
            Err(error) => fork_result::Result::Failure(error.into()),
        };
        let result = ForkResult { index, result: Some(result) };
        let deleter = (!self.claimable).then(|| self.gateway.clone());
        drop(self.results.try_send(Ok(Delivery { result, deleter })));
    }

    fn fail(&self, error: tonic::Status) {
        drop(self.results.try_send(Err(error)));
    }

    async fn abandoned(&self) {
        self.results.closed().await;
    }
}

/// Deletes its sandbox unless the caller gets it.
struct Delivery {
    result: ForkResult,
    deleter: Option<Gateway>,
}

impl Delivery {
    fn hand_over(mut self) -> ForkResult {
        std::mem::take(&mut self.result)
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if let (Some(gateway), Some(fork_result::Result::Sandbox(child))) =
            (&self.deleter, self.result.result.take())
        {
            gateway.discard_later(child.id, child.node_id);
        }
    }
}
