//! Hands each request to its plane, and logs it.

use std::{net::IpAddr, sync::Arc, time::Instant};

use axum::{
    Router,
    extract::Request,
    response::{IntoResponse, Response},
};
use coppice_gateway::{Caller, Gateway};
use coppice_proto::v1::{Sandbox, SandboxState};
use http::{HeaderValue, Method, StatusCode, header};
use tokio::sync::OwnedSemaphorePermit;
use tower::ServiceExt;

use crate::{
    MAX_WAIT, control,
    envd::{self, Guest},
    error::{HttpError, Result, is_not_running},
    proxy::Proxy,
    route::Route,
};

const LOGGED_PATH_CHARS: usize = 200;

/// The other end of a connection.
pub struct Peer {
    pub address: IpAddr,
    pub scheme: &'static str,
    /// Counts against the limit on connections, also once the connection has been upgraded.
    pub _slot: OwnedSemaphorePermit,
}

pub struct Front {
    gateway: Gateway,
    domain: String,
    control: Router,
    envd: Router,
    proxy: Proxy,
}

impl Front {
    pub fn new(
        gateway: Gateway,
        domain: String,
        advertised_domain: &str,
        upload_key: &[u8],
    ) -> Self {
        Self {
            control: control::router(gateway.clone(), advertised_domain, upload_key),
            envd: envd::router(),
            proxy: Proxy::new(gateway.clone()),
            gateway,
            domain,
        }
    }

    pub async fn serve(&self, mut request: Request, peer: Arc<Peer>) -> Response {
        let route = match Route::of(&request, &self.domain) {
            Ok(route) => route,
            Err(error) => return error.into_response(),
        };
        let (began, client, method) = (Instant::now(), peer.address, request.method().clone());
        // Queries and headers carry signatures and tokens, so they stay out of the log.
        let path: String = request.uri().path().chars().take(LOGGED_PATH_CHARS).collect();

        let response = match &route {
            Route::Port { id, port } => self.port(id, *port, request, peer).await.into_response(),
            _ if method == Method::OPTIONS => any_origin(preflight(&request)),
            Route::Control => {
                request.extensions_mut().insert(control::Scheme(peer.scheme));
                any_origin(self.control.clone().oneshot(request).await)
            }
            Route::Envd { id } => any_origin(self.envd(Some(id), request).await),
            Route::SignedFile => any_origin(self.envd(None, request).await),
        };

        let (status, ms) = (response.status().as_u16(), began.elapsed().as_millis());
        match route {
            Route::Port { id, port } => {
                tracing::info!(target: "access", %client, sandbox = id, port, %method, path, status, ms);
            }
            _ => tracing::debug!(target: "access", %client, ?route, %method, path, status, ms),
        }
        response
    }

    async fn port(
        &self,
        id: &str,
        port: u16,
        request: Request,
        peer: Arc<Peer>,
    ) -> Result<Response> {
        let (_, sandbox) = self.lookup(id).await?;
        self.proxy.forward(&sandbox, port, request, peer).await
    }

    async fn envd(&self, id: Option<&str>, mut request: Request) -> Result<Response> {
        let credential = envd::Credential::of(&request);
        let (caller, sandbox) = match id {
            Some(id) => self.lookup(id).await?,
            None => credential.find_sandbox(&self.gateway).await?,
        };
        if request.uri().path() != envd::HEALTH {
            credential.check(&sandbox)?;
        }
        request
            .extensions_mut()
            .insert(Guest::new(self.gateway.api_waiting(caller, MAX_WAIT), sandbox));
        Ok(self.envd.clone().oneshot(request).await.into_response())
    }

    async fn lookup(&self, id: &str) -> Result<(Caller, Sandbox)> {
        match self.gateway.lookup(id).await {
            Ok(found) if found.1.state() != SandboxState::Ended => Ok(found),
            Err(error) if !is_not_running(&error) => Err(error.into()),
            _ => Err(HttpError::not_running().with("sandboxId", id)),
        }
    }
}

/// Browsers send none of these planes' credentials by themselves, so any page may call them.
fn any_origin(response: impl IntoResponse) -> Response {
    let open =
        [(header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"), (header::ACCESS_CONTROL_EXPOSE_HEADERS, "*")];
    (open, response).into_response()
}

fn preflight(request: &Request) -> Response {
    let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let any = HeaderValue::from_static("*");
    let allowed = [
        (header::ACCESS_CONTROL_ALLOW_HEADERS, asked.unwrap_or(any.clone())),
        (header::ACCESS_CONTROL_ALLOW_METHODS, any),
        (header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from(7200)),
    ];
    (StatusCode::NO_CONTENT, allowed).into_response()
}
