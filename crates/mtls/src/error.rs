use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("cannot make a certificate: {0}")]
    Generate(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}

pub(crate) fn in_file<E: ToString>(path: &Path) -> impl Fn(E) -> Error {
    move |cause| Error::File { path: path.into(), cause: cause.to_string() }
}
