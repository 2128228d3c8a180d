//! Lets the runtime wait on a descriptor.

use std::{io, os::fd::OwnedFd};

use tokio::io::{Interest, unix::AsyncFd};

pub fn register(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps its descriptor open until it is dropped, and nothing swaps it out.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}
