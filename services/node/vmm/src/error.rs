use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} is missing: {remedy}", path.display())]
    Missing { path: PathBuf, remedy: &'static str },
    #[error("cannot {action}: {cause} (this needs root with {capability})")]
    Privilege { action: String, capability: &'static str, cause: io::Error },
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}")]
    Size(String),
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    #[error("the hypervisor refused {request}: {reason}")]
    Refused { request: String, reason: String },
    #[error("cannot talk to the hypervisor: {0}")]
    Connection(io::Error),
    #[error("the hypervisor ended ({status}) while {during}; its last output:\n{output}")]
    Ended { during: &'static str, status: String, output: String },
    #[error("no progress after {deadline:?} while {during}; the last output:\n{output}")]
    Deadline { during: &'static str, deadline: Duration, output: String },
}

pub(crate) trait Context<T>: Sized {
    fn context(self, action: impl Into<String>) -> Result<T>;

    fn at(self, verb: &str, path: &Path) -> Result<T> {
        self.context(format!("{verb} {}", path.display()))
    }
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Into<String>) -> Result<T> {
        self.map_err(|cause| Error::Io { action: action.into(), cause: cause.into() })
    }
}

/// Turns a denial into an error that names the capability which would have allowed it.
pub(crate) fn needs(capability: &'static str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Io { action, cause } if cause.kind() == io::ErrorKind::PermissionDenied => {
            Error::Privilege { action, capability, cause }
        }
        other => other,
    }
}

pub(crate) fn require(path: PathBuf, remedy: &'static str) -> Result<PathBuf> {
    if path.exists() { Ok(path) } else { Err(Error::Missing { path, remedy }) }
}
