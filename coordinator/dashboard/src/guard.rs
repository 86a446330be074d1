//! What keeps other pages, those of services above all, from reading the dashboard or acting in it.

use axum::{
    http::{
        HeaderValue,
        header::{COOKIE, HOST, ORIGIN},
        request::Parts,
    },
    response::Response,
};
use berth_protocol::{secret::Secret, session::Cookie};

use crate::OverTls;

/// Services share this origin under `/proxy/`, so `'self'` would allow their scripts.
pub fn content_policy(nonce: &str) -> String {
    format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )
}

pub async fn protect(mut response: Response) -> Response {
    let defaults = [
        ("content-security-policy", "default-src 'none'; frame-ancestors 'none'"),
        ("cache-control", "no-store"),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "same-origin"),
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
    ];
    for (name, value) in defaults {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

pub fn header<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    request.headers.get(name)?.to_str().ok()
}

fn authority(request: &Parts) -> &str {
    request.uri.authority().map(|authority| authority.as_str()).or(header(request, HOST.as_str())).unwrap_or_default()
}

/// A sandboxed page is cross-site, and its origin is `null`. Browsers send `Sec-Fetch-Site` only over TLS and to loopback.
pub fn is_from_own_page(request: &Parts) -> bool {
    match header(request, "sec-fetch-site") {
        Some(site) => site == "same-origin",
        None => header(request, ORIGIN.as_str())
            .and_then(|origin| origin.split_once("://"))
            .is_some_and(|(_, from)| from == authority(request)),
    }
}

/// Where a browser keeps this coordinator's session.
pub struct Jar {
    name: String,
    is_secure: bool,
}

impl Jar {
    /// The port tells apart the coordinators of one machine. With the prefix, no service on a subdomain can set it.
    pub fn of(request: &Parts) -> Self {
        let is_secure = matches!(request.extensions.get(), Some(OverTls(true)))
            || header(request, "x-forwarded-proto") == Some("https");
        let port = authority(request).rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
        Self {
            name: format!("{}berth_session_{}", if is_secure { "__Host-" } else { "" }, port.unwrap_or(0)),
            is_secure,
        }
    }

    /// With two, one has been planted, and neither counts.
    pub fn read(&self, request: &Parts) -> Option<Cookie> {
        let cookies =
            request.headers.get_all(COOKIE).into_iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
        let mut own = cookies
            .filter_map(|cookie| str::from_utf8(cookie).ok()?.trim().strip_prefix(&self.name)?.strip_prefix('='));
        own.next().filter(|_| own.next().is_none()).map(|value| Cookie(Secret(value.into())))
    }

    /// The value of a `Set-Cookie`. `Lax` lets a link from a chat arrive signed in.
    pub fn set(&self, value: &str, seconds: u64) -> String {
        format!(
            "{}={value}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{}",
            self.name,
            if self.is_secure { "; Secure" } else { "" }
        )
    }
}

/// Where to go after signing in: a page of the dashboard, and nowhere else.
pub fn own_path(wanted: &str) -> &str {
    let first = wanted.strip_prefix('/').and_then(|rest| rest.split(['/', '?']).next());
    let is_a_page = first
        .is_some_and(|first| first == "hosts" || crate::page::SECTIONS.iter().any(|(path, _)| path[1..] == *first));
    let climbs = wanted.starts_with("//") || wanted.contains("/.") || wanted.to_ascii_lowercase().contains("/%2e");
    if is_a_page && !climbs && wanted.chars().all(|c| c.is_ascii_graphic() && c != '\\') { wanted } else { "/" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(headers: &[(&str, &str)]) -> Parts {
        let builder = headers
            .iter()
            .fold(axum::http::Request::builder(), |builder, (name, value)| builder.header(*name, value.as_bytes()));
        builder.header("host", "gpu.lab:3000").body(()).unwrap().into_parts().0
    }

    #[test]
    fn only_the_dashboards_own_pages_pass() {
        let passes = |name, value| is_from_own_page(&request(&[(name, value)]));
        assert!(passes("sec-fetch-site", "same-origin") && passes("origin", "http://gpu.lab:3000"));
        assert!(
            !passes("sec-fetch-site", "same-site")
                && !passes("origin", "http://gpu.lab:8888")
                && !passes("origin", "null")
        );
        assert!(!is_from_own_page(&request(&[])));
    }

    #[test]
    fn a_cookie_is_bound_to_its_port_and_to_tls_and_counts_only_alone() {
        let read = |headers: &[_]| Jar::of(&request(headers)).read(&request(headers)).map(|cookie| cookie.0.0);
        assert_eq!(read(&[("cookie", "berth_session_30001=x; é=é; berth_session_3000=a")]).unwrap(), "a");
        assert_eq!(read(&[("cookie", "berth_session_3000=a; berth_session_3000=b")]), None);
        let secure = Jar::of(&request(&[("x-forwarded-proto", "https")])).set("a", 5);
        assert_eq!(secure, "__Host-berth_session_3000=a; Path=/; Max-Age=5; HttpOnly; SameSite=Lax; Secure");
    }

    #[test]
    fn a_sign_in_leads_nowhere_else() {
        assert_eq!(own_path("/runs/main/a.b?job=1"), "/runs/main/a.b?job=1");
        for path in [
            "//evil",
            "/\\evil",
            "https://evil",
            "/proxy/services/a/b/",
            "/runs/../proxy/",
            "/runs/%2E%2e/proxy/",
            "/\t/evil",
            "",
        ] {
            assert_eq!(own_path(path), "/", "{path}");
        }
    }
}
