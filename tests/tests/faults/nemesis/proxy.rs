//! Stands before S3, on its machine and with its certificate.

use std::{
    future::pending,
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    thread,
};

use coppice_test_servers::free_address;
use coppice_tests::{Cluster, Party};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, sink},
    net::TcpStream,
    sync::watch,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weather {
    Fair,
    /// Every request is answered with 500 or 503.
    Errors,
    /// Replies stop part way, and the connection stays open.
    Stalls,
    /// Replies stop part way, and the connection closes.
    ShortReads,
}

pub struct Proxy {
    pub url: String,
    weather: watch::Sender<Weather>,
}

impl Proxy {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    pub fn start(cluster: &Cluster) -> Self {
        let (s3, weather) = (cluster.s3(), watch::Sender::new(Weather::Fair));
        let server = s3.url().trim_start_matches("https://").parse().expect("S3's address");
        let certificate = CertificateDer::from_pem_file(s3.directory().join("public.crt")).unwrap();
        let key = PrivateKeyDer::from_pem_file(s3.directory().join("private.key")).unwrap();
        let tls = ServerConfig::builder_with_provider(ring::default_provider().into());
        let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let tls = Arc::new(tls.with_single_cert(vec![certificate], key).unwrap()).into();
        let forecast = weather.subscribe();
        let url = cluster.machine(Party::S3).inside(|| {
            let listener = TcpListener::bind(free_address(Party::S3.ip())).expect("listening");
            let url = format!("https://{}", listener.local_addr().unwrap());
            thread::spawn(move || serve(listener, server, tls, forecast));
            url
        });
        Self { url, weather }
    }

    /// Breaks the connections that are open.
    pub fn set(&self, weather: Weather) {
        self.weather.send_replace(weather);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve(
    listener: TcpListener,
    server: SocketAddr,
    tls: TlsAcceptor,
    forecast: watch::Receiver<Weather>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let ((client, _), tls, mut forecast) =
            (listener.accept().await?, tls.clone(), forecast.clone());
        let weather = *forecast.borrow_and_update();
        tokio::spawn(async move {
            tokio::select! {
                _ = forecast.changed() => {}
                _ = refuse_or_relay(client, server, tls, weather) => {}
            }
        });
    }
}

async fn refuse_or_relay(
    mut client: TcpStream,
    server: SocketAddr,
    tls: TlsAcceptor,
    weather: Weather,
) -> io::Result<u64> {
    if weather == Weather::Errors {
        let mut client = tls.accept(client).await?;
        client.read_u8().await?;
        let status = if rand::random() { "500 Internal Server Error" } else { "503 Slow Down" };
        let reply = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
        client.write_all(reply.as_bytes()).await?;
        return copy(&mut client, &mut sink()).await;
    }
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut from_client, mut to_client), (from_server, mut to_server)) =
        (client.split(), server.split());
    // From within an upload's answer to within a piece of a layer.
    let most = if weather == Weather::Fair { u64::MAX } else { 1 << rand::random_range(11..19) };
    let replies = async {
        let copied = copy(&mut from_server.take(most), &mut to_client).await;
        if weather == Weather::Stalls { pending().await } else { copied }
    };
    tokio::select! {
        copied = copy(&mut from_client, &mut to_server) => copied,
        copied = replies => copied,
    }
}
