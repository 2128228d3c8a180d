//! The native API as a service: on a socket, or in process for the gateway's other protocols.

use std::{convert::Infallible, sync::Arc, time::Duration};

use coppice_proto::{
    Link, PUBLIC_DESCRIPTORS,
    v1::{
        admin_server::AdminServer, events_server::EventsServer, leases_server::LeasesServer,
        sandboxes_server::SandboxesServer, snapshots_server::SnapshotsServer,
        templates_server::TemplatesServer,
    },
};
use coppice_telemetry::ServerLayer;
use http::Request;
use tokio::net::TcpListener;
use tonic::{
    body::Body,
    service::Routes,
    transport::{Server, ServerTlsConfig, server::TcpIncoming},
};
use tower::{BoxError, Layer};

use crate::{Caller, Gateway, call, limits::MAX_WAIT};

/// Calls outside this package, health and reflection, need no key.
const PACKAGE: &str = "/coppice.";
/// Anybody may send those, so they get far less than a key's 4 MiB.
const KEYLESS_MESSAGE_BYTES: usize = 4096;
const STREAM_WINDOW: u32 = 1 << 20;
/// Large, so that streams which nobody reads do not starve the rest of their connection.
const CONNECTION_WINDOW: u32 = 1 << 30;
const FRAME_BYTES: u32 = 256 << 10;
const STREAMS_PER_CONNECTION: u32 = 10_000;
/// Finds clients that vanished, whose streams would otherwise stay open.
const PING_INTERVAL: Duration = Duration::from_secs(60);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

impl Gateway {
    /// The whole native API, acting as `caller`.
    pub fn api(&self, caller: Caller) -> Link {
        self.api_waiting(caller, MAX_WAIT)
    }

    /// The same, with no call waiting longer than `max_wait` for room.
    pub fn api_waiting(&self, caller: Caller, max_wait: Duration) -> Link {
        let routes = self.routes.get_or_init(|| self.routes().prepare()).clone();
        Link::new(ServerLayer.layer(tower::service_fn(move |mut request: Request<Body>| {
            request.extensions_mut().insert(caller.clone());
            call::serve(routes.clone(), request, max_wait)
        })))
    }

    /// Serves gRPC until the future is dropped. Leases age only meanwhile.
    pub async fn serve(
        self,
        listener: TcpListener,
        tls: Option<ServerTlsConfig>,
    ) -> Result<(), BoxError> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(PUBLIC_DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let (_reporter, health) = tonic_health::server::health_reporter();
        let routes = self
            .routes()
            .add_service(health.max_decoding_message_size(KEYLESS_MESSAGE_BYTES))
            .add_service(reflection().build_v1()?.max_decoding_message_size(KEYLESS_MESSAGE_BYTES))
            .add_service(
                reflection().build_v1alpha()?.max_decoding_message_size(KEYLESS_MESSAGE_BYTES),
            )
            .prepare();
        let gateway = self.clone();
        let guarded = tower::service_fn(move |mut request: Request<Body>| {
            let (gateway, routes) = (gateway.clone(), routes.clone());
            async move {
                if request.uri().path().starts_with(PACKAGE) {
                    match gateway.authenticate_bearer(request.headers()).await {
                        Ok(caller) => request.extensions_mut().insert(caller),
                        Err(refusal) => return Ok::<_, Infallible>(refusal.into_http()),
                    };
                }
                call::serve(routes, request, MAX_WAIT).await
            }
        });
        let mut server = Server::builder()
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES)
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_INTERVAL));
        if let Some(tls) = tls {
            server = server.tls_config(tls.timeout(HANDSHAKE_LIMIT))?;
        }
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        tokio::select! {
            served = server.serve_with_incoming(ServerLayer.layer(guarded), incoming) => Ok(served?),
            never = self.keep_pulsing() => match never {},
        }
    }

    fn routes(&self) -> Routes {
        let handlers = Self { routes: Arc::default(), ..self.clone() };
        let routes = Routes::new(SandboxesServer::new(handlers.clone()))
            .add_service(SnapshotsServer::new(handlers.clone()))
            .add_service(TemplatesServer::new(handlers.clone()))
            .add_service(LeasesServer::new(handlers.clone()))
            .add_service(EventsServer::new(handlers.clone()))
            .add_service(AdminServer::new(handlers.clone()));
        coppice_relay::add_to(routes, handlers)
    }
}
