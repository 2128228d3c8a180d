//! Connections to the gateways. Calls go to one of them until it fails, and then to the next.

use std::{
    fs, io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use coppice_proto::Link;
use futures::{FutureExt, future::BoxFuture};
use http::{HeaderValue, Request, Response, Uri, header::AUTHORIZATION};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    time::{Instant, timeout},
};
use tonic::{
    Code, Status,
    body::Body,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};
use tower::{ServiceExt, service_fn, util::ServiceFn};

use crate::{Error, Result, Settings};

const STREAM_WINDOW: u32 = 4 << 20;
/// Far above a stream's, so that output nobody is reading holds up no other call.
const CONNECTION_WINDOW: u32 = 1 << 30;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Calls that queued behind a connection that timed out fail with it, and do not each try again.
const SILENCE_REMEMBERED: Duration = Duration::from_secs(1);
/// Pings find a dead connection under a command that prints nothing.
const PING_PERIOD: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct Gateways {
    endpoints: Vec<Endpoint>,
    channels: Vec<Channel>,
    current: AtomicUsize,
    authorization: HeaderValue,
}

impl Gateways {
    pub(crate) async fn connect(settings: &Settings) -> Result<Self> {
        let urls: Vec<_> =
            settings.url.trim().trim_end_matches(',').split(',').map(str::trim).collect();
        let endpoints = urls.iter().map(|url| endpoint(url, settings.ca_file.as_deref()));
        let mut this = Self::lazy(endpoints.collect::<Result<_>>()?, bearer(&settings.api_key)?, 0);
        let mut failures = Vec::new();
        for (index, url) in urls.into_iter().enumerate() {
            match this.endpoints[index].connect_with_connector(connector()).await {
                Ok(channel) => {
                    (this.channels[index], this.current) = (channel, index.into());
                    return Ok(this);
                }
                Err(error) => failures.push(format!("{url}: {}", root_cause(&error))),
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
        let channels = endpoints.iter().map(|it| it.connect_with_connector_lazy(connector()));
        Self { channels: channels.collect(), endpoints, current: first.into(), authorization }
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

fn endpoint(url: &str, ca_file: Option<&Path>) -> Result<Endpoint> {
    let malformed = || {
        Error::Settings(format!(
            "the server's URL must look like http://HOST:PORT or https://HOST:PORT, not {url:?}"
        ))
    };
    let endpoint = Endpoint::from_shared(url.to_owned())
        .map_err(|_| malformed())?
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .http2_keep_alive_interval(PING_PERIOD)
        .keep_alive_timeout(PING_TIMEOUT);
    match endpoint.uri().scheme_str() {
        Some("http") => Ok(endpoint),
        Some("https") => {
            let tls = trust(ca_file)?.domain_name(host(endpoint.uri())).timeout(CONNECT_TIMEOUT);
            let unusable = |error| format!("cannot use TLS with {url}: {}", root_cause(&error));
            endpoint.tls_config(tls).map_err(|error| Error::Settings(unusable(error)))
        }
        _ => Err(malformed()),
    }
}

fn trust(ca_file: Option<&Path>) -> Result<ClientTlsConfig> {
    let Some(path) = ca_file else { return Ok(ClientTlsConfig::new().with_native_roots()) };
    let unusable =
        |why| Error::Settings(format!("cannot use the CA file {}: {why}", path.display()));
    let pem = fs::read_to_string(path).map_err(|error| unusable(error.to_string()))?;
    let first = pem.find("-----BEGIN CERTIFICATE-----");
    let first = first.ok_or_else(|| unusable("it holds no PEM certificate".into()))?;
    Ok(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&pem[first..])))
}

type Connecting = BoxFuture<'static, io::Result<TokioIo<TcpStream>>>;

fn connector() -> ServiceFn<impl FnMut(Uri) -> Connecting + Send + 'static> {
    let timed_out = Arc::new(Mutex::new(None::<Instant>));
    service_fn(move |uri: Uri| {
        let timed_out = timed_out.clone();
        async move {
            if timed_out.lock().is_some_and(|at| at.elapsed() < SILENCE_REMEMBERED) {
                return Err(io::ErrorKind::TimedOut.into());
            }
            let usual_port = if uri.scheme_str() == Some("https") { 443 } else { 80 };
            let connect = TcpStream::connect((host(&uri), uri.port_u16().unwrap_or(usual_port)));
            let connected = timeout(CONNECT_TIMEOUT, connect).await;
            let stream = connected.inspect_err(|_| *timed_out.lock() = Some(Instant::now()))??;
            stream.set_nodelay(true)?;
            Ok(TokioIo::new(stream))
        }
        .boxed()
    })
}

fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

fn bearer(api_key: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {api_key}"))
        .map_err(|_| Error::Settings("the API key holds a control character".into()))?;
    value.set_sensitive(true);
    Ok(value)
}
