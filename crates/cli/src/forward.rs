//! `port-forward`.

use std::net::IpAddr;

use anyhow::{Context, Result};
use clap::Args;
use coppice_client::{Client, Error, Reason, Sandbox};
use futures::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use serde_json::json;
use tokio::net::TcpListener;

use crate::output::Format;

/// For each port. Further ones wait to be accepted.
const CONNECTIONS_AT_ONCE: usize = 512;

#[derive(Args)]
pub struct Forward {
    sandbox: String,
    /// :GUEST or 0:GUEST takes a free local port
    #[arg(required = true, value_name = "[LOCAL:]GUEST", value_parser = ports)]
    ports: Vec<(u16, u16)>,
    /// Where to listen. Whoever reaches it needs no key
    #[arg(long, default_value = "127.0.0.1")]
    address: IpAddr,
}

impl Forward {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let (sandbox, mut served) = (client.sandbox(self.sandbox), Vec::new());
        sandbox.info().await?;
        for (local, port) in self.ports {
            let listener = TcpListener::bind((self.address, local)).await;
            let listener = listener.with_context(|| format!("cannot listen on port {local}"))?;
            let address = listener.local_addr()?;
            let line = format_args!("{address} -> {port}");
            format.either(json!({ "address": address.to_string(), "port": port }), line)?;
            served.push(serve(listener, &sandbox, port, format));
        }
        try_join_all(served).await.map(drop)
    }
}

/// Until the sandbox is gone.
async fn serve(listener: TcpListener, sandbox: &Sandbox, port: u16, format: Format) -> Result<()> {
    let mut open = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if open.len() < CONNECTIONS_AT_ONCE => {
                let connection = match accepted.context("accepting a connection") {
                    Ok((connection, _)) => connection,
                    // Out of descriptors, most likely, until a connection ends.
                    Err(error) if !open.is_empty() => {
                        format.failure(&error);
                        open.next().await;
                        continue;
                    }
                    Err(error) => return Err(error),
                };
                open.push(async move {
                    connection.set_nodelay(true)?;
                    sandbox.tunnel(port).await?.join(connection).await
                });
            }
            Some(ended) = open.next() => match ended {
                // A local program may hang up as it likes.
                Ok(()) | Err(Error::Io(_)) => {}
                Err(error) => match error.reason() {
                    Some(Reason::SandboxNotFound | Reason::SandboxEnded) => return Err(error.into()),
                    _ => format.failure(&error.into()),
                },
            },
        }
    }
}

fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, guest) = text.split_once(':').unwrap_or((text, text));
    let local = if local.is_empty() { Some(0) } else { local.parse().ok() };
    local.zip(guest.parse().ok().filter(|port| *port > 0)).ok_or("expected PORT or LOCAL:GUEST")
}
