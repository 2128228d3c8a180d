//! Stands between a client and its etcd, to break their connections in chosen ways.

use std::sync::Arc;

use coppice_test_servers::Etcd;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    sync::{Notify, watch},
};
use tokio_util::sync::CancellationToken;

/// A request that holds these bytes sets a trap off.
pub const BAIT: &str = "the bait";

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Open,
    Cut,
    /// The bait reaches etcd. Its answer is lost, and then the relay is cut.
    LoseAnswer,
    /// The relay is cut, and the bait reaches etcd only at `deliver`.
    DelayRequest,
}

pub struct Relay {
    pub url: String,
    mode: watch::Sender<Mode>,
    delivery: Arc<Notify>,
    delivered: CancellationToken,
}

impl Relay {
    pub async fn to(etcd: &Etcd) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (delivery, delivered) = Default::default();
        let relay =
            Arc::new(Self { url, mode: watch::Sender::new(Mode::Open), delivery, delivered });
        let (serving, target) = (relay.clone(), etcd.url().replace("http://", ""));
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(&target).await.unwrap();
                tokio::spawn(serving.clone().carry(client, server));
            }
        });
        relay
    }

    pub fn set(&self, mode: Mode) {
        self.mode.send_replace(mode);
    }

    pub async fn is_cut(&self) {
        self.mode.subscribe().wait_for(|&mode| mode == Mode::Cut).await.unwrap();
    }

    /// Returns once etcd has answered the delayed request.
    pub async fn deliver(&self) {
        self.delivery.notify_one();
        self.delivered.cancelled().await;
    }

    async fn carry(self: Arc<Self>, mut client: TcpStream, mut server: TcpStream) {
        let Some((trap, bait)) = self.until_bait(&mut client, &mut server).await else { return };
        if trap == Mode::DelayRequest {
            self.set(Mode::Cut);
            drop(client);
            self.delivery.notified().await;
        }
        server.write_all(&bait).await.unwrap();
        // etcd has answered once the line goes quiet.
        let mut ignored = [0; 4096];
        let quiet = std::time::Duration::from_millis(500);
        while let Ok(Ok(1..)) = tokio::time::timeout(quiet, server.read(&mut ignored)).await {}
        match trap {
            Mode::LoseAnswer => self.set(Mode::Cut),
            _ => self.delivered.cancel(),
        }
    }

    async fn until_bait(
        &self,
        client: &mut TcpStream,
        server: &mut TcpStream,
    ) -> Option<(Mode, Vec<u8>)> {
        client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
        let ((mut asked, mut answered), (mut answers, mut asks)) = (client.split(), server.split());
        let requests = async {
            let mut buffer = vec![0; 64 << 10];
            loop {
                let length = asked.read(&mut buffer).await.ok().filter(|&length| length > 0)?;
                let (bytes, mode) = (&buffer[..length], *self.mode.borrow());
                if mode != Mode::Open && bytes.windows(BAIT.len()).any(|it| it == BAIT.as_bytes()) {
                    return Some((mode, bytes.to_vec()));
                }
                asks.write_all(bytes).await.ok()?;
            }
        };
        tokio::select! {
            biased;
            () = self.is_cut() => None,
            bait = requests => bait,
            _ = copy(&mut answers, &mut answered) => None,
        }
    }
}
