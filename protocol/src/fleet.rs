//! Fleets, and the hosts that are put in them over SSH.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    api::{HostView, LOCAL_FLEET},
    renting::{Renting, Spending},
    secret::Secret,
    spec::{check_env_name, check_name},
    time::Timestamp,
};

pub const MAX_BLOCKS: u32 = 1024;
pub const MAX_HOPS: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct FleetSpec {
    pub name: String,
    pub placement: Option<Placement>,
    /// With none, jobs get just what they ask for.
    pub blocks: Option<Blocks>,
    /// Where the hosts' addresses for multi-node runs are, such as `10.0.0.0/24`.
    #[schema(value_type = Option<String>)]
    pub network: Option<IpNet>,
    /// For every job, under the run's own. No reply shows the values.
    pub env: BTreeMap<String, Secret>,
    /// With none, nothing is rented for it.
    pub renting: Option<Renting>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Placement {
    /// The hosts may not reach each other, so no multi-node run goes there.
    Any,
    Cluster,
}

/// How many equal slices a host is cut into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Blocks {
    /// One for each GPU, or with none for each CPU.
    Auto,
    #[serde(untagged)]
    Count(u32),
}

impl Blocks {
    pub fn check(self) -> Result<(), String> {
        match self {
            Self::Auto | Self::Count(1..=MAX_BLOCKS) => Ok(()),
            Self::Count(_) => Err(format!("`blocks` must be `auto`, or from 1 to {MAX_BLOCKS}")),
        }
    }
}

pub fn check_fleet_name(name: &str) -> Result<(), String> {
    check_name(name).map_err(|invalid| format!("a fleet's {invalid}"))?;
    if name == LOCAL_FLEET {
        return Err(format!("the fleet `{name}` is the coordinator's own machine; choose another `name`"));
    }
    Ok(())
}

impl FleetSpec {
    pub fn validate(&self) -> Result<(), String> {
        check_fleet_name(&self.name)?;
        self.blocks.map_or(Ok(()), Blocks::check)?;
        self.renting.iter().try_for_each(Renting::validate)?;
        self.env.keys().try_for_each(|name| check_env_name(name)).map_err(|invalid| invalid.to_string())?;
        match self.env.iter().find(|(_, value)| value.0.contains('\0') || value.0.len() > 64 << 10) {
            Some((name, _)) => Err(format!("`env` gives {name} a NUL byte, or more than 64 KiB")),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct FleetView {
    pub name: String,
    pub created_at: Timestamp,
    pub placement: Option<Placement>,
    pub blocks: Option<Blocks>,
    #[schema(value_type = Option<String>)]
    pub network: Option<IpNet>,
    /// The names alone.
    pub env: Vec<String>,
    pub hosts: usize,
    /// The named volumes that live on its hosts.
    pub volumes: Vec<String>,
    pub renting: Option<Renting>,
    #[serde(flatten)]
    pub spending: Spending,
    /// Why it has fewer machines than it should.
    pub problem: Option<String>,
}

/// How a user's own `ssh` reaches a host. What is missing comes from their configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Login {
    pub hostname: String,
    pub user: Option<String>,
    pub port: Option<u16>,
    /// A path on that user's machine.
    pub identity_file: Option<String>,
    #[schema(no_recursion)]
    pub proxy_jump: Option<Box<Login>>,
}

/// These end up in `ssh`'s arguments and in its configuration.
fn check_ssh_word(key: &str, word: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.:@".contains(c);
    if (1..=255).contains(&word.len()) && !word.starts_with('-') && word.chars().all(allowed) {
        return Ok(());
    }
    Err(format!("the {key} {word:?} must be letters, digits, `-`, `_`, `.`, `:` or `@`, and not start with `-`"))
}

impl Login {
    /// Tells it from the other hosts of its fleet.
    pub fn name(&self) -> String {
        match self.port {
            None | Some(22) => self.hostname.clone(),
            Some(port) => format!("{}:{port}", self.hostname),
        }
    }

    pub fn validate(&self) -> Result<(), String> {
        check_ssh_word("host name", &self.hostname)?;
        if self.hostname.matches(':').count() == 1 {
            return Err(format!("the host name {:?} has a port; give that as `port`", self.hostname));
        }
        self.user.iter().try_for_each(|user| check_ssh_word("user", user))?;
        self.proxy_jump.iter().try_for_each(|jump| jump.validate())
    }
}

/// One machine on the coordinator's way to a host, with nothing left to a configuration.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Hop {
    pub hostname: String,
    pub port: u16,
    pub user: String,
    /// Each is a type and a key, as in `known_hosts`. Only a rented machine has none.
    pub host_keys: Vec<String>,
}

impl Hop {
    fn validate(&self) -> Result<(), String> {
        check_ssh_word("host name", &self.hostname)?;
        check_ssh_word("user", &self.user)?;
        let is_key =
            |key: &String| key.split(' ').count() == 2 && key.chars().all(|c| c == ' ' || c.is_ascii_graphic());
        if self.host_keys.is_empty() || !self.host_keys.iter().all(is_key) {
            return Err(format!("{} needs host keys, each a type and a key", self.hostname));
        }
        Ok(())
    }
}

/// Adds a host that is being set up over SSH, or changes it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Enrolment {
    pub login: Login,
    #[schema(value_type = Option<String>)]
    pub internal_ip: Option<IpAddr>,
    /// In place of the fleet's.
    pub blocks: Option<Blocks>,
    pub rack: Option<String>,
    /// Jump hosts first. Empty for a host that dials the coordinator; missing to leave it as it is.
    pub route: Option<Vec<Hop>>,
}

impl Enrolment {
    pub fn validate(&self) -> Result<(), String> {
        self.login.validate()?;
        self.blocks.map_or(Ok(()), Blocks::check)?;
        let route = self.route.as_deref().unwrap_or_default();
        if route.len() > MAX_HOPS {
            return Err(format!("a route may have {MAX_HOPS} hops"));
        }
        route.iter().try_for_each(Hop::validate)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Invitation {
    pub host: HostView,
    /// Good for that host alone, and for an hour. Missing once a route is given.
    pub token: Option<String>,
    /// The key under which the coordinator reaches that host, as a line of `authorized_keys`.
    pub public_key: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct TokenRequest {
    /// In seconds; an hour by default.
    pub expires_in: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    pub token: String,
    pub join_url: String,
    pub expires_at: Timestamp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ForceQuery {
    /// Even with jobs or volumes on its hosts.
    pub force: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ClearRequest {
    /// UUIDs, or places in the host's list from 0. With none, all of the host's.
    pub gpus: Vec<String>,
}
