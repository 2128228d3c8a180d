//! Ties a bucket to its record store. With the wrong records, every layer would look like garbage.

use std::future::ready;

use coppice_proto::{Reason, ids};
use coppice_records::{Guard, Key, Records, Transaction, keys};
use futures::TryStreamExt;
use tonic::{Result, Status};

use crate::{Bucket, bucket::MARKER, references::References};

const FORMAT: &str = "coppice-store/1";

/// Marks a bucket that is new, and refuses one that belongs to other records. Returns the id that
/// the two share.
pub async fn pair(
    records: &Records,
    bucket: &dyn Bucket,
    references: &References,
) -> Result<String> {
    // Read first, so that another instance's first start cannot look like a lost marker.
    let was_marked = records.get(&marked_key()).await?.is_some();
    if bucket.marker().await?.is_none() {
        if was_marked {
            return Err(refusal(
                "the records belong to other layer storage: this one has no marker",
            ));
        }
        must_be_empty_or_in_use(bucket, references).await?;
        set_once(records, &id_key(), ids::random().as_bytes()).await?;
        bucket.mark(&format!("{FORMAT} {}\n", id(records).await?)).await?;
    }
    let marker = bucket.marker().await?.unwrap_or_default();
    let Some((FORMAT, owner)) = marker.trim().split_once(' ') else {
        return Err(refusal(&format!("its {MARKER} says {:.40?}, not {FORMAT}", marker.trim())));
    };
    must_match(records, owner).await?;
    if !was_marked {
        set_once(records, &marked_key(), b"yes").await?;
    }
    Ok(owner.into())
}

pub async fn must_match(records: &Records, owner: &str) -> Result<()> {
    match id(records).await?.as_str() {
        own if own == owner => Ok(()),
        "" => Err(refusal(&format!("it belongs to cluster {owner}, and the records are new"))),
        own => Err(refusal(&format!("it belongs to cluster {owner}, and the records to {own}"))),
    }
}

async fn must_be_empty_or_in_use(bucket: &dyn Bucket, references: &References) -> Result<()> {
    let mut is_empty = true;
    let is_in_use = bucket.list().try_any(|id| {
        is_empty = false;
        ready(references.is_named(&id))
    });
    if is_in_use.await? || is_empty {
        return Ok(());
    }
    Err(refusal("it has no marker, and holds layers of which the records name none"))
}

async fn id(records: &Records) -> Result<String> {
    let id = records.get(&id_key()).await?.map(|it| it.value).unwrap_or_default();
    Ok(String::from_utf8_lossy(&id).into())
}

async fn set_once(records: &Records, key: &Key<Vec<u8>>, value: &[u8]) -> Result<()> {
    let set = Transaction::new().when(Guard::at(key, None)).put(key, &value.to_vec());
    records.commit(set).await.map(drop)
}

fn id_key() -> Key<Vec<u8>> {
    keys::setting("store-id")
}

fn marked_key() -> Key<Vec<u8>> {
    keys::setting("store-marked")
}

fn refusal(why: &str) -> Status {
    Reason::DataLost.error(format!("layer storage does not go with this record store: {why}"))
}
