//! The servers at every address of the world. Each tells its client which address it reached.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    sync::{Arc, Mutex},
};

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpSocket, TcpStream, UdpSocket},
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::ring},
};

use super::{A, B, PRIVATE, SHARED};

/// Sends a line with its address, echoes until the client's end, and then sends `bye`.
pub const GREETER: u16 = 22;
/// Echoes datagrams, as does port 443.
pub const ECHO: u16 = 7;

pub struct Site {
    /// Served over HTTP and HTTPS, except that `/` gives the server's address.
    pub files: TempDir,
    pub certificate: String,
    tls: TlsAcceptor,
    reached: Mutex<Vec<IpAddr>>,
}

impl Site {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    pub(super) fn new() -> Arc<Self> {
        let names = ["a.test", "www.a.test", "b.test", "*.cdn.test", "mirror.test"];
        let made = rcgen::generate_simple_self_signed(names.map(String::from)).unwrap();
        let key = made.signing_key.serialize_der().try_into().unwrap();
        let config = ServerConfig::builder_with_provider(ring::default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = config.with_single_cert(vec![made.cert.der().clone()], key).unwrap();
        Arc::new(Self {
            files: TempDir::new().unwrap(),
            certificate: made.cert.pem(),
            tls: Arc::new(config).into(),
            reached: Mutex::default(),
        })
    }

    /// Whether any connection or datagram came to `address`.
    pub fn was_reached(&self, address: Ipv4Addr) -> bool {
        self.reached.lock().unwrap().contains(&address.into())
    }

    /// Listens in the thread's namespace.
    pub(super) fn listen(self: &Arc<Self>) {
        for port in [GREETER, 80, 443] {
            let (site, listener) = (self.clone(), tcp(&format!("0.0.0.0:{port}")));
            tokio::spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(site.clone().serve(stream));
                }
            });
        }
        // A socket for each address, so that replies come from the right one.
        for address in [A, B, SHARED, PRIVATE] {
            if std::net::UdpSocket::bind((address, 0)).is_ok() {
                for port in [ECHO, 443] {
                    tokio::spawn(self.clone().echo(udp(&format!("{address}:{port}"))));
                }
            }
        }
    }

    async fn echo(self: Arc<Self>, socket: UdpSocket) {
        let mut datagram = vec![0; 1 << 16];
        while let Ok((length, client)) = socket.recv_from(&mut datagram).await {
            self.reached.lock().unwrap().push(socket.local_addr().unwrap().ip());
            socket.send_to(&datagram[..length], client).await.unwrap();
        }
    }

    async fn serve(self: Arc<Self>, mut stream: TcpStream) -> io::Result<()> {
        let here = stream.local_addr()?;
        self.reached.lock().unwrap().push(here.ip());
        match here.port() {
            80 => self.http(stream, here.ip()).await,
            443 => self.http(self.tls.accept(stream).await?, here.ip()).await,
            _ => {
                stream.set_nodelay(true)?;
                stream.write_all(format!("{}\n", here.ip()).as_bytes()).await?;
                let (from, mut to) = stream.split();
                tokio::io::copy_buf(&mut BufReader::with_capacity(1 << 16, from), &mut to).await?;
                to.write_all(b"bye").await
            }
        }
    }

    async fn http(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        here: IpAddr,
    ) -> io::Result<()> {
        let (mut stream, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        let path = head.split([' ', '?']).nth(1).unwrap_or("/");
        let index = if path.ends_with('/') { "index.html" } else { "" };
        let (status, body) =
            match std::fs::read(format!("{}{path}{index}", self.files.path().display())) {
                _ if path == "/" => (200, here.to_string().into()),
                Ok(file) => (200, file),
                Err(_) => (404, Vec::new()),
            };
        let head = format!(
            "HTTP/1.1 {status} -\r\nContent-Type: text/html\r\nContent-Length: {}\r\n\
             Connection: close\r\n\r\n",
            body.len()
        );
        stream.write_all(&[head.as_bytes(), &body].concat()).await?;
        stream.shutdown().await
    }
}

pub fn tcp(address: &str) -> TcpListener {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(address.parse().unwrap()).unwrap();
    socket.listen(1024).unwrap()
}

pub(super) fn udp(address: &str) -> UdpSocket {
    let socket = std::net::UdpSocket::bind(address).unwrap();
    socket.set_nonblocking(true).unwrap();
    UdpSocket::from_std(socket).unwrap()
}
