//! Access tokens, and the signed URLs made from them.

use axum::extract::Request;
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use coppice_gateway::{Caller, Gateway};
use coppice_proto::{time, v1::Sandbox};
use http::Method;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::{
    error::{HttpError, Result},
    wire::{self, Query},
};

/// `v1_` and a SHA-256 in base64.
const SIGNATURE_LENGTH: usize = 46;

/// The query of `/files`. Handlers and the signature check share it, so they cannot disagree.
#[derive(Deserialize)]
pub struct FileQuery {
    #[serde(default)]
    pub path: String,
    #[serde(default)]
    pub username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

pub enum Credential {
    Token(String),
    Signature { query: FileQuery, operation: &'static str },
    Missing,
}

impl Credential {
    pub fn of(request: &Request) -> Self {
        if let Some(token) = wire::header(request.headers(), wire::ACCESS_TOKEN) {
            return Self::Token(token.into());
        }
        let operation = match *request.method() {
            _ if request.uri().path() != "/files" => return Self::Missing,
            Method::GET | Method::HEAD => "read",
            Method::POST => "write",
            _ => return Self::Missing,
        };
        match Query::<FileQuery>::parse(request.uri()) {
            Ok(query)
                if query.signature.as_ref().is_some_and(|it| it.len() == SIGNATURE_LENGTH) =>
            {
                Self::Signature { query, operation }
            }
            _ => Self::Missing,
        }
    }

    pub fn check(&self, sandbox: &Sandbox) -> Result<()> {
        match self {
            _ if !self.fits(&sandbox.access_token) => Err(self.refusal()),
            Self::Signature { query, .. }
                if query.signature_expiration.is_some_and(|end| end < time::now().seconds) =>
            {
                Err(HttpError::unauthorized("signature is already expired"))
            }
            _ => Ok(()),
        }
    }

    /// For a request that names no sandbox: the one whose token signed it.
    pub async fn find_sandbox(&self, gateway: &Gateway) -> Result<(Caller, Sandbox)> {
        if !matches!(self, Self::Signature { .. }) {
            return Err(HttpError::unauthorized("`/files` needs `E2b-Sandbox-Id` or a signature"));
        }
        let found = gateway.find(|sandbox| self.fits(&sandbox.access_token)).await?;
        found.ok_or_else(|| self.refusal())
    }

    fn fits(&self, token: &str) -> bool {
        match self {
            Self::Token(given) => wire::is_secret(Some(given), token),
            Self::Signature { query, operation } => {
                let expected = sign(query, operation, token);
                !token.is_empty() && wire::is_secret(query.signature.as_deref(), &expected)
            }
            Self::Missing => false,
        }
    }

    fn refusal(&self) -> HttpError {
        HttpError::unauthorized(match self {
            Self::Token(_) => "`X-Access-Token` is not this sandbox's access token",
            Self::Signature { .. } => "invalid signature",
            Self::Missing => "send `X-Access-Token`, or for `/files` a valid signature",
        })
    }
}

fn sign(query: &FileQuery, operation: &str, token: &str) -> String {
    let FileQuery { path, username, .. } = query;
    let expiration = query.signature_expiration.map(|end| format!(":{end}")).unwrap_or_default();
    let digest = Sha256::digest(format!("{path}:{operation}:{username}:{token}{expiration}"));
    format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    /// What the SDKs make of the path `a b`, `read`, no user and the token `tok`.
    const SIGNATURE: &str = "signature=v1_Oz%2BNC9txmqgV631%2BrffDPGNgz%2FwYxTPTaq97vKd%2Fsss";

    fn allows(method: &str, target: &str, token: &str) -> bool {
        let request = Request::builder().method(method).uri(format!("{target}&{SIGNATURE}"));
        let sandbox = Sandbox { access_token: token.into(), ..Default::default() };
        Credential::of(&request.body(Default::default()).unwrap()).check(&sandbox).is_ok()
    }

    #[test]
    fn a_signature_grants_one_operation_on_one_path_of_one_sandbox() {
        assert!(allows("GET", "/files?path=a+b", "tok"));
        assert!(!allows("GET", "/files?path=a+b", "other"));
        assert!(!allows("POST", "/files?path=a+b", "tok"));
        assert!(!allows("GET", "/envs?path=a+b", "tok"));
        assert!(!allows("GET", "/files?path=a+b&path=c", "tok"));
        assert!(!allows("GET", "/files?path=a+b&username=root", "tok"));
        assert!(!allows("GET", "/files?path=a+b&signature_expiration=99999999999", "tok"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_rewriting_of_a_signed_url_makes_it_mean_anything_else(
            pieces in vec(select(&[
                "path=a+b", "path=a%20b", "%70ath=c", "&", "&", "&username=", "root", ":", "%3Aread",
                "&signature=", "&signature_expiration=", "-1", "9999999999999999999", "%", "%00", "%ff", ";",
            ][..]), 0..6),
        ) {
            let target = format!("/files?{}", pieces.concat());
            prop_assert!(!allows("POST", &target, "tok") && !allows("GET", &target, ""));
            if allows("GET", &target, "tok") {
                let query = Query::<FileQuery>::parse(&target.parse().unwrap()).unwrap();
                prop_assert_eq!((&*query.path, &*query.username), ("a b", ""));
            }
        }
    }
}
