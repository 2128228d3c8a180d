//! A nameless temporary file that holds a graft while its children wait for room.

use std::{
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use coppice_proto::{CHUNK_BYTES, OrInternal, Reason};
use futures::{Stream, StreamExt, stream};
use tokio::task::spawn_blocking;
use tonic::Result;

use crate::limits::MAX_GRAFT_BYTES;

/// Of all this gateway's spools together.
const BUDGET_BYTES: u64 = 16 << 30;

#[derive(Clone, Default)]
pub struct SpoolBudget(Arc<AtomicU64>);

pub struct Spool {
    file: Arc<File>,
    len: u64,
    budget: SpoolBudget,
}

impl Spool {
    pub async fn new(budget: &SpoolBudget) -> Result<Self> {
        let file = Arc::new(blocking(tempfile::tempfile).await?);
        Ok(Self { file, len: 0, budget: budget.clone() })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub async fn append(&mut self, data: Bytes) -> Result<()> {
        let (offset, added) = (self.len, data.len() as u64);
        self.len += added;
        let used = self.budget.0.fetch_add(added, Relaxed) + added;
        if self.len > MAX_GRAFT_BYTES {
            let message = format!("a graft has at most {} GiB", MAX_GRAFT_BYTES >> 30);
            return Err(Reason::GuestRefused.error(message));
        }
        if used > BUDGET_BYTES {
            return Err(Reason::NoCapacity.error("the gateway holds too many other grafts"));
        }
        let file = self.file.clone();
        blocking(move || file.write_all_at(&data, offset)).await
    }

    pub fn read(&self, range: Range<u64>) -> impl Stream<Item = Result<Bytes>> + use<> {
        let (file, end) = (self.file.clone(), range.end);
        stream::iter(range.step_by(CHUNK_BYTES)).then(move |offset| {
            let file = file.clone();
            blocking(move || {
                let mut data = vec![0; CHUNK_BYTES.min((end - offset) as usize)];
                file.read_exact_at(&mut data, offset).map(|()| data.into())
            })
        })
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.len, Relaxed);
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    const DOING: &str = "keeping a graft in a temporary file";
    spawn_blocking(work).await.or_internal(DOING)?.or_internal(DOING)
}
