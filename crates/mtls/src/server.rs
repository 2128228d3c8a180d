//! The serving side.

use std::{convert::Infallible, io, pin::pin, sync::Arc, time::Duration};

use coppice_listener::Accepted;
use coppice_proto::{Link, Reason, Role};
use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http2::Builder, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::CertificateDer;
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tonic::{Status, body::Body};
use tower::{BoxError, ServiceExt};

use crate::{
    Identity, access,
    transport::{self, CONNECTION_WINDOW, FRAME_BYTES, HANDSHAKE_LIMIT, PING_INTERVAL, PING_LIMIT},
};

/// Connections that have shown no certificate yet. Further ones wait.
const MAX_STRANGERS: usize = 1024;
/// All of one gateway's calls to one node share a connection.
const MAX_STREAMS: u32 = 100_000;
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);

impl Identity {
    /// Serves until `shutdown`, then gives calls in flight a moment to finish.
    pub async fn serve(self, listener: TcpListener, service: Link, shutdown: impl Future) {
        let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
        let converse = |accepted: Accepted| {
            let address = accepted.address;
            let serving = self.clone().converse(accepted, service.clone());
            async move {
                match serving.await {
                    Err(error) if is_refusal(&error) => {
                        tracing::warn!(%address, %error, "a peer was refused, or refused us");
                    }
                    Err(error) => tracing::debug!(%address, %error, "a connection failed"),
                    Ok(()) => {}
                }
            }
        };
        coppice_listener::serve(listener, strangers, shutdown, converse).await;
    }

    async fn converse(self, accepted: Accepted, service: Link) -> Result<(), BoxError> {
        let Accepted { socket, slot: stranger, stop, .. } = accepted;
        transport::tune(&socket)?;
        let acceptor = TlsAcceptor::from(self.current().server.clone());
        let stream = timeout(HANDSHAKE_LIMIT, acceptor.accept(socket)).await??;
        drop(stranger);
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let (server, caller) = (self.role, self.current().role_of(&chain).map_err(Untrusted)?);

        let guarded = service_fn(move |request: Request<Incoming>| {
            let answer = answer(service.clone(), server, caller, request.map(Body::new));
            async { Ok::<_, Infallible>(answer.await.unwrap_or_else(Status::into_http)) }
        });
        let mut builder = Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .initial_stream_window_size(transport::stream_window(server))
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            // A burst of cancelled calls must not close the connection under everyone else's.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .max_local_error_reset_streams(None)
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_LIMIT);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), guarded));
        tokio::select! {
            outcome = &mut connection => return Ok(outcome?),
            error = self.distrusts(&chain) => return Err(error.into()),
            () = stop.cancelled() => connection.as_mut().graceful_shutdown(),
        }
        Ok(connection.await?)
    }

    /// Returns once the chain has expired, or its authority has left the bundle.
    async fn distrusts(mut self, chain: &[CertificateDer<'_>]) -> Untrusted {
        self.credentials.mark_unchanged();
        loop {
            if let Err(error) = self.current().role_of(chain) {
                return Untrusted(error);
            }
            tokio::select! {
                Ok(()) = self.credentials.changed() => {}
                () = sleep(RECHECK_INTERVAL) => {}
            }
        }
    }
}

async fn answer(
    service: Link,
    server: Role,
    caller: Role,
    request: Request<Body>,
) -> tonic::Result<Response<Body>> {
    let path = request.uri().path();
    if !access::allows(caller, server, path) {
        let refusal =
            format!("a {} may not call {path:.128} on a {}", caller.name(), server.name());
        tracing::warn!("{refusal}");
        return Err(Reason::Forbidden.error(refusal));
    }
    service.oneshot(request).await
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Untrusted(BoxError);

fn is_refusal(error: &BoxError) -> bool {
    let inner = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    error.is::<Untrusted>() || inner.is_some_and(|it| it.is::<rustls::Error>())
}
