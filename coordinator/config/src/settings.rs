//! Reads `server.yml`, the settings of the embedded coordinator and shim.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    num::{NonZeroU16, NonZeroU32},
    time::Duration,
};

use berth_protocol::{
    log,
    secret::Secret,
    settings::{Admission, Backend, Limits, Oidc, Otlp, Patience, Retention, Storage, is_private_url},
    spec::{MAX_SECONDS, RegistryAuth},
    units::{MIB, mib_of_gb},
};

use crate::{
    error::{Fault, Result},
    fields::{Field, Fields},
    shorthand,
    yaml::Node,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// These two are the API's.
    pub address: IpAddr,
    pub port: Option<u16>,
    /// These three are where hosts join.
    pub join_address: IpAddr,
    pub join_port: Option<u16>,
    pub join_url: Option<String>,
    /// An admin's own certificate and key.
    pub tls: Option<(String, String)>,
    /// Whether this machine runs jobs.
    pub local_host: bool,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub default_image: Option<String>,
    pub default_nvcc_image: Option<String>,
    pub default_docker_image: Option<String>,
    pub registries: BTreeMap<String, RegistryAuth>,
    /// In seconds.
    pub pull_stall_limit: Option<u64>,
    pub retention: Retention,
    pub limits: Limits,
    pub admission: Admission,
    pub oidc: Option<Oidc>,
    /// The URL of a PostgreSQL.
    pub database: Option<Secret>,
    pub storage: Option<Storage>,
    pub secrets_key: Option<String>,
    pub advertise: Option<String>,
    pub otlp: Option<Otlp>,
    pub min_free_disk_mib: Option<u64>,
    pub log_limit: u64,
    /// A program that the shim runs between jobs.
    pub check_script: Option<String>,
    pub gpu_slack_mib: Option<u64>,
    pub backends: Vec<Backend>,
    /// What rented machines dial.
    pub public_url: Option<String>,
    /// A folder with the programs for them.
    pub binaries: Option<String>,
    pub patience: Patience,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            address: Ipv4Addr::LOCALHOST.into(),
            port: None,
            join_address: Ipv4Addr::LOCALHOST.into(),
            join_port: None,
            join_url: None,
            tls: None,
            local_host: true,
            cpus: None,
            memory_mib: None,
            default_image: None,
            default_nvcc_image: None,
            default_docker_image: None,
            registries: BTreeMap::new(),
            pull_stall_limit: None,
            retention: Retention::default(),
            limits: Limits::default(),
            admission: Admission::default(),
            oidc: None,
            database: None,
            storage: None,
            secrets_key: None,
            advertise: None,
            otlp: None,
            min_free_disk_mib: None,
            log_limit: log::DEFAULT_LIMIT,
            check_script: None,
            gpu_slack_mib: None,
            backends: Vec::new(),
            public_url: None,
            binaries: None,
            patience: Patience::default(),
        }
    }
}

const KEYS: &str = "port local_host cpu memory default_image default_nvcc_image default_docker_image registries \
    pull_stall_limit min_free_disk keep_outputs log_limit address join_address join_port join_url tls check_script gpu_slack \
    keep_runs keep_logs keep_uploads keep_events max_connections max_requests_per_second max_open_requests \
    admission_webhook admission_token notify_hosts git_hosts oidc database storage secrets_key advertise otlp \
    backends public_url binaries end_idle_after end_unsent_after";
const REDIRECT_PORT: u16 = 8765;
const SIGN_ON_LASTS: Duration = Duration::from_secs(7 * 86_400);

pub fn seconds(text: &str) -> std::result::Result<u64, String> {
    shorthand::duration(text).map(|seconds| seconds.clamp(1, MAX_SECONDS))
}

fn span(text: &str) -> std::result::Result<Duration, String> {
    // A bare number is seconds elsewhere, and a slip here would delete results.
    match shorthand::duration(text) {
        Ok(seconds @ 1..) if text.parse::<f64>().is_err() => Ok(Duration::from_secs(seconds.min(MAX_SECONDS))),
        _ => {
            Err("it must be a time with its unit, such as 30d; runs, logs and events can also be kept `forever`".into())
        }
    }
}

fn retention(fields: &Fields) -> Result<Retention> {
    let (defaults, span_or_none) =
        (Retention::default(), |text: &str| (text != "forever").then(|| span(text)).transpose());
    Ok(Retention {
        runs: fields.parse("keep_runs", span_or_none)?.unwrap_or(defaults.runs),
        logs: fields.parse("keep_logs", span_or_none)?.unwrap_or(defaults.logs),
        events: fields.parse("keep_events", span_or_none)?.unwrap_or(defaults.events),
        outputs: fields.parse("keep_outputs", span)?.unwrap_or(defaults.outputs),
        uploads: fields.parse("keep_uploads", span)?.unwrap_or(defaults.uploads),
    })
}

fn limits(fields: &Fields) -> Result<Limits> {
    let count = |key, default| Ok(fields.parse(key, shorthand::whole)?.map_or(default, NonZeroU32::get));
    let defaults = Limits::default();
    Ok(Limits {
        connections: count("max_connections", defaults.connections)?,
        requests_per_second: count("max_requests_per_second", defaults.requests_per_second)?,
        open_requests: count("max_open_requests", defaults.open_requests)?,
    })
}

fn private_url(text: &str) -> std::result::Result<String, String> {
    let is_valid = is_private_url(text) && text.chars().all(|c| c.is_ascii_graphic());
    if is_valid { Ok(text.into()) } else { Err("it must be an https:// URL, or an http:// one on loopback".into()) }
}

fn host_names(fields: &Fields, key: &str) -> Result<Option<Vec<String>>> {
    let name = |text: &str| match text.contains(['/', '@', ' ']) {
        true => Err("it must be a name alone, such as example.com".to_owned()),
        false => Ok(text.to_ascii_lowercase()),
    };
    fields.get(key, |list| list.list(|item| item.parse(name)))
}

fn oidc(field: Field) -> Result<Oidc> {
    let keys = ["issuer", "client_id", "client_secret", "domains", "trust_email", "redirect_port", "token_lifetime"];
    let fields = field.fields(&keys)?;
    Ok(Oidc {
        issuer: fields.require("issuer", |url| url.parse(private_url))?,
        client_id: fields.require("client_id", |id| id.string())?,
        client_secret: fields.string("client_secret")?.map(Secret),
        domains: host_names(&fields, "domains")?.unwrap_or_default(),
        trust_email: fields.boolean("trust_email")?.unwrap_or(false),
        redirect_port: fields.parse("redirect_port", shorthand::whole)?.map_or(REDIRECT_PORT, NonZeroU16::get),
        token_lifetime: fields.parse("token_lifetime", span)?.unwrap_or(SIGN_ON_LASTS),
    })
}

fn url_with(schemes: &'static [&str]) -> impl Fn(&str) -> std::result::Result<String, String> {
    |text| match text.split_once("://") {
        Some((scheme, rest)) if schemes.contains(&scheme) && !rest.is_empty() => Ok(text.into()),
        _ => Err(format!("it must be a URL that starts with {}://", schemes.join(":// or "))),
    }
}

fn secret_map(field: Field) -> Result<BTreeMap<String, Secret>> {
    field.pairs()?.iter().map(|pair| Ok((pair.key.clone(), Secret(field.child(pair).string()?)))).collect()
}

fn storage(field: Field) -> Result<Storage> {
    let fields = field.fields(&["url", "options"])?;
    let url = fields.require("url", |url| url.parse(url_with(&["s3", "gs", "az"])))?;
    Ok(Storage { url, options: fields.get("options", secret_map)?.unwrap_or_default() })
}

fn otlp(field: Field) -> Result<Otlp> {
    let fields = field.fields(&["url", "headers"])?;
    let url = fields.require("url", |url| url.parse(url_with(&["https", "http"])))?;
    Ok(Otlp { url, headers: fields.get("headers", secret_map)?.unwrap_or_default() })
}

fn address(text: &str) -> std::result::Result<IpAddr, String> {
    text.parse().map_err(|_| "it must be an IP address, such as 0.0.0.0".into())
}

pub fn join_url(text: &str) -> std::result::Result<String, String> {
    let is_valid = text
        .strip_prefix("https://")
        .is_some_and(|rest| !rest.is_empty() && rest.chars().all(|c| c.is_ascii_graphic()));
    if is_valid { Ok(text.into()) } else { Err("it must be like https://berth.example.com:3001".into()) }
}

fn tls(field: Field) -> Result<(String, String)> {
    let fields = field.fields(&["certificate", "key"])?;
    Ok((fields.require("certificate", |path| path.string())?, fields.require("key", |path| path.string())?))
}

fn registries(field: Field) -> Result<BTreeMap<String, RegistryAuth>> {
    let registry = |pair| {
        let fields = field.child(pair).fields(&["username", "password"])?;
        let [username, password] = ["username", "password"].map(|key| fields.require(key, |field| field.string()));
        Ok((pair.key.clone(), RegistryAuth { username: username?, password: Secret(password?) }))
    };
    field.pairs()?.iter().map(registry).collect()
}

fn mib(text: &str) -> std::result::Result<u64, String> {
    let mib = mib_of_gb(shorthand::size(text)?);
    if (1..=1 << 30).contains(&mib) { Ok(mib) } else { Err("it must be from 1MB to 1024TB".into()) }
}

pub fn read(documents: &[Node]) -> Result<Settings> {
    let defaults = Settings::default();
    let fields = match documents {
        [] => return Ok(defaults),
        [document] => Field::root(document).fields(&KEYS.split_whitespace().collect::<Vec<_>>())?,
        [_, second, ..] => {
            return Err(Fault::at(second.at, "the settings must be one document").hint("remove the `---` line"));
        }
    };
    let database = fields.parse("database", url_with(&["postgres", "postgresql"]))?.map(Secret);
    let local_host = |field: Field| match field.boolean()? {
        true if database.is_some() => Err(field
            .fault("cannot go with `database`, since any coordinator may lead")
            .hint("join this machine's shim to a fleet, as any other")),
        wanted => Ok(wanted),
    };
    let local_host = fields.get("local_host", local_host)?.unwrap_or(database.is_none());
    Ok(Settings {
        database,
        storage: fields.get("storage", storage)?,
        secrets_key: fields.string("secrets_key")?,
        advertise: fields.parse("advertise", |text| {
            let is_alone =
                !text.is_empty() && !text.contains(['/', ' ']) && (!text.contains(':') || text.ends_with(']'));
            if is_alone { Ok(text.into()) } else { Err("it must be a name or an address alone, with no port".into()) }
        })?,
        otlp: fields.get("otlp", otlp)?,
        backends: fields.get("backends", crate::backends::read)?.unwrap_or_default(),
        public_url: fields.parse("public_url", join_url)?,
        binaries: fields.string("binaries")?,
        patience: Patience {
            idle: fields.parse("end_idle_after", span)?.unwrap_or(defaults.patience.idle),
            unsent: fields.parse("end_unsent_after", span)?.unwrap_or(defaults.patience.unsent),
        },
        port: fields.parse("port", shorthand::whole)?.map(NonZeroU16::get),
        address: fields.parse("address", address)?.unwrap_or(defaults.address),
        join_address: fields.parse("join_address", address)?.unwrap_or(defaults.join_address),
        join_port: fields.parse("join_port", shorthand::whole)?.map(NonZeroU16::get),
        join_url: fields.parse("join_url", join_url)?,
        tls: fields.get("tls", tls)?,
        local_host,
        cpus: fields.parse("cpu", shorthand::whole)?.map(NonZeroU32::get),
        memory_mib: fields.parse("memory", mib)?,
        default_image: fields.string("default_image")?,
        default_nvcc_image: fields.string("default_nvcc_image")?,
        default_docker_image: fields.string("default_docker_image")?,
        registries: fields.get("registries", registries)?.unwrap_or_default(),
        pull_stall_limit: fields.parse("pull_stall_limit", seconds)?,
        retention: retention(&fields)?,
        limits: limits(&fields)?,
        admission: Admission {
            webhook: fields.parse("admission_webhook", private_url)?,
            webhook_token: fields.string("admission_token")?.map(Secret),
            notify_hosts: host_names(&fields, "notify_hosts")?.unwrap_or_default(),
            git_hosts: host_names(&fields, "git_hosts")?,
        },
        oidc: fields.get("oidc", oidc)?,
        check_script: fields.string("check_script")?,
        gpu_slack_mib: fields.parse("gpu_slack", mib)?,
        min_free_disk_mib: fields.parse("min_free_disk", mib)?,
        log_limit: fields.parse("log_limit", mib)?.map_or(defaults.log_limit, |mib| mib * MIB),
    })
}
