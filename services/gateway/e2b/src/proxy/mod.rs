//! The reverse proxy into guest ports. Bodies stream both ways, and connections are reused.

mod headers;
mod tunnel;

use std::{error::Error, sync::Arc, time::Duration};

use axum::{body::Body, extract::Request, response::Response};
use coppice_gateway::Gateway;
use coppice_proto::v1::Sandbox;
use http::{Method, StatusCode, Uri, Version};
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use tonic::Status;

use crate::{
    error::{HttpError, Result},
    front::Peer,
    wire,
};

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
const IDLE_CONNECTIONS_PER_PORT: usize = 16;
const IDLE_LIMIT: Duration = Duration::from_secs(30);

pub struct Proxy(Client<tunnel::Connector, Body>);

impl Proxy {
    pub fn new(gateway: Gateway) -> Self {
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_LIMIT)
            .pool_max_idle_per_host(IDLE_CONNECTIONS_PER_PORT)
            .set_host(false)
            .http1_preserve_header_case(true)
            .http1_title_case_headers(true)
            .build(tunnel::Connector(gateway));
        Self(client)
    }

    pub async fn forward(
        &self,
        sandbox: &Sandbox,
        port: u16,
        mut request: Request,
        peer: Arc<Peer>,
    ) -> Result<Response> {
        let private = sandbox.network.as_ref().is_some_and(|network| network.private_ports);
        let token = wire::header(request.headers(), TRAFFIC_TOKEN);
        if private && !wire::is_secret(token, &sandbox.traffic_token) {
            let message = "the sandbox's ports need its token in `E2B-Traffic-Access-Token`";
            return Err(HttpError::new(StatusCode::FORBIDDEN, message));
        }
        if request.method() == Method::CONNECT {
            return Err(HttpError::unsupported("CONNECT"));
        }

        let client_upgrade = request.extensions_mut().remove::<OnUpgrade>();
        headers::for_guest(&mut request, sandbox, port, &peer)?;
        // The pool keys connections by this authority, and the connector dials it.
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder().scheme("http").authority(format!("{}:{port}", sandbox.id));
        *request.uri_mut() = uri.path_and_query(path).build().map_err(wire::unreadable)?;
        *request.version_mut() = Version::HTTP_11;

        let mut response = self.0.request(request).await.map_err(|error| failure(&error))?;
        let switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        headers::remove_hop_by_hop(response.headers_mut(), switching);
        *response.version_mut() = Version::HTTP_11;
        if switching {
            let unasked =
                || HttpError::new(StatusCode::BAD_GATEWAY, "the port switched protocols unasked");
            tokio::spawn(join(
                client_upgrade.ok_or_else(unasked)?,
                upgrade::on(&mut response),
                peer,
            ));
        }
        Ok(response.map(Body::new))
    }
}

async fn join(client: OnUpgrade, guest: OnUpgrade, _peer: Arc<Peer>) {
    if let Ok((client, guest)) = tokio::try_join!(client, guest) {
        // Either side may hang up rudely, and closing the other is all there is to do.
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest))
            .await;
    }
}

/// The native error beneath `error` if there is one, or else the guest server's own fault.
fn failure(mut error: &(dyn Error + 'static)) -> HttpError {
    loop {
        if let Some(status) = error.downcast_ref::<Status>() {
            return HttpError::from_guest(status.clone());
        }
        let wrapped = error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref());
        match wrapped.map(|wrapped| wrapped as _).or_else(|| error.source()) {
            Some(cause) => error = cause,
            None => {
                let message = format!("the sandbox's port gave no HTTP answer: {error}");
                return HttpError::new(StatusCode::BAD_GATEWAY, message);
            }
        }
    }
}
