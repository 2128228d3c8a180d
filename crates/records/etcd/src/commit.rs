//! Commits whose outcome is always known. Each transaction also writes a receipt, a key that only
//! it is using, and applies only if that key has not been written since. When no answer comes, the
//! writer voids the receipt under the same condition. Exactly one of the two wins, and the receipt
//! says which.
//!
//! Commits run side by side, and etcd puts those that arrive together into one sync.

use std::sync::Arc;

use coppice_proto::{OrInternal, Reason};
use coppice_records::{
    Revision, Transaction,
    store::{Expected, Write},
};
use etcd_client::{Compare, CompareOp, PutOptions, Txn, TxnOp};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::sleep};
use tonic::{Code, Result};

use crate::{
    RETRY_AFTER,
    connection::{ATTEMPTS, Connection, revision_of},
    failure::Failure,
    leases::Scratch,
};

const IN_FLIGHT: usize = 128;
const APPLIED: &str = "applied";
const VOID: &str = "void";

pub struct Writer {
    connection: Connection,
    scratch: Arc<Scratch>,
    turns: Arc<Semaphore>,
    /// One for each free turn. The last one used is taken first, so few are ever written.
    receipts: Mutex<Vec<Receipt>>,
}

struct Receipt {
    slot: usize,
    lease: i64,
    /// Of its last write.
    revision: i64,
}

impl Writer {
    pub fn new(connection: Connection, scratch: Arc<Scratch>) -> Self {
        let receipts = (0..IN_FLIGHT).map(|slot| Receipt { slot, lease: 0, revision: 0 }).collect();
        let turns = Arc::new(Semaphore::new(IN_FLIGHT));
        Self { connection, scratch, turns, receipts: Mutex::new(receipts) }
    }

    pub async fn commit(self: Arc<Self>, transaction: Transaction) -> Result<Option<Revision>> {
        let turn = tokio::select! {
            biased;
            turn = self.turns.clone().acquire_owned() => turn.or_internal("writing records")?,
            // In an outage, every turn may be held by a commit that waits to learn its outcome.
            failure = self.connection.down() => return Err(failure.into()),
        };
        // A task of its own, since the receipt must be settled even if the caller goes away.
        let writing = tokio::spawn(async move {
            let mut receipt = self.receipts.lock().pop().expect("each turn has a receipt");
            let outcome = self.write(&mut receipt, &transaction).await;
            self.receipts.lock().push(receipt);
            drop(turn);
            outcome
        });
        writing.await.or_internal("writing records")?
    }

    async fn write(
        &self,
        receipt: &mut Receipt,
        transaction: &Transaction,
    ) -> Result<Option<Revision>> {
        let mut attempts = 0;
        loop {
            let lease = self.scratch.lease().await?;
            if lease != receipt.lease {
                (receipt.lease, receipt.revision) = (lease, 0);
            }
            let txn = self.translate(receipt, transaction, APPLIED);
            let failure =
                match self.connection.once(|mut it| async move { it.txn(txn).await }).await {
                    Ok(reply) if reply.succeeded() => {
                        receipt.revision = revision_of(reply.header());
                        return Ok(Some(receipt.revision as Revision));
                    }
                    Ok(_) => return Ok(None),
                    Err(failure) => failure,
                };
            let applied = match failure {
                Failure::Unanswered(_) => self.settle(receipt, true).await?,
                // etcd applies the transaction that fills it up, and then calls that an error.
                Failure::Refused(Code::ResourceExhausted, _) => self.settle(receipt, false).await?,
                Failure::Refused(..) | Failure::Unsent(_) => false,
            };
            if applied {
                return Ok(Some(receipt.revision as Revision));
            }
            attempts += 1;
            match failure {
                Failure::Refused(Code::NotFound, _) => self.scratch.forget(lease).await,
                Failure::Refused(..) => return Err(failure.into()),
                Failure::Unsent(_) | Failure::Unanswered(_) => {}
            }
            if attempts == ATTEMPTS {
                return Err(failure.into());
            }
        }
    }

    /// Whether the transaction applied. It takes as long as etcd is out of reach.
    async fn settle(&self, receipt: &mut Receipt, may_yet_apply: bool) -> Result<bool> {
        let key = &self.connection.layout.receipt(receipt.lease, receipt.slot);
        let void = &self.translate(receipt, &Transaction::new(), VOID);
        loop {
            let read = self.connection.ask(|mut it| async move { it.get(&**key, None).await });
            let Ok(read) = read.await else {
                sleep(RETRY_AFTER).await;
                continue;
            };
            if let Some(found) = read.kvs().iter().find(|it| it.mod_revision() > receipt.revision) {
                receipt.revision = found.mod_revision();
                return Ok(found.value() == APPLIED.as_bytes());
            }
            if !may_yet_apply {
                return Ok(false);
            }
            match self.connection.once(|mut it| async move { it.txn(void.clone()).await }).await {
                Ok(_) => {}
                Err(Failure::Refused(Code::NotFound, _)) => {
                    self.scratch.forget(receipt.lease).await;
                    let lost = "etcd no longer knows whether a change was made";
                    return Err(Reason::Internal.error(lost));
                }
                Err(_) => sleep(RETRY_AFTER).await,
            }
        }
    }

    fn translate(&self, receipt: &Receipt, transaction: &Transaction, verdict: &str) -> Txn {
        let layout = &self.connection.layout;
        let key = layout.receipt(receipt.lease, receipt.slot);
        let leased = |lease| Some(PutOptions::new().with_lease(lease));
        let mut guards = vec![Compare::mod_revision(&*key, CompareOp::Less, receipt.revision + 1)];
        let mut writes = vec![TxnOp::put(key, verdict, leased(receipt.lease))];
        // An absent key compares as revision zero.
        guards.extend(transaction.guards().iter().map(|guard| {
            let (operator, revision) = match guard.expected {
                Expected::Present => (CompareOp::Greater, 0),
                Expected::Exactly(revision) => (CompareOp::Equal, revision.unwrap_or(0) as i64),
            };
            Compare::mod_revision(layout.record(&guard.key), operator, revision)
        }));
        writes.extend(transaction.writes().iter().map(|(key, write)| match write {
            Write::Put(value, session) => {
                let options = session.and_then(|session| leased(session as i64));
                TxnOp::put(layout.record(key), value.clone(), options)
            }
            Write::Remove => TxnOp::delete(layout.record(key), None),
        }));
        Txn::new().when(guards).and_then(writes)
    }
}
