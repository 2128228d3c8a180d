//! The record store of a cluster: etcd 3.4 or later.

mod commit;
mod compaction;
mod config;
mod connection;
mod failure;
mod layout;
mod leases;
mod reader;
mod watch;

use std::{sync::Arc, time::Duration};

use coppice_proto::Reason;
use coppice_records::{
    Records, Revision, Transaction,
    store::{Reader, SessionId, Store, Update},
};
use etcd_client::{Compare, CompareOp, PutOptions, Txn, TxnOp, TxnOpResponse};
use futures::{FutureExt, future::BoxFuture, stream::BoxStream};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Result, async_trait};

pub use config::Config;
use connection::{Connection, revision_of};
use failure::Failure;
use layout::FORMAT_VERSION;

const RETRY_AFTER: Duration = Duration::from_millis(100);
/// A page of a list, or of a watch's backlog, is a thousand records of any size.
const MAX_REPLY_BYTES: usize = 2 << 30;

/// `UNAVAILABLE`: no member answers just now. Any other error needs an operator.
pub async fn connect(config: &Config) -> Result<Records> {
    let connection = Connection::open(config).await?;
    stamp_format(&connection).await?;
    let scratch = Arc::new(leases::Scratch::new(connection.clone()));
    let writer = Arc::new(commit::Writer::new(connection.clone(), scratch.clone()));
    let history = Duration::from_secs(config.history_seconds.into());
    let _compaction = (!history.is_zero()).then(|| {
        AbortOnDropHandle::new(tokio::spawn(compaction::run(connection.clone(), history)))
    });
    Ok(Records::new(Etcd { connection, scratch, writer, _compaction }))
}

struct Etcd {
    connection: Connection,
    scratch: Arc<leases::Scratch>,
    writer: Arc<commit::Writer>,
    _compaction: Option<AbortOnDropHandle<()>>,
}

#[async_trait]
impl Store for Etcd {
    fn reader(&self) -> Arc<dyn Reader> {
        Arc::new(reader::Moment::new(self.connection.clone()))
    }

    async fn commit(&self, transaction: Transaction) -> Result<Option<Revision>> {
        self.writer.clone().commit(transaction).await
    }

    async fn watch(&self, prefix: &str) -> Result<BoxStream<'static, Update>> {
        watch::start(self.connection.clone(), prefix.into()).await
    }

    /// A watch hears only of its own keys, and the progress notices of older etcds can overtake
    /// their events. So unless nothing at all has been written, this sends a marker down the watch.
    async fn horizon(&self, prefix: &str, seen: Revision) -> Result<Revision> {
        let marker = &self.connection.layout.marker(prefix);
        let read = self.connection.ask(|mut it| async move { it.get(&**marker, None).await });
        if revision_of(read.await?.header()) as Revision == seen {
            return Ok(seen);
        }
        let lease = self.scratch.lease().await?;
        let marked = self.connection.ask(|mut client| async move {
            client.put(&**marker, "", Some(PutOptions::new().with_lease(lease))).await
        });
        let marked = marked.await;
        if let Err(Failure::Refused(Code::NotFound, _)) = marked {
            self.scratch.forget(lease).await;
        }
        Ok(revision_of(marked?.header()) as Revision)
    }

    async fn open_session(&self, ttl: Duration) -> Result<(SessionId, BoxFuture<'static, ()>)> {
        let (lease, granted) = leases::grant(&self.connection, ttl).await?;
        let keep_alive = leases::keep_alive(self.connection.clone(), lease, ttl, granted);
        Ok((lease as SessionId, keep_alive.boxed()))
    }

    async fn close_session(&self, session: SessionId) -> Result<()> {
        let lease = session as i64;
        match self.connection.ask(|mut it| async move { it.lease_revoke(lease).await }).await {
            Ok(_) | Err(Failure::Refused(Code::NotFound, _)) => Ok(()),
            Err(failure) => Err(failure.into()),
        }
    }
}

async fn stamp_format(connection: &Connection) -> Result<()> {
    let key = connection.layout.format();
    let stamp = &Txn::new()
        .when([Compare::mod_revision(&*key, CompareOp::Equal, 0)])
        .and_then([TxnOp::put(&*key, FORMAT_VERSION, None)])
        .or_else([TxnOp::get(key, None)]);
    let reply = connection.ask(|mut it| async move { it.txn(stamp.clone()).await }).await?;
    if let [TxnOpResponse::Get(read)] = &reply.op_responses()[..]
        && let Some(found) = read.kvs().iter().find(|it| it.value() != FORMAT_VERSION.as_bytes())
    {
        let found = String::from_utf8_lossy(found.value());
        return Err(Reason::InvalidArgument.error(format!(
            "the records in etcd have format {found:.16}, and this release reads format {FORMAT_VERSION}"
        )));
    }
    Ok(())
}
