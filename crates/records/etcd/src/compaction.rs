//! etcd keeps every revision until it is told not to, and stops taking writes when it is full.
//!
//! Every process looks at one key once a period. If nobody wrote it in between, its revision is at
//! least a period old. Whoever then writes it first compacts up to that revision.

use std::time::Duration;

use etcd_client::{Compare, CompareOp, Txn, TxnOp, TxnOpResponse};
use tokio::time::sleep;
use tonic::{Code, Status};

use crate::{
    connection::{Connection, revision_of},
    failure::Failure,
};

pub async fn run(connection: Connection, period: Duration) {
    let mut seen = 0;
    loop {
        match take_turn(&connection, &mut seen).await {
            // Out of range: something else has compacted further.
            Ok(()) | Err(Failure::Refused(Code::OutOfRange, _)) => {}
            Err(failure) => {
                tracing::warn!(error = Status::from(failure).message(), "etcd was not compacted");
            }
        }
        sleep(period).await;
    }
}

async fn take_turn(connection: &Connection, seen: &mut i64) -> Result<(), Failure> {
    let (key, old) = (connection.layout.compaction(), *seen);
    let turn = Txn::new()
        .when([Compare::mod_revision(&*key, CompareOp::Equal, old)])
        .and_then([TxnOp::put(&*key, "", None)])
        .or_else([TxnOp::get(key, None)]);
    let reply = connection.once(|mut it| async move { it.txn(turn).await }).await?;
    if let [TxnOpResponse::Get(read)] = &reply.op_responses()[..] {
        *seen = read.kvs().first().map_or(0, |found| found.mod_revision());
        return Ok(());
    }
    *seen = revision_of(reply.header());
    if old > 0 {
        connection.once(|mut it| async move { it.compact(old, None).await }).await?;
    }
    Ok(())
}
