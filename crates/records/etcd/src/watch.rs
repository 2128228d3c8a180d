//! Follows a prefix. After a break it resumes where it was, or lists again if etcd has compacted
//! that away.

use coppice_records::{
    Revision,
    store::{Reader, Update},
};
use etcd_client::{EventType, WatchOptions, WatchResponse, WatchStream};
use futures::{StreamExt, stream::BoxStream};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::Result;

use crate::{
    MAX_REPLY_BYTES, RETRY_AFTER,
    connection::{Connection, revision_of},
    reader::Moment,
};

pub async fn start(connection: Connection, prefix: String) -> Result<BoxStream<'static, Update>> {
    let mut watch = Watch { connection, prefix, seen: 0, is_stale: true, stream: None };
    let first = watch.list().await?;
    let updates = async_stream::stream! {
        yield first;
        loop {
            match watch.advance().await {
                Some(update) => yield update,
                None => sleep(RETRY_AFTER).await,
            }
        }
    };
    Ok(updates.boxed())
}

struct Watch {
    connection: Connection,
    prefix: String,
    seen: Revision,
    /// What came after `seen` cannot be had any more.
    is_stale: bool,
    stream: Option<(WatchStream, CancellationToken)>,
}

impl Watch {
    /// `None`: it broke, and should be tried again.
    async fn advance(&mut self) -> Option<Update> {
        if self.is_stale {
            return self.list().await.ok();
        }
        let (mut stream, retired) = match self.stream.take() {
            Some(open) => open,
            None => self.open().await?,
        };
        loop {
            let reply = retired.run_until_cancelled(stream.message()).await?.ok()??;
            let was_restored = reply.created()
                && !reply.canceled()
                && (revision_of(reply.header()) as Revision) < self.seen;
            self.is_stale = reply.compact_revision() > 0 || was_restored;
            if self.is_stale || reply.canceled() {
                return None;
            }
            if let Some(update) = self.news(&reply) {
                self.stream = Some((stream, retired));
                return Some(update);
            }
        }
    }

    async fn list(&mut self) -> Result<Update> {
        let moment = Moment::new(self.connection.clone());
        let entries = moment.list(&self.prefix).await?;
        (self.seen, self.is_stale) = (moment.revision(), false);
        Ok(Update::complete(self.seen, entries))
    }

    async fn open(&mut self) -> Option<(WatchStream, CancellationToken)> {
        let member = self.connection.member().await.ok()?;
        // Not from `seen + 1`: older etcds accept a watch from the very revision that they
        // compacted at, and leave out a removal made at it.
        let options = WatchOptions::new().with_prefix().with_start_revision(self.seen as i64);
        let mut client = member.client.watch_client().max_decoding_message_size(MAX_REPLY_BYTES);
        let opening = client.watch(self.connection.layout.record(&self.prefix), Some(options));
        let stream = member.retired.run_until_cancelled(opening).await?.ok()?;
        Some((stream, member.retired))
    }

    fn news(&mut self, reply: &WatchResponse) -> Option<Update> {
        let (before, mut entries) = (self.seen, Vec::new());
        for event in reply.events() {
            let Some(found) = event.kv().filter(|it| it.mod_revision() as Revision > before) else {
                continue;
            };
            self.seen = found.mod_revision() as Revision;
            let is_put = event.event_type() == EventType::Put;
            let record = self.connection.layout.parse(found);
            entries.extend(record.map(|(key, entry)| (key, is_put.then_some(entry))));
        }
        (self.seen > before).then_some(Update { revision: self.seen, complete: false, entries })
    }
}
