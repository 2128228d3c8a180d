//! Watches, which collect a directory's changes whether or not anyone is connected.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use coppice_proto::{
    Reason,
    v1::{CreateWatchRequest, FileEvent, ReadWatchResponse},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::Notify,
};
use tokio_util::sync::CancellationToken;
use tonic::{Result, Status};

use super::{collector::Collector, info, paths::Caller};
use crate::{blocking, descriptor, errors::Explain, random};

/// Half of what the kernel allows root, whose own programs need some too.
const MAX_WATCHES: usize = 64;
const MAX_UNREAD_EVENTS: usize = 4096;
const MAX_UNREAD_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Watches(Mutex<BTreeMap<String, Arc<Watch>>>);

pub struct Watch {
    collector: Mutex<Collector>,
    unread: Mutex<Unread>,
    arrived: Notify,
    removed: CancellationToken,
}

#[derive(Default)]
struct Unread {
    response: ReadWatchResponse,
    bytes: usize,
}

impl Watches {
    pub fn add(&self, watch: Watch) -> Result<String> {
        let mut watches = self.0.lock();
        if watches.len() >= MAX_WATCHES {
            return Err(
                Reason::GuestFull.error(format!("the guest has {MAX_WATCHES} watches already"))
            );
        }
        let reports = watch.collector.lock().inotify.as_fd().try_clone_to_owned();
        let reports = reports.and_then(|reports| descriptor::register(reports, Interest::READABLE));
        let reports = reports.or_status("starting the watch")?;
        let (id, watch) = (random::id(), Arc::new(watch));
        watches.insert(id.clone(), watch.clone());
        tokio::spawn(watch.removed.clone().run_until_cancelled_owned(watch.follow(reports)));
        Ok(id)
    }

    /// Events are taken only as the call returns, so a cancelled wait loses none.
    pub async fn read(&self, id: &str, wait: bool) -> Result<ReadWatchResponse> {
        let watch = self.0.lock().get(id).cloned().ok_or_else(|| unknown(id))?;
        watch.collect().await?;
        loop {
            let arrived = watch.arrived.notified();
            let response = std::mem::take(&mut *watch.unread.lock()).response;
            if !wait || response != ReadWatchResponse::default() {
                return Ok(response);
            }
            watch.removed.run_until_cancelled(arrived).await.ok_or_else(|| unknown(id))?;
        }
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        self.0.lock().remove(id).ok_or_else(|| unknown(id))?.removed.cancel();
        Ok(())
    }
}

impl Watch {
    pub fn new(caller: Caller, request: &CreateWatchRequest) -> Result<Self> {
        let path = caller.resolve(&request.path)?;
        info::require_directory(&path)?;
        let accounts = request.with_info.then_some(caller.accounts);
        let collector = Collector::new(path.clone(), request.recursive, accounts)
            .or_status(format_args!("watching {}", path.display()))?;
        Ok(Self {
            collector: Mutex::new(collector),
            unread: Mutex::default(),
            arrived: Notify::new(),
            removed: CancellationToken::new(),
        })
    }

    async fn follow(self: Arc<Self>, reports: AsyncFd<OwnedFd>) {
        while let Ok(mut ready) = reports.readable().await {
            if !self.collect().await.unwrap_or(false) {
                ready.clear_ready();
            }
        }
    }

    /// Returns whether reports may remain.
    async fn collect(self: &Arc<Self>) -> Result<bool> {
        let watch = self.clone();
        blocking(move || {
            let more = watch.collector.lock().collect(&mut |event| watch.unread.lock().push(event));
            watch.arrived.notify_waiters();
            Ok(more)
        })
        .await
    }
}

impl Unread {
    fn push(&mut self, event: Option<FileEvent>) {
        let events = &mut self.response.events;
        match event {
            // A long write is reported many times over.
            Some(event) if events.last() == Some(&event) => {}
            Some(event) if events.len() < MAX_UNREAD_EVENTS && self.bytes < MAX_UNREAD_BYTES => {
                self.bytes += event.encoded_len();
                events.push(event);
            }
            _ => self.response.overflowed = true,
        }
    }
}

fn unknown(id: &str) -> Status {
    Reason::FileNotFound.error(format!("no watch has the id {id:.64}"))
}
