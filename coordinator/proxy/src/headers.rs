//! What is taken out of a message on its way through, and what is added (RFC 9110 section 7.6, RFC 7239).

use std::{borrow::Cow, net::IpAddr};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::{
    HeaderMap, Request, Version,
    header::{self, HeaderName, HeaderValue},
    http::request::Parts,
};
use sha2::{Digest, Sha256};

const OWN_COOKIES: [&[u8]; 2] = [b"berth_", b"__Host-berth_"];
/// Without `allow-same-origin`, a page's scripts are nobody to the API.
const SANDBOX: &str = "sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads";
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const FORWARDED_PREFIX: HeaderName = HeaderName::from_static("x-forwarded-prefix");

/// The caller's end of one connection.
pub struct Peer {
    pub(crate) address: IpAddr,
    pub is_tls: bool,
    forwarded_for: HeaderValue,
    forwarded: String,
}

impl Peer {
    pub(crate) fn new(address: IpAddr, is_tls: bool) -> Self {
        let (address, scheme) = (address.to_canonical(), if is_tls { "https" } else { "http" });
        let node = if address.is_ipv6() { format!("\"[{address}]\"") } else { address.to_string() };
        let forwarded_for = address.to_string().parse().unwrap_or(HeaderValue::from_static("unknown"));
        Self { address, is_tls, forwarded_for, forwarded: format!("for={node};proto={scheme};host=\"") }
    }
}

/// In lower case, with no port.
pub fn host_name<B>(request: &Request<B>) -> Cow<'_, str> {
    let given = request.uri().host().or_else(|| request.headers().get(header::HOST)?.to_str().ok()?.split(':').next());
    let name = given.unwrap_or_default().trim_end_matches('.');
    if name.bytes().any(|byte| byte.is_ascii_uppercase()) { name.to_ascii_lowercase().into() } else { name.into() }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    Bearer,
    Basic,
}

pub fn token_hash(headers: &HeaderMap) -> Option<(Scheme, String)> {
    let (scheme, value) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some((Scheme::Bearer, hex::encode(Sha256::digest(value.trim()))));
    }
    let login = BASE64_STANDARD.decode(value.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some((Scheme::Basic, hex::encode(Sha256::digest(login.splitn(2, |byte| *byte == b':').nth(1)?))))
}

fn items(headers: &HeaderMap, name: HeaderName, separator: u8) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(move |value| value.as_bytes().split(move |byte| *byte == separator)).map(<[u8]>::trim_ascii)
}

/// One pass, which for most messages finds one name or none.
fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let is_listed = |name: &HeaderName| {
        matches!(
            name.as_str(),
            "connection"
                | "keep-alive"
                | "proxy-connection"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "te"
                | "transfer-encoding"
                | "upgrade"
        )
    };
    let named = items(headers, header::CONNECTION, b',').filter(|name| !name.eq_ignore_ascii_case(b"keep-alive"));
    let doomed = headers
        .keys()
        .filter(|name| is_listed(name))
        .cloned()
        .chain(named.filter_map(|name| HeaderName::from_bytes(name).ok()));
    for name in doomed.collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// The protocol that an HTTP/1.1 message switches to. After `h2c` the proxy could no longer see the requests.
pub fn upgrade(headers: &HeaderMap) -> Option<HeaderValue> {
    let protocol = headers
        .get(header::UPGRADE)
        .filter(|protocol| !protocol.as_bytes().to_ascii_lowercase().windows(3).any(|part| part == b"h2c"))?;
    items(headers, header::CONNECTION, b',').any(|item| item.eq_ignore_ascii_case(b"upgrade")).then(|| protocol.clone())
}

fn keep_only_upgrade(headers: &mut HeaderMap, protocol: Option<HeaderValue>) {
    remove_hop_by_hop(headers);
    if let Some(protocol) = protocol {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

/// As one line, since many servers read only the first.
fn append(headers: &mut HeaderMap, name: HeaderName, value: HeaderValue) {
    match headers.entry(name) {
        header::Entry::Vacant(entry) => drop(entry.insert(value)),
        header::Entry::Occupied(mut entry) => {
            let parts: Vec<_> = entry.iter().chain([&value]).map(HeaderValue::as_bytes).collect();
            entry.insert(HeaderValue::from_bytes(&parts.join(&b", "[..])).unwrap_or(value));
        }
    }
}

pub fn prepare_request(parts: &mut Parts, peer: &Peer, protocol: Option<HeaderValue>, stripped: Option<&str>) {
    let (headers, named) =
        (&mut parts.headers, parts.uri.authority().and_then(|authority| authority.as_str().parse().ok()));
    let host = named
        .or_else(|| headers.get(header::HOST).cloned())
        .filter(|host| !host.as_bytes().iter().any(|byte| b"\"\\".contains(byte)));
    let host = host.unwrap_or(HeaderValue::from_static("localhost"));
    keep_only_upgrade(headers, protocol);
    // The proxy has answered it.
    headers.remove(header::EXPECT);
    if headers.contains_key(header::COOKIE) {
        let others: Vec<_> = items(headers, header::COOKIE, b';').filter(|cookie| !has_own_name(cookie)).collect();
        let others = HeaderValue::from_bytes(&others.join(&b"; "[..])).ok().filter(|others| !others.is_empty());
        headers.remove(header::COOKIE);
        headers.extend(others.map(|others| (header::COOKIE, others)));
    }
    headers.reserve(7);
    let via = match parts.version {
        Version::HTTP_2 => "2 berth",
        Version::HTTP_10 => "1.0 berth",
        _ => "1.1 berth",
    };
    append(headers, header::VIA, HeaderValue::from_static(via));
    append(headers, FORWARDED_FOR, peer.forwarded_for.clone());
    if let Ok(forwarded) = HeaderValue::try_from([peer.forwarded.as_bytes(), host.as_bytes(), b"\""].concat()) {
        append(headers, header::FORWARDED, forwarded);
    }
    headers.insert(FORWARDED_PROTO, HeaderValue::from_static(if peer.is_tls { "https" } else { "http" }));
    headers.insert(FORWARDED_HOST, host.clone());
    headers.insert(header::HOST, host);
    match stripped.and_then(|prefix| prefix.parse().ok()) {
        Some(prefix) => headers.insert(FORWARDED_PREFIX, prefix),
        None => headers.remove(FORWARDED_PREFIX),
    };
}

fn has_own_name(cookie: &[u8]) -> bool {
    OWN_COOKIES.iter().any(|start| cookie.starts_with(start))
}

/// A browser takes the name of a cookie that has none from its value.
fn is_own_cookie(cookie: &HeaderValue) -> bool {
    let bytes = cookie.as_bytes().trim_ascii_start();
    has_own_name(bytes.strip_prefix(b"=").unwrap_or(bytes).trim_ascii_start())
}

pub fn prepare_response(
    headers: &mut HeaderMap,
    protocol: Option<HeaderValue>,
    stripped: Option<&str>,
    shares_origin: bool,
) {
    keep_only_upgrade(headers, protocol);
    append(headers, header::VIA, HeaderValue::from_static("1.1 berth"));
    if headers.get_all(header::SET_COOKIE).iter().any(is_own_cookie) {
        let others: Vec<_> =
            headers.get_all(header::SET_COOKIE).iter().filter(|cookie| !is_own_cookie(cookie)).cloned().collect();
        headers.remove(header::SET_COOKIE);
        headers.extend(others.into_iter().map(|cookie| (header::SET_COOKIE, cookie)));
    }
    if let Some((prefix, path)) =
        stripped.zip(headers.get(header::LOCATION).and_then(|location| location.to_str().ok()))
        && path.starts_with('/')
        && !path.starts_with("//")
        && !path.starts_with(prefix)
        && let Ok(location) = format!("{prefix}{path}").parse()
    {
        headers.insert(header::LOCATION, location);
    }
    if shares_origin {
        // Each of these would hold for the whole origin.
        for name in ["service-worker-allowed", "clear-site-data", "strict-transport-security", "alt-svc"] {
            headers.remove(name);
        }
        headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(SANDBOX));
    }
}
