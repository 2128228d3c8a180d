//! Moves one stream of a command's output from its pipe to its ring.

use std::{cell::RefCell, sync::Arc, time::Duration};

use nix::errno::Errno;
use tokio::{task::yield_now, time::timeout};

use super::{
    command::Command,
    stdio::{self, Pipe},
    table::Table,
};

/// How long a reader that takes nothing may hold a command back.
const STALL_LIMIT: Duration = Duration::from_secs(10);
const READ_BYTES: usize = 64 << 10;

pub struct Pump<'a> {
    pub table: &'a Table,
    pub command: &'a Command,
    pub stream: usize,
    pub pipe: Arc<Pipe>,
}

enum Read {
    Data(usize),
    Empty,
    Ended,
}

impl Pump<'_> {
    /// Keeps the output until it ends, no faster than its readers take it.
    pub async fn run(&self) {
        follow(&self.pipe, || self.room(), |data| self.keep(data)).await;
    }

    /// Takes all that was written before the exit, however fast a daemon adds to it. The rest is
    /// thrown away, so that what was left behind neither blocks nor gets SIGPIPE.
    pub fn finish(self) {
        let mut left = stdio::capacity(&self.pipe);
        while left > 0 {
            match read(&self.pipe, left, |data| self.keep(data)) {
                Read::Data(length) => left -= length,
                Read::Empty => break,
                Read::Ended => return,
            }
        }
        let pipe = self.pipe;
        tokio::spawn(async move { follow(&pipe, || async { READ_BYTES }, |_| {}).await });
    }

    pub fn keep(&self, data: &[u8]) {
        self.command.update(|state| state.output[self.stream].append(data));
        self.table.enforce_budget();
    }

    async fn room(&self) -> usize {
        let Self { command, stream, .. } = *self;
        loop {
            let held_from = {
                let ring = &command.state.lock().output[stream];
                if ring.room() > 0 {
                    return ring.room();
                }
                ring.held_from()
            };
            let progress = command
                .wait_for(|state| (state.output[stream].held_from() != held_from).then_some(()));
            if timeout(STALL_LIMIT, progress).await.is_err() {
                command.state.lock().output[stream].overtake();
            }
        }
    }
}

async fn follow<F: Future<Output = usize>>(
    pipe: &Pipe,
    room: impl Fn() -> F,
    take: impl Fn(&[u8]),
) {
    while let Ok(mut ready) = pipe.readable().await {
        match read(pipe, room().await, &take) {
            Read::Data(_) => {}
            Read::Empty => ready.clear_ready(),
            Read::Ended => return,
        }
        // A flood must not starve the other calls.
        yield_now().await;
    }
}

fn read(pipe: &Pipe, limit: usize, take: impl Fn(&[u8])) -> Read {
    thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_BYTES]));
    BUFFER.with_borrow_mut(|buffer| {
        match nix::unistd::read(pipe, &mut buffer[..limit.min(READ_BYTES)]) {
            Ok(length @ 1..) => {
                take(&buffer[..length]);
                Read::Data(length)
            }
            Err(Errno::EAGAIN | Errno::EINTR) => Read::Empty,
            // A terminal ends with EIO.
            Ok(0) | Err(_) => Read::Ended,
        }
    })
}
