//! Calls go to one gateway until it fails, and then to the next.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use coppice_proto::Link;
use http::{HeaderValue, Request, Response, header::AUTHORIZATION};
use rand::seq::SliceRandom;
use tonic::{
    Code, Status,
    body::Body,
    transport::{Channel, Endpoint},
};
use tower::{ServiceExt, service_fn};

use crate::{Error, Result, Settings, connection};

pub(crate) struct Gateways {
    endpoints: Vec<Endpoint>,
    channels: Vec<Channel>,
    current: AtomicUsize,
    authorization: HeaderValue,
}

impl Gateways {
    pub(crate) async fn connect(settings: &Settings) -> Result<Self> {
        let mut urls = settings.urls()?;
        // Many trainers with the same list then spread over the gateways.
        urls.shuffle(&mut rand::rng());
        let endpoints =
            urls.iter().map(|url| connection::endpoint(url, settings.ca_file.as_deref()));
        let mut this = Self::lazy(endpoints.collect::<Result<_>>()?, bearer(&settings.api_key)?, 0);
        let mut failures = Vec::new();
        for (index, url) in urls.into_iter().enumerate() {
            match connection::now(&this.endpoints[index]).await {
                Ok(channel) => {
                    (this.channels[index], this.current) = (channel, index.into());
                    return Ok(this);
                }
                Err(cause) => failures.push(format!("{url}: {cause}")),
            }
        }
        Err(Error::Unreachable(failures.join("; ")))
    }

    /// New connections, on the calling runtime, beginning `skip` gateways after the current one.
    pub(crate) fn afresh(&self, skip: usize) -> Self {
        let first = (self.current.load(Relaxed) + skip) % self.endpoints.len();
        Self::lazy(self.endpoints.clone(), self.authorization.clone(), first)
    }

    fn lazy(endpoints: Vec<Endpoint>, authorization: HeaderValue, first: usize) -> Self {
        let channels = endpoints.iter().map(connection::on_first_use).collect();
        Self { channels, endpoints, current: first.into(), authorization }
    }

    pub(crate) fn link(self: Arc<Self>) -> Link {
        Link::new(service_fn(move |request| self.clone().send(request)))
    }

    async fn send(
        self: Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, tonic::transport::Error> {
        request.headers_mut().insert(AUTHORIZATION, self.authorization.clone());
        let index = self.current.load(Relaxed);
        let reply = self.channels[index].clone().oneshot(request).await;
        if reply.as_ref().map_or(true, is_unavailable) {
            // Many calls see one failure, and only the first moves on.
            let next = (index + 1) % self.channels.len();
            let _ = self.current.compare_exchange(index, next, Relaxed, Relaxed);
        }
        reply
    }
}

/// The gateway is stopping or cut off from its cluster, or a proxy has lost it.
fn is_unavailable(reply: &Response<Body>) -> bool {
    let code = reply.headers().get(Status::GRPC_STATUS).map(|it| Code::from_bytes(it.as_bytes()));
    code == Some(Code::Unavailable) || reply.status().is_server_error()
}

fn bearer(api_key: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {api_key}"))
        .map_err(|_| Error::Settings("the API key holds a control character".into()))?;
    value.set_sensitive(true);
    Ok(value)
}
