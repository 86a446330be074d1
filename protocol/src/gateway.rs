//! A gateway: the service proxy on a host of a fleet, under a domain.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{secret::Secret, serving::label, spec::check_name, time::Timestamp};

pub const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GatewaySpec {
    pub name: String,
    /// Its host, which can be left out where there is only one.
    pub host: Option<String>,
    /// `*.DOMAIN` must lead to that host.
    pub domain: String,
    /// Services that name no gateway get this one. The first is the default in any case.
    #[serde(default)]
    pub default: bool,
    /// With none, every address of the host.
    #[schema(value_type = Option<String>)]
    pub listen: Option<IpAddr>,
    pub http_port: u16,
    pub https_port: u16,
    /// With none, it serves plain HTTP only.
    pub certificate: Option<Certificate>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Certificate {
    /// Both are PEM. No route gives the key back.
    Own { chain: String, key: Secret },
    /// One for each service, by HTTP-01. `authority` is the PEM of a private root by which the directory is known.
    Acme { directory: String, email: Option<String>, authority: Option<String> },
}

/// What its host says of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct GatewayReport {
    /// Of the spec that this is about.
    pub edition: String,
    pub is_listening: bool,
    pub problems: Vec<String>,
    /// When each certificate expires, by name.
    pub certificates: BTreeMap<String, Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum GatewayStatus {
    Starting,
    Running,
    Failed,
    /// It may well be serving.
    Unreachable,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct GatewayView {
    pub name: String,
    pub host: String,
    pub domain: String,
    pub default: bool,
    pub status: GatewayStatus,
    /// As `PROJECT/NAME`.
    pub services: Vec<String>,
    pub problems: Vec<String>,
    pub certificates: BTreeMap<String, Timestamp>,
}

impl GatewaySpec {
    /// Gives the key at fault, and the whole message.
    pub fn validate(&self) -> Result<(), (&'static str, String)> {
        check_name(&self.name).map_err(|invalid| ("name", invalid.to_string()))?;
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        let has_bad_directory = matches!(&self.certificate, Some(Certificate::Acme { directory, .. }) if !directory.starts_with("https://"));
        let rules = [
            (
                self.domain.len() <= 180 && self.domain.split('.').all(is_label),
                "domain",
                "must be a name such as example.com",
            ),
            (
                self.http_port != 0 && self.https_port != 0 && self.http_port != self.https_port,
                "http_port",
                "and `https_port` must be two ports from 1 to 65535",
            ),
            (!has_bad_directory, "certificate", "needs a `directory` that starts with https://"),
        ];
        rules
            .into_iter()
            .find(|(holds, ..)| !holds)
            .map_or(Ok(()), |(_, key, problem)| Err((key, format!("`{key}` {problem}"))))
    }

    /// Changes with whatever the host must act on. The key is left out, as the coordinator's record has none.
    pub fn edition(&self) -> String {
        use sha2::Digest;
        let certificate = match &self.certificate {
            Some(Certificate::Own { chain, .. }) => serde_json::json!(chain),
            other => serde_json::json!(other),
        };
        let parts =
            serde_json::json!([self.name, self.domain, self.listen, self.http_port, self.https_port, certificate]);
        hex::encode(&sha2::Sha256::digest(parts.to_string())[..8])
    }

    pub fn host_name(&self, project: &str, service: &str) -> String {
        format!("{}.{}", label(project, service), self.domain)
    }

    pub fn origin(&self, host_name: &str, wants_https: bool) -> String {
        let (scheme, port, usual) = if wants_https && self.certificate.is_some() {
            ("https", self.https_port, 443)
        } else {
            ("http", self.http_port, 80)
        };
        if port == usual { format!("{scheme}://{host_name}") } else { format!("{scheme}://{host_name}:{port}") }
    }
}

impl std::fmt::Display for GatewayStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
