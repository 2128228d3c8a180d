//! Streams of a known length.

use std::time::Duration;

use bytes::Bytes;
use coppice_proto::{Reason, Replies};
use futures::TryStreamExt;
use tokio::time::timeout;

/// Ends in an error of this reason if `data` is shorter or longer than `size`, and in
/// `UNAVAILABLE` if it stalls.
pub fn exactly(
    size: u64,
    mut data: Replies<Bytes>,
    patience: Duration,
    otherwise: Reason,
) -> Replies<Bytes> {
    Box::pin(async_stream::try_stream! {
        let mut count = 0;
        let stalled = |_| Reason::Unavailable.error(format!("no data came for {patience:?}"));
        while let Some(chunk) = timeout(patience, data.try_next()).await.map_err(stalled)?? {
            count += chunk.len() as u64;
            if count > size {
                break;
            }
            yield chunk;
        }
        if count != size {
            Err(otherwise.error(format!("{size} bytes of a layer arrived as {count}")))?;
        }
    })
}
