//! envd's one port, open to the host alone.

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use coppice_proto::{
    CHUNK_BYTES,
    guest::{ENVD_PORT, GUEST_ADDRESS, HOST_ADDRESS, READY_LINE},
    internal::envd_server::EnvdServer,
    v1::{
        commands_server::CommandsServer, files_server::FilesServer, monitor_server::MonitorServer,
        ports_server::PortsServer,
    },
};
use futures::Stream;
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::Server;

use crate::{
    commands::CommandService, control::ControlService, errors::Explain, files::FileService,
    identity::CurrentIdentity, init::Machine, log::Log, metrics::Metrics, monitor::MonitorService,
    ports::PortService,
};

const STREAM_WINDOW: u32 = 512 << 10;
/// Far more than a stream's, so that uploads which nobody reads do not block other calls.
const CONNECTION_WINDOW: u32 = 64 << 20;
const MAX_STREAMS: u32 = 4096;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

/// What the services share.
#[derive(Default)]
pub struct Guest {
    pub identity: CurrentIdentity,
    pub log: Log,
    pub metrics: Metrics,
}

pub async fn serve(machine: Machine) -> io::Result<()> {
    let guest = Arc::new(Guest::default());
    let commands = if machine.builder { None } else { Some(CommandService::new(guest.clone())?) };
    let files = (!machine.builder).then(|| FileService::new(guest.clone()));
    let control = ControlService::new(machine, guest.clone(), commands.clone());
    let router = server()
        .add_service(EnvdServer::new(control))
        .add_optional_service(commands.map(CommandsServer::new))
        .add_optional_service(files.map(FilesServer::new))
        .add_service(PortsServer::new(PortService))
        .add_service(MonitorServer::new(MonitorService(guest)));
    let listener = TcpListener::bind((GUEST_ADDRESS, ENVD_PORT)).await.doing("listening")?;
    println!("{READY_LINE}");
    // Only root can send from the host's address, and replies to it leave the guest.
    let host = only_from(HOST_ADDRESS.into(), listener);
    router.serve_with_incoming(host).await.map_err(io::Error::other)
}

pub async fn serve_commands(listener: std::net::TcpListener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let own = listener.local_addr()?.ip();
    let router = server().add_service(CommandsServer::new(CommandService::new(Arc::default())?));
    let callers = only_from(own, TcpListener::from_std(listener)?);
    router.serve_with_incoming(callers).await.map_err(io::Error::other)
}

fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(CHUNK_BYTES as u32)
        .max_concurrent_streams(MAX_STREAMS)
        .http2_max_pending_accept_reset_streams(Some(MAX_STREAMS as usize))
}

fn only_from(caller: IpAddr, listener: TcpListener) -> impl Stream<Item = io::Result<TcpStream>> {
    async_stream::stream! {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    // Without lingering no closed connection stays to collide with a new one.
                    let tuned = stream.set_zero_linger().and(stream.set_nodelay(true));
                    if peer.ip() == caller && tuned.is_ok() {
                        yield Ok(stream);
                    }
                }
                // Out of memory or descriptors: leave the CPU to whatever may free some.
                Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
            }
        }
    }
}
