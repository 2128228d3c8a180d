use std::error::Error;

use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use coppice_proto::Reason;
use tonic::Status;

/// Even a refusal is an outage: a guest's read waits until the operator has put the keys right.
pub fn failure<E: ProvideErrorMetadata + Error + 'static>(error: SdkError<E>) -> Status {
    // The server's own message may quote the request, and reaches tenants.
    let answer = error.raw_response().map(|response| response.status().as_u16());
    match (answer, &error) {
        (Some(status), SdkError::ServiceError(_)) => {
            unavailable(format!("it answered {status} {:.64}", error.code().unwrap_or_default()))
        }
        _ => broken(&error),
    }
}

/// Names the innermost cause.
pub fn broken(error: &(dyn Error + 'static)) -> Status {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    unavailable(causes.last().unwrap_or(error).to_string())
}

pub fn unavailable(why: impl AsRef<str>) -> Status {
    Reason::Unavailable.error(format!("S3 is unavailable: {:.200}", why.as_ref().trim_end()))
}

pub fn has_status<E>(error: &SdkError<E>, status: u16) -> bool {
    error.raw_response().is_some_and(|response| response.status().as_u16() == status)
}
