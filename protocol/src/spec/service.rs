//! What a service has beyond a task: replicas, probes, and how requests reach them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Network, RunSpec, Runtime};
use crate::resources::Resources;

pub const MAX_REPLICAS: u32 = 1000;

/// Times are in seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Service {
    /// With none, the host chooses one. The job has it in `BERTH_PORT`.
    pub port: Option<u16>,
    /// With none, a replica is ready when its port takes connections.
    pub probes: Vec<Probe>,
    /// How long a replica that is being stopped has for its open requests.
    pub drain_timeout: u64,
    /// How long a replica has to become ready, from the start of its command.
    pub startup_timeout: u64,
    /// How long one that has been ready may fail its probes.
    pub unready_timeout: u64,
    pub groups: Vec<ReplicaGroup>,
    pub gateway: GatewayChoice,
    pub access: Access,
}

/// All that the proxy needs to know of a service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Access {
    pub auth: bool,
    pub strip_prefix: bool,
    /// On a gateway that has certificates.
    pub https: bool,
    pub model: Option<Model>,
    pub rate_limits: Vec<RateLimit>,
    /// The longest silence of a replica, and the longest wait for one, in seconds.
    pub timeout: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum GatewayChoice {
    /// The default one, if there is one.
    #[default]
    Auto,
    /// The default one, which must exist.
    Required,
    Off,
    Named(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Model {
    pub name: String,
    /// Where the replica has OpenAI's routes, such as `/v1`.
    pub prefix: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RateLimit {
    pub prefix: String,
    /// Callers are told apart by this header, or else by their address.
    pub header: Option<String>,
    pub rps: f64,
    /// Requests that may come ahead of the rate.
    pub burst: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Probe {
    pub url: String,
    pub method: String,
    pub headers: Vec<Header>,
    pub body: Option<String>,
    pub timeout: u64,
    pub interval: u64,
    /// Successes in a row.
    pub ready_after: u32,
    /// It is not repeated once it has passed.
    pub until_ready: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Header {
    pub name: String,
    /// Can hold `${{ secrets.NAME }}`.
    pub value: String,
}

/// Replicas that are alike. What it leaves out is the service's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ReplicaGroup {
    pub name: Option<String>,
    pub replicas: Replicas,
    pub scaling: Option<Scaling>,
    pub resources: Option<Resources>,
    pub commands: Vec<String>,
    pub image: Option<String>,
    pub python: Option<String>,
    pub nvcc: Option<bool>,
    pub docker: Option<bool>,
    pub privileged: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Replicas {
    pub min: u32,
    pub max: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Scaling {
    pub metric: Metric,
    /// For each replica.
    pub target: f64,
    /// Seconds over which `rps` is counted.
    pub window: u64,
    pub scale_up_delay: u64,
    pub scale_down_delay: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Rps,
    InFlight,
}

impl Default for Service {
    fn default() -> Self {
        Self {
            port: None,
            probes: Vec::new(),
            drain_timeout: 300,
            startup_timeout: 3600,
            unready_timeout: 180,
            groups: vec![ReplicaGroup::default()],
            gateway: GatewayChoice::Auto,
            access: Access::default(),
        }
    }
}

impl Default for Access {
    fn default() -> Self {
        Self { auth: true, strip_prefix: true, https: true, model: None, rate_limits: Vec::new(), timeout: 600 }
    }
}

impl Default for Probe {
    fn default() -> Self {
        let (url, method, headers) = ("/".into(), "get".into(), Vec::new());
        Self { url, method, headers, body: None, timeout: 10, interval: 15, ready_after: 1, until_ready: false }
    }
}

impl Default for Replicas {
    fn default() -> Self {
        Self { min: 1, max: 1 }
    }
}

impl Default for Scaling {
    fn default() -> Self {
        Self { metric: Metric::Rps, target: 1.0, window: 60, scale_up_delay: 300, scale_down_delay: 600 }
    }
}

impl RunSpec {
    /// Empty unless it is a service.
    pub fn replica_groups(&self) -> &[ReplicaGroup] {
        self.service.as_ref().map_or(&[], |service| &service.groups)
    }

    pub fn first_replica(&self) -> Option<Self> {
        self.replica_groups().first().map(|group| self.for_replica(group))
    }

    pub fn is_on_host_network(&self) -> bool {
        self.runtime == Runtime::Host || self.network == Network::Host
    }

    /// Holds nothing that concerns only the proxy or the number of replicas, so a change to those restarts none.
    pub fn for_replica(&self, group: &ReplicaGroup) -> Self {
        let base = self.clone();
        let chooses_image = group.python.is_some() || group.nvcc == Some(true) || group.docker == Some(true);
        let own = |Service { port, probes, drain_timeout, .. }| Service {
            port,
            probes,
            drain_timeout,
            groups: Vec::new(),
            ..Service::default()
        };
        Self {
            service: base.service.map(own),
            resources: group.resources.clone().unwrap_or(base.resources),
            commands: if group.commands.is_empty() { base.commands } else { group.commands.clone() },
            image: group.image.clone().or(base.image.filter(|_| !chooses_image)),
            python: group.python.clone().or(base.python),
            nvcc: group.nvcc.unwrap_or(base.nvcc),
            docker: group.docker.unwrap_or(base.docker),
            privileged: group.privileged.unwrap_or(base.privileged),
            after: Vec::new(),
            retry: None,
            notify: None,
            max_duration: None,
            annotations: Default::default(),
            ..base
        }
    }
}
