//! What a request is called. Names come from a fixed list, so callers cannot make new series.

use http::{Request, header::CONTENT_TYPE};

include!(concat!(env!("OUT_DIR"), "/rpcs.rs"));

/// They come all the time, and would bury the traces that matter.
const HEARTBEATS: [&str; 4] =
    ["Leases.Renew", "Scheduler.Pulse", "Scheduler.RenewLease", "Scheduler.Report"];

#[derive(Clone, Copy)]
pub struct Operation {
    pub name: &'static str,
    pub tracing: Tracing,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tracing {
    Begins,
    /// Without a traced caller, an internal call is a background chore.
    OnlyContinues,
    Never,
}

impl Operation {
    pub fn of<B>(request: &Request<B>) -> Self {
        let path = request.uri().path();
        let content_type = request.headers().get(CONTENT_TYPE);
        let grpc = content_type.is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
        let (name, tracing) = match rpc_name(path) {
            _ if !grpc && path == "/health" => ("http", Tracing::Never),
            _ if !grpc => ("http", Tracing::Begins),
            Some(name) if HEARTBEATS.contains(&name) => (name, Tracing::Never),
            Some(name) if path.starts_with("/coppice.v1.") => (name, Tracing::Begins),
            Some(name) => (name, Tracing::OnlyContinues),
            None => ("other", Tracing::Never),
        };
        Self { name, tracing }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_heartbeat_is_an_rpc() {
        for name in HEARTBEATS {
            let paths = ["v1", "internal.v1"]
                .map(|package| format!("/coppice.{package}.{}", name.replace('.', "/")));
            assert!(paths.iter().any(|path| rpc_name(path) == Some(name)), "{name}");
        }
    }
}
