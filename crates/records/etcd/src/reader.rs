use coppice_records::{
    Revision,
    store::{Entry, Reader},
};
use etcd_client::{GetOptions, GetResponse};
use tokio::sync::OnceCell;
use tonic::{Result, async_trait};

use crate::{
    MAX_REPLY_BYTES,
    connection::{Connection, revision_of},
    failure::Failure,
};

const PAGE: i64 = 1000;

/// Its first read is linearizable, and fixes the revision of the others.
pub struct Moment {
    connection: Connection,
    revision: OnceCell<i64>,
}

impl Moment {
    pub fn new(connection: Connection) -> Self {
        Self { connection, revision: OnceCell::new() }
    }

    /// Zero before the first read.
    pub fn revision(&self) -> Revision {
        self.revision.get().map_or(0, |&revision| revision as Revision)
    }

    async fn read(&self, key: &[u8], options: GetOptions) -> Result<GetResponse, Failure> {
        let mut first = None;
        let fix = async {
            let reply = self.read_at(0, key, &options).await?;
            Ok::<_, Failure>(revision_of(first.insert(reply).header()))
        };
        let revision = *self.revision.get_or_try_init(|| fix).await?;
        match first {
            Some(reply) => Ok(reply),
            None => self.read_at(revision, key, &options).await,
        }
    }

    async fn read_at(
        &self,
        revision: i64,
        key: &[u8],
        options: &GetOptions,
    ) -> Result<GetResponse, Failure> {
        let read = self.connection.ask(|client| async move {
            let mut client = client.kv_client().max_decoding_message_size(MAX_REPLY_BYTES);
            client.get(key, Some(options.clone().with_revision(revision))).await
        });
        read.await
    }
}

#[async_trait]
impl Reader for Moment {
    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let layout = &self.connection.layout;
        let reply = self.read(layout.record(key).as_bytes(), GetOptions::new()).await?;
        Ok(reply.kvs().first().and_then(|found| layout.parse(found)).map(|(_, entry)| entry))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Entry)>> {
        let layout = &self.connection.layout;
        let options = GetOptions::new().with_range(layout.marker(prefix)).with_limit(PAGE);
        let (mut entries, mut from) = (Vec::new(), layout.record(prefix).into_bytes());
        loop {
            let page = self.read(&from, options.clone()).await?;
            entries.extend(page.kvs().iter().filter_map(|found| layout.parse(found)));
            match page.kvs().last().filter(|_| page.more()) {
                Some(last) => from = [last.key(), &[0]].concat(),
                None => return Ok(entries),
            }
        }
    }
}
