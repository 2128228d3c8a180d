//! Runs reads and writes: at once if the cache has the data and the disk is within its rate, and
//! otherwise on a thread each. The kernel bounds those threads, since it bounds the requests in flight.

use std::{cell::RefCell, collections::HashSet, io, sync::Arc, thread};

use fuser::{Errno, INodeNo, ReplyData, RequestId};
use parking_lot::Mutex;

use super::files::{Content, Files};
use crate::patience;

thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

pub struct Requests {
    pub files: Arc<Files>,
    /// Those on threads of their own, until they are answered or interrupted.
    waiting: Mutex<HashSet<u64>>,
}

impl Requests {
    pub fn new(files: Arc<Files>) -> Arc<Self> {
        Arc::new(Self { files, waiting: Mutex::default() })
    }

    /// Lets a VM that is killed during an outage die.
    pub fn interrupt(&self, id: RequestId) {
        self.waiting.lock().remove(&id.0);
    }

    pub fn read(
        self: &Arc<Self>,
        id: RequestId,
        inode: INodeNo,
        offset: u64,
        size: u32,
        reply: ReplyData,
    ) {
        let read = move |content: &Content, buffer: &mut Vec<u8>| {
            let offset = offset.min(content.size());
            let length = (content.size() - offset).min(size.into()) as usize;
            if buffer.len() < length {
                *buffer = vec![0; length];
            }
            content.read(offset, &mut buffer[..length]).map(|()| length)
        };
        let answer = |reply: ReplyData, outcome: Result<usize, Errno>, buffer: &[u8]| match outcome
        {
            Ok(length) => reply.data(&buffer[..length]),
            Err(errno) => reply.error(errno),
        };
        BUFFER.with_borrow_mut(|buffer| {
            match self.now(inode, size.into(), |it| read(it, buffer)) {
                Some(outcome) => answer(reply, outcome, buffer),
                None => self.later(id, move |requests| {
                    let mut buffer = Vec::new();
                    let outcome = requests.wait(id, inode, |content| read(content, &mut buffer));
                    answer(reply, outcome, &buffer);
                }),
            }
        });
    }

    /// Changing part of a block reads the rest of it, so this may have to wait too.
    pub fn change(
        self: &Arc<Self>,
        id: RequestId,
        inode: INodeNo,
        data: &[u8],
        how: impl Fn(&coppice_layers::Disk, &[u8]) -> io::Result<()> + Send + 'static,
        answer: impl FnOnce(Result<(), Errno>) + Send + 'static,
    ) {
        let change = move |content: &Content, data: &[u8]| match content {
            Content::Disk(disk) => how(disk, data),
            Content::Memory(_) => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
        };
        if let Some(outcome) = self.now(inode, data.len() as u64, |it| change(it, data)) {
            return answer(outcome);
        }
        let data = data.to_vec();
        self.later(id, move |requests| {
            answer(requests.wait(id, inode, |content| change(content, &data)))
        });
    }

    fn now<T>(
        &self,
        inode: INodeNo,
        bytes: u64,
        action: impl FnOnce(&Content) -> io::Result<T>,
    ) -> Option<Result<T, Errno>> {
        let Some(content) = self.files.content(inode) else { return Some(Err(Errno::EIO)) };
        if content.throttle().is_some_and(|throttle| !throttle.admit(bytes)) {
            return None;
        }
        Some(patience::without_waiting(|| action(&content))?.map_err(errno))
    }

    fn later(self: &Arc<Self>, id: RequestId, work: impl FnOnce(&Self) + Send + 'static) {
        self.waiting.lock().insert(id.0);
        let requests = self.clone();
        let thread = thread::Builder::new().name("fetch".into()).spawn(move || {
            work(&requests);
            requests.interrupt(id);
        });
        // Dropping the reply has answered with an error.
        if let Err(error) = thread {
            crate::report_io_error(&error);
            self.interrupt(id);
        }
    }

    fn wait<T>(
        &self,
        id: RequestId,
        inode: INodeNo,
        mut action: impl FnMut(&Content) -> io::Result<T>,
    ) -> Result<T, Errno> {
        if let Some(throttle) = self.files.content(inode).as_ref().and_then(Content::throttle) {
            throttle.wait();
        }
        let mut is_first_try = true;
        let outcome = patience::outlast_outage(|| {
            let content =
                self.files.content(inode).filter(|_| is_first_try || self.files.is_in_use(inode));
            let Some(content) = content else { return Ok(Err(Errno::EIO)) };
            // An interrupted page fault would kill a VM that merely got a signal.
            if !std::mem::take(&mut is_first_try)
                && matches!(content, Content::Disk(_))
                && !self.waiting.lock().contains(&id.0)
            {
                return Ok(Err(Errno::EINTR));
            }
            action(&content).map(Ok)
        });
        outcome.map_err(errno)?
    }
}

fn errno(error: io::Error) -> Errno {
    if error.kind() == io::ErrorKind::InvalidInput {
        return Errno::ENOSPC;
    }
    crate::report_io_error(&error);
    Errno::EIO
}
