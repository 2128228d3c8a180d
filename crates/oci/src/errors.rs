//! What a registry's failure means to the caller.

use std::error::Error;

use coppice_proto::Reason;
use oci_client::errors::{OciDistributionError, OciErrorCode};
use tonic::Status;

use crate::{guard::Guard, invalid};

pub fn classify(error: OciDistributionError, image: &str, guard: &Guard) -> Status {
    use {OciDistributionError::*, OciErrorCode::*};
    let denied = || {
        Reason::RegistryDenied
            .error(format!("the registry denied access to {image}: the credentials are wrong or missing, or there is no such image"))
    };
    let missing = || Reason::ImageNotFound.error(format!("the registry has no image {image}"));
    let unavailable = |cause: &dyn Error| {
        Reason::RegistryUnavailable.error(format!("pulling {image}: {:.512}", root_cause(cause)))
    };
    match &error {
        AuthenticationFailure(_) | UnauthorizedError { .. } | ServerError { code: 403, .. } => {
            denied()
        }
        ImageManifestNotFoundError(_) | ServerError { code: 404, .. } => missing(),
        RegistryError { envelope, .. } => match envelope.errors.first().map(|it| &it.code) {
            Some(Unauthorized | Denied) => denied(),
            Some(ManifestUnknown | NameUnknown | NameInvalid | NotFound) => missing(),
            Some(BlobUnknown | ManifestBlobUnknown) => {
                invalid(format!("the registry lacks a blob of {image}"))
            }
            _ => unavailable(&error),
        },
        RequestError(_) | IoError(_) => guard.last_fault().unwrap_or_else(|| unavailable(&error)),
        ServerError { .. } => unavailable(&error),
        _ => invalid(format!("pulling {image}: {error}")),
    }
}

/// The outer errors repeat URLs, which may be signed.
pub fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
