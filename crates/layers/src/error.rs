use std::io;

/// Why a file cannot serve as a layer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(io::Error),
    #[error("the layer is damaged: {0}")]
    Damaged(&'static str),
    #[error("the layer has {0}, which this version cannot read")]
    Unsupported(String),
    #[error("not a sparse file of changed pages: {0}")]
    NotADiff(&'static str),
}

// Reads give `io::Error`, and damage keeps its type through one.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            error => Self::new(io::ErrorKind::InvalidData, error),
        }
    }
}

pub(crate) fn ensure(holds: bool, otherwise: &'static str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Damaged(otherwise)) }
}
