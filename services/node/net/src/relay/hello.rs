//! Finds the server name in a client's first message: a TLS hello, or an HTTP request's head.

use rustls::server::Acceptor;

use crate::rules::{Claim, Domain};

/// A longer first message hides its name.
pub const MAX_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 128;
const MAX_METHOD_BYTES: usize = 1024;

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
        Ok(httparse::Status::Partial) => {
            let endless_word = start.len() > MAX_METHOD_BYTES && request.method.is_none();
            return (endless_word && start[0].is_ascii_graphic()).then_some(Claim::None);
        }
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;
    use crate::fuzz::{mangled, seeded};

    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    fn tls_hello(name: &'static str) -> Vec<u8> {
        let config =
            ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_root_certificates(RootCertStore::empty())
                .with_no_client_auth();
        let mut client = ClientConnection::new(config.into(), name.try_into().unwrap()).unwrap();
        let mut hello = Vec::new();
        client.write_tls(&mut hello).unwrap();
        hello
    }

    fn name(text: &str) -> Option<Claim> {
        Domain::parse(text).map(Claim::Name)
    }

    #[test]
    fn a_name_is_read_once_the_message_is_whole() {
        let request = b"GET / HTTP/1.1\r\nhOsT: A.test:8080\r\n\r\n".to_vec();
        for message in [tls_hello("a.test"), request] {
            assert!((0..message.len()).all(|length| read_claim(&message[..length]).is_none()));
            assert_eq!(read_claim(&message), name("a.test"));
        }
    }

    #[test]
    fn a_hello_in_several_records_is_read() {
        let hello = tls_hello("a.test");
        let record = |part: &[u8]| [&[0x16, 3, 1, 0, part.len() as u8], part].concat();
        let records: Vec<u8> = hello[5..].chunks(50).flat_map(record).collect();
        assert_eq!(read_claim(&records), name("a.test"));
    }

    #[test]
    fn addresses_and_other_protocols_claim_nothing() {
        let messages: [&[u8]; 6] = [
            &tls_hello("11.0.0.1"),
            b"GET / HTTP/1.1\r\nHost: 11.0.0.1:80\r\n\r\n",
            b"GET / HTTP/1.0\r\n\r\n",
            b"SSH-2.0-OpenSSH_9.2\r\n",
            b"\x16\0\0\0",
            &[b'a'; MAX_BYTES],
        ];
        for message in messages {
            assert_eq!(read_claim(message), Some(Claim::None), "{}", message.escape_ascii());
        }
    }

    #[test]
    fn an_ambiguous_or_endless_message_hides_its_name() {
        let messages: [&[u8]; 5] = [
            b"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
            b"GET / HTTP/1.1\r\nHost: a.test@b.test\r\n\r\n",
            b"GET / HTTP/1.1\r\nHost : b.test\r\n\r\n",
            b"\x16\x03\x01\0\x04\x01\0\0\0",
            &[b"GET / HTTP/1.1\r\nX: ", &[b'a'; MAX_BYTES][..]].concat(),
        ];
        for (index, message) in messages.into_iter().enumerate() {
            assert_eq!(read_claim(message), Some(Claim::Hidden), "message {index}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_mangled_hello_claims_no_name_but_a_valid_one_that_it_holds(
            message in mangled(vec![tls_hello("a.test"), b"GET / HTTP/1.1\r\nHost: a.test:80\r\n\r\n".into()]),
        ) {
            if let Some(Claim::Name(name)) = read_claim(&message) {
                let (held, text) = (message.to_ascii_lowercase(), name.as_str());
                prop_assert!(held.windows(text.len()).any(|it| it == text.as_bytes()));
                prop_assert_eq!(Domain::parse(text), Some(name));
            }
        }
    }
}
