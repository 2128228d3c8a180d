//! Finds the server name in a client's first message: a TLS hello, or an HTTP request's head.

use rustls::server::Acceptor;

use crate::rules::{Claim, Domain};

/// A longer first message hides its name.
pub const MAX_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 128;

/// What the start of a stream claims, or `None` while that takes more bytes to tell.
pub fn read_claim(start: &[u8]) -> Option<Claim> {
    let claim = match start {
        [] | [0x14..=0x17] => None,
        // Any kind of TLS record, since some servers skip an alert that comes before the hello.
        [0x14..=0x17, 3, ..] => server_name(start),
        _ => host_header(start),
    };
    claim.or((start.len() >= MAX_BYTES).then_some(Claim::Hidden))
}

fn server_name(mut start: &[u8]) -> Option<Claim> {
    let mut acceptor = Acceptor::default();
    while !start.is_empty() {
        match acceptor.read_tls(&mut start).ok().and_then(|_| acceptor.accept().ok()) {
            Some(None) => {}
            Some(Some(hello)) => return Some(named(hello.client_hello().server_name())),
            None => return Some(Claim::Hidden),
        }
    }
    None
}

fn host_header(start: &[u8]) -> Option<Claim> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let mut lenient = httparse::ParserConfig::default();
    lenient.allow_multiple_spaces_in_request_line_delimiters(true);
    match lenient.parse_request(&mut request, start) {
        Ok(httparse::Status::Partial) => return None,
        Ok(httparse::Status::Complete(_)) => {}
        Err(_) if request.version.is_some() => return Some(Claim::Hidden),
        Err(_) => return Some(Claim::None),
    }
    let mut hosts = request.headers.iter().filter(|h| h.name.eq_ignore_ascii_case("host"));
    Some(match (hosts.next().map(|host| str::from_utf8(host.value)), hosts.next()) {
        (None, _) => Claim::None,
        (Some(Ok(authority)), None) => named(authority.split(':').next()),
        _ => Claim::Hidden,
    })
}

fn named(host: Option<&str>) -> Claim {
    match host.filter(|host| host.parse::<std::net::Ipv4Addr>().is_err()) {
        Some(host) => Domain::parse(host).map_or(Claim::Hidden, Claim::Name),
        None => Claim::None,
    }
}
