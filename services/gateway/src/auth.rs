//! API keys, and who holds them.

use std::sync::Arc;

use coppice_proto::{
    OrInternal, Reason, ids,
    internal::KeyRecord,
    time,
    v1::{ApiKey, CreateKeyResponse},
};
use coppice_records::{Transaction, keys};
use http::{HeaderMap, header::AUTHORIZATION};
use sha2::{Digest, Sha256};
use tonic::{Extensions, Request, Result};

use crate::{Gateway, limits};

/// E2B's clients refuse a key of any other shape.
const SECRET_PREFIX: &str = "e2b_";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub tenant: String,
    pub admin: bool,
}

impl Caller {
    pub(crate) fn of(call: &Extensions) -> Result<Self> {
        call.get().cloned().ok_or("it has no caller").or_internal("serving a call")
    }

    pub(crate) fn with<T>(call: Request<T>) -> Result<(Self, T)> {
        Ok((Self::of(call.extensions())?, call.into_inner()))
    }

    pub(crate) fn must_be_admin(&self, to: &str) -> Result<()> {
        let forbidden = || Reason::Forbidden.error(format!("only an administrator's key can {to}"));
        self.admin.then_some(()).ok_or_else(forbidden)
    }
}

impl Gateway {
    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        let digest = digest(secret);
        let place = keys::api_key(&ids::from_bytes(&digest));
        let mut found = self.state.keys.get(&place);
        // Another gateway may have made it a moment ago.
        if found.is_none() && secret.starts_with(SECRET_PREFIX) {
            let _turn = self.state.miss_turns.acquire().await;
            found = self.records().get(&place).await?.map(Arc::new);
        }
        let found = found.filter(|stored| stored.value.secret_digest == digest[..]);
        let unknown = || Reason::Unauthenticated.error("the API key is unknown or revoked");
        let key = found.and_then(|stored| stored.value.key.clone()).ok_or_else(unknown)?;
        Ok(Caller { tenant: key.tenant, admin: key.admin })
    }

    pub(crate) async fn authenticate_bearer(&self, headers: &HeaderMap) -> Result<Caller> {
        let credentials =
            headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        match credentials {
            Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => {
                self.authenticate(secret.trim()).await
            }
            _ => {
                Err(Reason::Unauthenticated
                    .error("send an API key as `authorization: Bearer <key>`"))
            }
        }
    }

    pub async fn issue_key(&self, tenant: &str, admin: bool) -> Result<CreateKeyResponse> {
        limits::name("tenant", tenant)?;
        let secret = format!("{SECRET_PREFIX}{}", ids::secret());
        let digest = digest(&secret);
        let id = ids::from_bytes(&digest);
        let place = keys::api_key(&id);
        let key = ApiKey { id, tenant: tenant.into(), admin, created_at: Some(time::now()) };
        let record = KeyRecord { key: Some(key), secret_digest: digest.to_vec().into() };
        self.records().commit(Transaction::new().put(&place, &record)).await?;
        Ok(CreateKeyResponse { key: record.key, secret })
    }

    pub(crate) async fn remove_key(&self, id: &str) -> Result<()> {
        let key = keys::api_key(id);
        if !ids::is_random(id) || self.records().get(&key).await?.is_none() {
            return Err(Reason::KeyNotFound.error(format!("no key has the id {id:.128}")));
        }
        self.records().commit(Transaction::new().remove(&key)).await?;
        self.state.keys.caught_up().await
    }
}

/// A secret is 160 random bits, so a fast hash is enough.
fn digest(secret: &str) -> [u8; 32] {
    Sha256::digest(secret).into()
}
