use std::{fmt, time::Duration};

use coppice_proto::{
    Link,
    v1::{
        admin_client::AdminClient, commands_client::CommandsClient, files_client::FilesClient,
        monitor_client::MonitorClient, ports_client::PortsClient,
        sandboxes_client::SandboxesClient, snapshots_client::SnapshotsClient,
        templates_client::TemplatesClient,
    },
};
use http::{HeaderValue, Request, header::AUTHORIZATION};
use tonic::{Status, body::Body, transport::Endpoint};
use tower::ServiceExt;

use crate::{Error, Result, Settings};

const STREAM_WINDOW: u32 = 4 << 20;
/// Far above a stream's, so that output nobody is reading holds up no other call.
const CONNECTION_WINDOW: u32 = 1 << 30;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Pings find a dead connection under a command that prints nothing.
const PING_PERIOD: Duration = Duration::from_secs(30);
/// A full page of sandboxes with their labels can pass gRPC's default of 4 MiB.
const LARGEST_LISTING: usize = 64 << 20;

/// One HTTP/2 connection, shared by clones and made again when it is lost.
#[derive(Clone)]
pub struct Client {
    link: Link,
}

impl Client {
    pub async fn connect(url: &str, api_key: &str) -> Result<Self> {
        let authorization = bearer(api_key)?;
        let channel = endpoint(url)?
            .tcp_nodelay(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_PERIOD)
            .keep_alive_timeout(PING_PERIOD)
            .connect()
            .await
            .map_err(|error| match Status::from_error(error.into()).into() {
                Error::Unreachable(cause) | Error::Interrupted(cause) => {
                    Error::Unreachable(format!("{url}: {cause}"))
                }
                other => other,
            })?;
        let link = Link::new(channel.map_request(move |mut request: Request<Body>| {
            request.headers_mut().insert(AUTHORIZATION, authorization.clone());
            request
        }));
        Ok(Self { link })
    }

    /// Connects as [`Settings::from_env`] says.
    pub async fn from_env() -> Result<Self> {
        let settings = Settings::from_env()?;
        Self::connect(&settings.url, &settings.api_key).await
    }

    /// The generated clients, on this connection and with this key.
    pub fn raw(&self) -> Raw {
        Raw(self.link.clone())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Client")
    }
}

/// Their `Status` errors convert to [`Error`] with `?`.
#[derive(Clone, Debug)]
pub struct Raw(Link);

impl Raw {
    /// For services outside `coppice.v1`, such as health and reflection.
    pub fn link(self) -> Link {
        self.0
    }

    pub fn admin(self) -> AdminClient<Link> {
        AdminClient::new(self.0)
    }

    pub fn commands(self) -> CommandsClient<Link> {
        CommandsClient::new(self.0)
    }

    pub fn files(self) -> FilesClient<Link> {
        FilesClient::new(self.0)
    }

    pub fn monitor(self) -> MonitorClient<Link> {
        MonitorClient::new(self.0)
    }

    pub fn ports(self) -> PortsClient<Link> {
        PortsClient::new(self.0)
    }

    pub fn sandboxes(self) -> SandboxesClient<Link> {
        SandboxesClient::new(self.0).max_decoding_message_size(LARGEST_LISTING)
    }

    pub fn snapshots(self) -> SnapshotsClient<Link> {
        SnapshotsClient::new(self.0)
    }

    pub fn templates(self) -> TemplatesClient<Link> {
        TemplatesClient::new(self.0).max_decoding_message_size(LARGEST_LISTING)
    }
}

fn endpoint(url: &str) -> Result<Endpoint> {
    let parsed = Endpoint::from_shared(url.to_owned()).ok();
    parsed.filter(|endpoint| endpoint.uri().scheme_str() == Some("http")).ok_or_else(|| {
        Error::Settings(format!("the server's URL must look like http://HOST:PORT, not {url:?}"))
    })
}

fn bearer(api_key: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {api_key}"))
        .map_err(|_| Error::Settings("the API key holds a control character".into()))?;
    value.set_sensitive(true);
    Ok(value)
}
