use std::io;

/// Why a file cannot serve as a layer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the layer is damaged: {0}")]
    Damaged(&'static str),
    #[error("the layer has {0}, which this version cannot read")]
    Unsupported(String),
    #[error("not a sparse file of changed pages: {0}")]
    NotADiff(&'static str),
}
