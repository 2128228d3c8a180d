//! Tells from a request's host and headers whom it is for.

use axum::extract::Request;

use crate::{
    error::{HttpError, Result},
    wire,
};

pub const SANDBOX_ID: &str = "e2b-sandbox-id";
pub const SANDBOX_PORT: &str = "e2b-sandbox-port";
/// Where SDKs expect E2B's guest agent. The gateway answers for it and never tunnels there.
const ENVD_PORT: u16 = 49983;

#[derive(Debug, PartialEq)]
pub enum Route {
    Control,
    Envd {
        id: String,
    },
    /// A signed URL made under `E2B_SANDBOX_URL`, in which nothing names the sandbox.
    SignedFile,
    Port {
        id: String,
        port: u16,
    },
}

impl Route {
    pub fn of(request: &Request, domain: &str) -> Result<Self> {
        let host = wire::host(request).to_ascii_lowercase();
        if let Some((port, id)) = sandbox_in_host(&host, domain) {
            return Self::sandbox(id, Some(port));
        }
        let headers = request.headers();
        match wire::header(headers, SANDBOX_ID) {
            Some(id) => Self::sandbox(id, wire::header(headers, SANDBOX_PORT)),
            None if request.uri().path() == "/files" => Ok(Self::SignedFile),
            None => Ok(Self::Control),
        }
    }

    fn sandbox(id: &str, port: Option<&str>) -> Result<Self> {
        if !(1..=64).contains(&id.len()) || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(HttpError::invalid("a sandbox id has up to 64 letters and digits"));
        }
        match port.map_or(Ok(ENVD_PORT), str::parse) {
            Ok(ENVD_PORT) => Ok(Self::Envd { id: id.into() }),
            Ok(port @ 1..) => Ok(Self::Port { id: id.into(), port }),
            _ => Err(HttpError::invalid("a sandbox port is a number from 1 to 65535")),
        }
    }
}

fn sandbox_in_host<'a>(host: &'a str, domain: &str) -> Option<(&'a str, &'a str)> {
    let name = host.split(':').next()?.trim_end_matches('.');
    let (port, id) = name.strip_suffix(domain)?.strip_suffix('.')?.split_once('-')?;
    port.bytes().all(|byte| byte.is_ascii_digit()).then_some((port, id))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn route(uri: &str, headers: &[(&str, &str)]) -> Option<Route> {
        let request = headers
            .iter()
            .fold(Request::get(uri), |request, (name, value)| request.header(*name, *value));
        Route::of(&request.body(Default::default()).unwrap(), "e2b.test").ok()
    }

    fn port(id: &str, port: u16) -> Option<Route> {
        Some(Route::Port { id: id.into(), port })
    }

    #[test]
    fn a_sandbox_in_the_host_beats_one_in_the_headers() {
        let headers = [("host", "80-Abc.E2B.test:7743"), (SANDBOX_ID, "other")];
        assert_eq!(route("/", &headers), port("abc", 80));
        assert_eq!(route("https://80-abc.e2b.test/", &[]), port("abc", 80));
        assert_eq!(route("/", &[(SANDBOX_ID, "abc"), (SANDBOX_PORT, "81")]), port("abc", 81));
    }

    #[test]
    fn other_hosts_reach_the_control_plane() {
        for host in ["api.e2b.test", "my-api.e2b.test", "80-abc.other.test", "[::1]:80", ""] {
            assert_eq!(route("/sandboxes", &[("host", host)]), Some(Route::Control), "{host}");
        }
    }

    #[test]
    fn no_spelling_of_the_agents_port_is_proxied() {
        for spelling in ["49983", "049983", "+49983"] {
            let route = route("/", &[(SANDBOX_ID, "abc"), (SANDBOX_PORT, spelling)]);
            assert_eq!(route, Some(Route::Envd { id: "abc".into() }));
        }
    }

    #[test]
    fn impossible_ids_and_ports_are_refused() {
        for (id, port) in [("abc", "0"), ("abc", "65536"), ("a@b", "80"), ("", "80")] {
            assert_eq!(route("/", &[(SANDBOX_ID, id), (SANDBOX_PORT, port)]), None);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_host_leads_only_to_the_sandbox_and_port_that_it_spells(
            host in r"(0|80|49983|65536|\+|-)?[0-9]?-?[aB1_.@:-]{0,3}\.?(e2b|E2B|xe2b)\.test(\.|\.x|:80|:|@x)?",
        ) {
            let (id, port) = match route("/", &[("host", &host)]) {
                Some(Route::Port { id, port }) => (id, port),
                Some(Route::Envd { id }) => (id, ENVD_PORT),
                _ => return Ok(()),
            };
            prop_assert!(port > 0 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()));
            let host = host.to_ascii_lowercase();
            let rest = host.trim_start_matches('0').strip_prefix(&format!("{port}-{id}.e2b.test"));
            prop_assert!(matches!(rest, Some("" | "." | ":" | ":80")), "{}", host);
        }
    }
}
