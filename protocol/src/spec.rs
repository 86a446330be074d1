//! The one description of a run, whatever file or command it came from.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    offer::{Dollars, Tags, Terms},
    renting::CreationPolicy,
    resources::Resources,
    secret::{self, Secret},
    upload::Upload,
    volume::VolumeUse,
};

mod array;
mod bucket;
mod gang;
mod service;
mod validate;
pub use array::{Array, MAX_ITEMS};
pub use bucket::{Bucket, BucketMode, Store};
pub use gang::{Group, MAX_NODES, StartupOrder, StopCriteria};
pub use service::{
    Access, GatewayChoice, Header, MAX_REPLICAS, Metric, Model, Probe, RateLimit, ReplicaGroup, Replicas, Scaling,
    Service,
};
pub use validate::{Invalid, MAX_ATTEMPTS, MAX_PRIORITY, MAX_SECONDS, check_env_name, check_name, check_resources};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct RunSpec {
    #[serde(rename = "type")]
    pub kind: RunType,
    /// Made up by the coordinator when missing.
    pub name: Option<String>,
    pub runtime: Runtime,
    /// With none, the coordinator chooses one by `python`, `nvcc` and `docker`.
    pub image: Option<String>,
    pub registry_auth: Option<RegistryAuth>,
    /// Such as `3.12`.
    pub python: Option<String>,
    pub nvcc: bool,
    /// Starts a Docker Engine inside the container, which is then privileged.
    pub docker: bool,
    pub privileged: bool,
    /// `user` or `user:group`, by Docker's rules. The default is the image's.
    pub user: Option<String>,
    pub dialect: Dialect,
    /// A program and its arguments, started as they are with no shell.
    pub exec: Vec<String>,
    /// Run in order by one shell, until one fails. With neither this nor `exec`, the image's entrypoint runs.
    pub commands: Vec<String>,
    /// The shell's `"$@"`, or the arguments of the image's entrypoint.
    pub args: Vec<String>,
    /// Runs `commands`. The default is `/bin/sh` in a container, and bash on a host that has it.
    pub shell: Option<String>,
    /// A value can hold `${{ secrets.NAME }}`.
    pub env: BTreeMap<String, String>,
    pub working_dir: Option<String>,
    pub resources: Resources,
    /// What will do if `resources` is not to be had, best first.
    pub alternatives: Vec<Resources>,
    /// Of `resources` and the alternatives, the cheapest is rented, and not the first that is to be had.
    pub takes_cheapest: bool,
    /// Which hosts it may have, and which offers.
    #[serde(skip_serializing_if = "Terms::is_empty")]
    pub terms: Terms,
    pub creation_policy: CreationPolicy,
    /// These two are for machines that are rented for it. In seconds, and no longer than its fleet's.
    pub idle_duration: Option<u64>,
    pub tags: Tags,
    /// It is stopped when it has cost so much.
    pub max_cost: Option<Dollars>,
    /// Each on a host of its own, all in one fleet.
    pub nodes: u32,
    /// Nodes that differ, in place of `nodes`, `resources` and `commands`.
    pub groups: Vec<Group>,
    pub startup_order: StartupOrder,
    pub stop_criteria: StopCriteria,
    /// Any of these; with none, any fleet.
    pub fleets: Vec<String>,
    /// Seconds without the coordinator after which the job stops itself, so that it can be retried elsewhere.
    pub lost_after: Option<u64>,
    pub volumes: Vec<HostPath>,
    pub named_volumes: Vec<VolumeUse>,
    pub buckets: Vec<Bucket>,
    /// Unpacked in order.
    pub uploads: Vec<Upload>,
    /// From 0 to 100; higher runs first.
    pub priority: u32,
    /// It may be stopped for another run, and goes back to the queue. In return it may backfill, and borrow quota.
    pub preemptible: bool,
    pub array: Option<Array>,
    /// Runs that must succeed first, by name or id.
    pub after: Vec<String>,
    /// Cron lines, at each of which it is run.
    pub schedule: Vec<String>,
    /// A URL that is posted the run when it ends.
    pub notify: Option<String>,
    pub retry: Option<Retry>,
    pub tty: bool,
    pub network: Network,
    pub stop_signal: StopSignal,
    /// Seconds between the stop signal and SIGKILL.
    pub stop_duration: u64,
    /// Seconds that one attempt may run.
    pub max_duration: Option<u64>,
    pub utilization_policy: Option<UtilizationPolicy>,
    pub caller: Option<Caller>,
    /// Forwarded to the client while it is attached.
    pub ports: Vec<Port>,
    /// The editor whose link a dev environment shows; with none, every one's.
    pub ide: Option<Ide>,
    /// Seconds with no connection after which a dev environment is stopped.
    pub inactivity_duration: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<Service>,
    /// What a client wants to find again with the run. Berth gives them no meaning.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Port {
    /// With none, any that is free.
    pub local_port: Option<u16>,
    pub container_port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Ide {
    Vscode,
    Cursor,
    Windsurf,
    Zed,
}

impl Default for RunSpec {
    fn default() -> Self {
        Self {
            kind: RunType::Task,
            name: None,
            runtime: Runtime::Container,
            image: None,
            registry_auth: None,
            python: None,
            nvcc: false,
            docker: false,
            privileged: false,
            user: None,
            dialect: Dialect::Dstack,
            alternatives: Vec::new(),
            takes_cheapest: false,
            terms: Terms::default(),
            creation_policy: CreationPolicy::default(),
            idle_duration: None,
            tags: Tags::new(),
            max_cost: None,
            buckets: Vec::new(),
            named_volumes: Vec::new(),
            uploads: Vec::new(),
            nodes: 1,
            groups: Vec::new(),
            startup_order: StartupOrder::Any,
            stop_criteria: StopCriteria::AllDone,
            fleets: Vec::new(),
            lost_after: None,
            exec: Vec::new(),
            commands: Vec::new(),
            args: Vec::new(),
            shell: None,
            env: BTreeMap::new(),
            working_dir: None,
            resources: Resources::default(),
            volumes: Vec::new(),
            priority: 0,
            retry: None,
            preemptible: false,
            array: None,
            after: Vec::new(),
            schedule: Vec::new(),
            notify: None,
            tty: true,
            network: Network::Bridge,
            stop_signal: StopSignal::Int,
            stop_duration: 300,
            max_duration: None,
            utilization_policy: None,
            caller: None,
            ports: Vec::new(),
            ide: None,
            inactivity_duration: None,
            service: None,
            annotations: BTreeMap::new(),
        }
    }
}

/// Stops a job one of whose GPUs stays below so many percent for so many seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct UtilizationPolicy {
    pub min_gpu_utilization: u8,
    pub time_window: u64,
}

/// Whose conventions the job expects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    #[default]
    Dstack,
    /// The `SKYPILOT_` variables are set, and bash runs the commands if the image has it.
    Skypilot,
}

/// Either can hold `${{ secrets.NAME }}`. A password given as it is becomes a secret of the run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct RegistryAuth {
    pub username: String,
    pub password: Secret,
}

impl RegistryAuth {
    pub fn secret_names(&self) -> Vec<String> {
        [&self.username, &self.password.0].into_iter().flat_map(|text| secret::names_in(text)).collect()
    }
}

impl RunSpec {
    /// `resources`, and then the alternatives.
    pub fn choices(&self) -> impl Iterator<Item = &Resources> {
        std::iter::once(&self.resources).chain(&self.alternatives)
    }

    pub fn terms_for(&self, resources: &Resources) -> Terms {
        resources.terms.as_ref().map_or_else(|| self.terms.clone(), |own| own.over(&self.terms))
    }

    /// Such as `2 × cpu=1.. gpu=8`.
    pub fn show_resources(&self) -> String {
        let times = |nodes: u32, what: String| if nodes == 1 { what } else { format!("{nodes} × {what}") };
        match &self.groups[..] {
            [] if !self.replica_groups().is_empty() => {
                let show = |group: &ReplicaGroup| {
                    let Replicas { min, max } = group.replicas;
                    format!(
                        "{min}{} × {}",
                        if min == max { String::new() } else { format!("..{max}") },
                        self.for_replica(group).show_resources()
                    )
                };
                self.replica_groups().iter().map(show).collect::<Vec<_>>().join(" and ")
            }
            [] => times(self.nodes, self.choices().map(ToString::to_string).collect::<Vec<_>>().join(" or ")),
            groups => groups
                .iter()
                .map(|group| times(group.nodes, group.resources.to_string()))
                .collect::<Vec<_>>()
                .join(" and "),
        }
    }

    pub fn secret_names(&self) -> impl Iterator<Item = String> {
        let for_registry = self.registry_auth.iter().flat_map(RegistryAuth::secret_names);
        let headers = self.service.iter().flat_map(|service| &service.probes).flat_map(|probe| &probe.headers);
        self.env
            .values()
            .chain(headers.map(|header| &header.value))
            .flat_map(|value| secret::names_in(value))
            .chain(for_registry)
    }

    /// What the spec asks for that has no effect.
    pub fn warnings(&self) -> Vec<String> {
        let shm_on_host = self.runtime == Runtime::Host && self.resources.shm_size.is_some();
        let sets_gpus =
            ["CUDA", "NVIDIA"].iter().any(|maker| self.env.contains_key(&format!("{maker}_VISIBLE_DEVICES")));
        let warnings = [
            (
                sets_gpus,
                "`env` cannot choose a job's GPUs, and Berth's own value can replace yours; use `resources.gpu`",
            ),
            (
                !self.groups.is_empty() && self.resources != Resources::default(),
                "`resources` has no effect beside `groups`; give each group its own",
            ),
            (
                self.utilization_policy.is_some()
                    && self.groups.is_empty()
                    && self.replica_groups().iter().all(|group| group.resources.is_none())
                    && self.choices().all(|choice| choice.gpu.is_none()),
                "`utilization_policy` has no effect on a run with no GPU",
            ),
            (
                self.is_on_host_network() && self.service.as_ref().is_some_and(|service| service.port.is_some()),
                "on the host's network a host can hold one replica with this port, also in a rollout; use `port: auto` and $BERTH_PORT",
            ),
            (shm_on_host, "`resources.shm_size` has no effect on a host job, which uses the host's /dev/shm"),
        ];
        warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RunType {
    Task,
    /// Its `commands` set it up, and then it stays until it is stopped.
    DevEnvironment,
    /// Each of its replicas is a run named `NAME[NUMBER]`.
    Service,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    Container,
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Network {
    /// A network namespace of its own, on Berth's bridge.
    Bridge,
    Host,
    None,
}

/// Where a host job was submitted from. On that machine it starts in that folder, with that `PATH` and umask.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Caller {
    /// Its host name. With none, it is the coordinator's machine.
    pub host: Option<String>,
    pub folder: String,
    pub path: Option<String>,
    pub umask: Option<u32>,
}

/// A path of the host, mounted in the container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct HostPath {
    pub instance_path: String,
    pub path: String,
    /// Leave the mount out where the host lacks the path, in place of making it.
    #[serde(default)]
    pub optional: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Retry {
    /// All of them when missing.
    pub on_events: Option<Vec<RetryEvent>>,
    /// Seconds for which failures in a row are retried, and with `no-capacity` the longest wait in the queue.
    pub duration: Option<u64>,
    /// Counts the first attempt too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_attempts: Option<u32>,
}

impl Retry {
    pub fn covers(&self, event: RetryEvent) -> bool {
        self.on_events.as_ref().is_none_or(|events| events.contains(&event))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RetryEvent {
    NoCapacity,
    Interruption,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum StopSignal {
    Int,
    Term,
    Hup,
    Quit,
    Usr1,
    Usr2,
    Alrm,
    Kill,
}

impl StopSignal {
    const ALL: [Self; 8] =
        [Self::Int, Self::Term, Self::Hup, Self::Quit, Self::Usr1, Self::Usr2, Self::Alrm, Self::Kill];
}

impl fmt::Display for StopSignal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl FromStr for StopSignal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.to_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        Self::ALL.into_iter().find(|signal| signal.to_string() == name).ok_or_else(|| {
            format!(
                "`{text}` is not a stop signal; use one of {}",
                Self::ALL.map(|signal| signal.to_string()).join(", ")
            )
        })
    }
}
