//! What the guest kernel's errors mean to a caller.

use std::{fmt::Display, io, path::Path};

use coppice_proto::Reason;
use tonic::Status;

pub fn invalid(message: impl Into<String>) -> Status {
    Reason::InvalidArgument.error(message)
}

pub fn reason(error: &io::Error) -> Reason {
    match error.raw_os_error() {
        Some(libc::ENOENT) => Reason::FileNotFound,
        Some(libc::EEXIST) => Reason::FileExists,
        Some(
            libc::ENOSPC | libc::EDQUOT | libc::ENOMEM | libc::EMFILE | libc::ENFILE | libc::EAGAIN,
        ) => Reason::GuestFull,
        Some(libc::ENAMETOOLONG) => Reason::InvalidArgument,
        _ => Reason::GuestRefused,
    }
}

pub trait Explain<T>: Sized {
    /// For a call's error.
    fn or_status(self, subject: impl Display) -> tonic::Result<T>;

    /// For a boot's error, which goes to the console.
    fn doing(self, what: impl Display) -> io::Result<T>;

    fn at(self, path: &Path) -> tonic::Result<T> {
        self.or_status(path.display())
    }
}

impl<T, E: Into<io::Error>> Explain<T> for Result<T, E> {
    fn or_status(self, subject: impl Display) -> tonic::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| reason(&error).error(format!("{subject}: {error}")))
    }

    fn doing(self, what: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("{what}: {error}")))
    }
}
