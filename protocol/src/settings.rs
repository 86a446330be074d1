//! The parts of `server.yml` that the coordinator takes as they are.

use std::{collections::BTreeMap, time::Duration};

use crate::{offer::Tags, secret::Secret};

const DAY: Duration = Duration::from_secs(86_400);

/// Each counts from the end of a run. With none it is kept until it is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub runs: Option<Duration>,
    pub logs: Option<Duration>,
    pub outputs: Duration,
    /// From the last submission that had it, or the end of the last run that needs it.
    pub uploads: Duration,
    pub events: Option<Duration>,
}

impl Default for Retention {
    fn default() -> Self {
        Self { runs: None, logs: None, outputs: 30 * DAY, uploads: 7 * DAY, events: Some(365 * DAY) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// To the API's port, the service proxy's included.
    pub connections: u32,
    /// These two are for each user.
    pub requests_per_second: u32,
    pub open_requests: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { connections: 32_768, requests_per_second: 200, open_requests: 1000 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Admission {
    pub webhook: Option<String>,
    /// Sent to it as a bearer token.
    pub webhook_token: Option<Secret>,
    /// Where the `notify` of those who are not admins may point: a host, `*.DOMAIN`, or `*`.
    pub notify_hosts: Vec<String>,
    /// The same for the repos of dstack's client, which the coordinator fetches. With none, the public forges.
    pub git_hosts: Option<Vec<String>>,
}

pub const PUBLIC_FORGES: [&str; 3] = ["github.com", "gitlab.com", "bitbucket.org"];

pub fn is_listed(host: &str, patterns: &[String]) -> bool {
    let host = host.to_ascii_lowercase();
    patterns.iter().any(|pattern| match pattern.strip_prefix('*') {
        Some(domain) => domain.is_empty() || domain.starts_with('.') && host.ends_with(domain),
        None => *pattern == host,
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Oidc {
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<Secret>,
    /// Whoever has an email address in one of these becomes a user.
    pub domains: Vec<String>,
    /// For a provider that sends no `email_verified`.
    pub trust_email: bool,
    pub redirect_port: u16,
    pub token_lifetime: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Storage {
    /// `s3://`, `gs://` or `az://`, with a bucket and perhaps a prefix.
    pub url: String,
    /// By object_store's names.
    pub options: BTreeMap<String, Secret>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Otlp {
    pub url: String,
    pub headers: BTreeMap<String, Secret>,
}

/// One item of `backends`.
#[derive(Clone, PartialEq, Eq)]
pub struct Backend {
    /// Its `type`, unless it has one of its own.
    pub name: String,
    pub kind: String,
    /// Where it is written, for errors.
    pub line: usize,
    pub regions: Vec<String>,
    pub tags: Tags,
    pub public_url: Option<String>,
    /// These two are in place of the provider's own.
    pub boot_timeout: Option<Duration>,
    pub settle_time: Option<Duration>,
    /// How often the provider is asked while something is under way.
    pub poll_interval: Duration,
    /// How long an offer that could not be had is passed over.
    pub retry_after: Duration,
    /// The provider's own keys, credentials among them.
    pub options: serde_json::Value,
}

impl std::fmt::Debug for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

/// How long a rented machine waits for a coordinator that it has lost, before it ends itself. One with a job waits for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patience {
    pub idle: Duration,
    /// With a result, a log or outputs that it has not sent.
    pub unsent: Duration,
}

impl Default for Patience {
    fn default() -> Self {
        Self { idle: Duration::from_secs(1800), unsent: 3 * DAY }
    }
}

/// Whether nobody on the network can read or change what is sent there.
pub fn is_private_url(url: &str) -> bool {
    let is_loopback = |rest: &str| {
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let host = authority
            .rsplit_once(':')
            .filter(|(_, port)| port.parse::<u16>().is_ok())
            .map_or(authority, |(host, _)| host);
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
    };
    url.starts_with("https://") || url.strip_prefix("http://").is_some_and(is_loopback)
}

#[cfg(test)]
mod tests {
    #[test]
    fn plain_http_is_private_only_on_loopback() {
        let private = ["https://a.example", "http://127.0.0.1:8/a", "http://[::1]", "http://localhost"];
        let open = ["http://a.example", "http://127.0.0.1.example", "http://localhost:1@a.example", "localhost"];
        assert_eq!([private, open].map(|urls| urls.map(super::is_private_url)), [[true; 4], [false; 4]]);
    }
}
