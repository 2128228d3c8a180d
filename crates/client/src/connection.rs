//! How one gateway is dialled: its URL, TLS, windows and pings.

use std::{fs, io, path::Path, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use http::Uri;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    time::{Instant, timeout},
};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tower::{service_fn, util::ServiceFn};

use crate::{Error, Result};

const STREAM_WINDOW: u32 = 4 << 20;
/// Far above a stream's, so that output nobody is reading holds up no other call.
const CONNECTION_WINDOW: u32 = 1 << 30;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Calls that queued behind a connection that timed out fail with it, and do not each try again.
const SILENCE_REMEMBERED: Duration = Duration::from_secs(1);
/// Pings find a dead connection under a command that prints nothing.
const PING_PERIOD: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// Its error is the innermost cause.
pub(crate) async fn now(endpoint: &Endpoint) -> Result<Channel, String> {
    endpoint.connect_with_connector(connector()).await.map_err(|error| root_cause(&error))
}

pub(crate) fn on_first_use(endpoint: &Endpoint) -> Channel {
    endpoint.connect_with_connector_lazy(connector())
}

pub(crate) fn endpoint(url: &str, ca_file: Option<&Path>) -> Result<Endpoint> {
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
