//! Which headers cross the proxy.

use axum::extract::Request;
use coppice_proto::v1::Sandbox;
use http::{HeaderMap, HeaderValue, header};

use super::TRAFFIC_TOKEN;
use crate::{error::Result, front::Peer, route, wire};

const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

pub fn for_guest(request: &mut Request, sandbox: &Sandbox, port: u16, peer: &Peer) -> Result<()> {
    let asked_for = wire::host(request).to_owned();
    let shown =
        match sandbox.network.as_ref().and_then(|network| wire::non_empty(&network.proxy_host)) {
            Some(mask) => mask.replace("${PORT}", &port.to_string()),
            None => asked_for.clone(),
        };

    let headers = request.headers_mut();
    remove_hop_by_hop(headers, true);
    // Coppice's credentials stay outside. A guest's server may have its own use for this header.
    if wire::is_secret(wire::header(headers, wire::ACCESS_TOKEN), &sandbox.access_token) {
        headers.remove(wire::ACCESS_TOKEN);
    }
    for name in [TRAFFIC_TOKEN, route::SANDBOX_ID, route::SANDBOX_PORT] {
        headers.remove(name);
    }

    // HTTP/2 may split cookies over several headers, and HTTP/1 may not.
    let cookies: Vec<_> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1 {
        let joined = cookies.join(&b"; "[..]).try_into().map_err(wire::unreadable)?;
        headers.insert(header::COOKIE, joined);
    }

    for (name, value) in [
        ("host", shown),
        ("x-forwarded-host", asked_for),
        ("x-forwarded-for", peer.address.to_string()),
        ("x-forwarded-proto", peer.scheme.into()),
    ] {
        headers.insert(name, value.try_into().map_err(wire::unreadable)?);
    }
    Ok(())
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap, keep_upgrade: bool) {
    let named: Vec<_> = (headers.get_all(header::CONNECTION).iter())
        .flat_map(|value| value.to_str().unwrap_or_default().split(','))
        .map(|name| name.trim().to_ascii_lowercase())
        .collect();
    let upgrading = keep_upgrade && named.iter().any(|name| name == "upgrade");
    let upgrade = headers.get(header::UPGRADE).filter(|_| upgrading).cloned();
    // A chunked body's length is in its chunks, whatever else its sender claimed.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if let Some(upgrade) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, upgrade);
    }
}
