//! Calls to envd with nothing in between.

use std::{future::ready, io, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use coppice_proto::{
    internal::{GuestDefaults, HandshakeRequest, envd_client::EnvdClient},
    time,
    v1::{ExecRequest, command_event::Event, commands_client::CommandsClient},
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};
use tonic::transport::{Channel, Endpoint};

use crate::workload::Shell;

/// A guest in the rig sometimes hangs.
const PATIENCE: Duration = Duration::from_secs(300);
const SILENT: &str = "envd did not answer";

pub struct Envd(Channel);

impl Envd {
    pub async fn over(connecting: impl Future<Output = Result<TcpStream>>) -> Result<Self> {
        let stream = timeout(PATIENCE, connecting).await.context(SILENT)??;
        // A lingering socket would keep the namespace alive after its guest.
        stream.set_zero_linger()?;
        let mut stream = Some(TokioIo::new(stream));
        let once = tower::service_fn(move |_| {
            ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
        });
        Ok(Self(Endpoint::from_static("http://envd").connect_with_connector(once).await?))
    }

    /// Makes commands run as they do in `base`. It also resets envd's other connections.
    pub async fn handshake(&self) -> Result<()> {
        let request = HandshakeRequest {
            now: Some(time::now()),
            entropy: rand::random::<[u8; 64]>().to_vec().into(),
            defaults: Some(GuestDefaults { user: "user".into(), ..<_>::default() }),
            ..<_>::default()
        };
        let mut envd = EnvdClient::new(self.0.clone());
        Ok(timeout(PATIENCE, envd.handshake(request)).await.context(SILENT)?.map(drop)?)
    }
}

impl Shell for Envd {
    async fn run(&self, argv: &[&str], input: Vec<u8>) -> Result<()> {
        let argv = argv.iter().map(|&word| word.into()).collect();
        let request = ExecRequest { argv, stdin: input.into(), ..<_>::default() };
        let running = async {
            let mut events = CommandsClient::new(self.0.clone()).exec(request).await?.into_inner();
            while let Some(event) = events.message().await? {
                if let Some(Event::Exit(exit)) = event.event {
                    ensure!(exit.code == 0, "a reference's command failed: {exit:?}");
                    return Ok(());
                }
            }
            bail!("a reference's command had no exit")
        };
        timeout(PATIENCE, running).await.context(SILENT)?
    }
}
