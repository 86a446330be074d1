//! The bodies and queries of the HTTP API.

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    account::Role,
    attempt::Reason,
    fleet::Login,
    host::{Docker, Gpu},
    id::{AttemptId, HostId, JobId, RunId},
    items::Items,
    offer::Offer,
    renting::RentalView,
    resources::{Allocation, Resources},
    secret::Secret,
    serving::ServiceView,
    spec::{RunSpec, RunType},
    time::Timestamp,
    upload::Hash,
};

pub const DEFAULT_PROJECT: &str = "main";
/// The fleet of the coordinator's own machine.
pub const LOCAL_FLEET: &str = "local";
pub const MAX_REQUEST_BYTES: usize = 1 << 20;
pub const MAX_PAGE: u32 = 1000;

/// The body of every error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    /// For programs, such as `not_found` or `never_fits`.
    pub code: String,
    pub message: String,
    /// The next step.
    pub hint: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Submission {
    /// Chosen by the client. Repeating a request with the same key gives the same run.
    pub key: Option<String>,
    pub spec: RunSpec,
    /// Secrets of this run alone, which hide the project's of the same name.
    #[serde(default)]
    pub secrets: BTreeMap<String, Secret>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Update {
    /// The version that this replaces. A request that is repeated finds the next one there, and does nothing.
    pub from_version: u32,
    pub spec: RunSpec,
    #[serde(default)]
    pub secrets: BTreeMap<String, Secret>,
    /// Replace even the replicas that would be the same.
    #[serde(default)]
    pub restart: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Rollback {
    /// Do nothing if it is at this version already, so that a repeated request is harmless.
    pub to_version: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SecretValue {
    pub value: Secret,
}

/// No route gives a secret's value.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SecretView {
    pub name: String,
    pub updated_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Hashes {
    pub hashes: Vec<Hash>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct OutputsQuery {
    /// A file or folder in `$BERTH_OUTPUT_DIR`, which then keeps its name in the archive. All of it by default.
    pub path: String,
    /// The rank, from 0.
    pub job: u32,
    /// From 1. By default the last one that saved anything.
    pub attempt: Option<u32>,
}

/// What submitting a spec would do now.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Plan {
    /// With the coordinator's defaults filled in.
    pub spec: RunSpec,
    /// Where it would start and what it would get there, if it would not wait.
    pub host: Option<String>,
    pub allocation: Option<Allocation>,
    pub message: String,
    /// It is a host job that can run on its caller's machine.
    pub is_at_home: bool,
    /// The first that would be tried, if a machine would be rented.
    pub offers: Vec<Offer>,
    pub warnings: Vec<String>,
    /// The unfinished run that has this name.
    pub existing: Option<RunView>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct StopRequest {
    /// Kill at once, with no grace period.
    pub abort: bool,
    /// Of an array: these alone.
    pub items: Option<Items>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct RerunRequest {
    /// As for a submission.
    pub key: Option<String>,
    /// By default the same, or `NAME-rerun` if the old run has more to do or to mend than the new one covers.
    pub name: Option<String>,
    /// Of an array: these, in place of all that did not succeed.
    pub items: Option<Items>,
}

/// How far an array or a schedule has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ItemCounts {
    pub queued: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub stopped: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Queued,
    Starting,
    Running,
    Unreachable,
    Stopping,
    Succeeded,
    Failed,
    Stopped,
}

impl Status {
    pub const ALL: [Self; 8] = [
        Self::Queued,
        Self::Starting,
        Self::Running,
        Self::Unreachable,
        Self::Stopping,
        Self::Succeeded,
        Self::Failed,
        Self::Stopped,
    ];

    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Stopped)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RunView {
    pub id: RunId,
    pub name: String,
    #[serde(rename = "type")]
    pub kind: RunType,
    /// The array, schedule or service that it is part of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<RunId>,
    pub project: String,
    pub user: String,
    pub status: Status,
    pub exit_code: Option<i32>,
    pub reason: Option<Reason>,
    /// Why it waits, what it is doing or how it ended.
    pub message: String,
    /// How many have started, over all jobs.
    pub attempts: u32,
    /// The rank whose failure ended the last try of a multi-node run.
    pub failed_job: Option<usize>,
    /// The end of that rank's output. Left out of lists.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub last_lines: Vec<String>,
    pub priority: u32,
    pub resources: Resources,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    /// In dollars so far: its share of each rented machine while it booted for it or ran it.
    pub cost: f64,
    /// The same for an hour, as of now.
    pub price: f64,
    /// What the run asked for and its host cannot do.
    pub warnings: Vec<String>,
    /// For an array or a schedule, each of whose items is a run named `NAME[INDEX]`.
    pub items: Option<ItemCounts>,
    /// Of a service: at its gateway, or else a path on this coordinator.
    pub url: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceView>,
    pub jobs: Vec<JobView>,
    pub history: Vec<Event>,
    /// Left out of lists and feeds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec: Option<Arc<RunSpec>>,
}

impl RunView {
    /// From its first start.
    pub fn duration(&self, now: Timestamp) -> Option<std::time::Duration> {
        Some(self.finished_at.unwrap_or(now).since(self.started_at?))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobView {
    pub id: JobId,
    /// Its rank, from 0.
    pub index: u32,
    pub attempts: Vec<AttemptView>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AttemptView {
    pub id: AttemptId,
    /// From 1.
    pub number: u32,
    pub host: String,
    pub allocation: Allocation,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub exit_code: Option<i32>,
    pub reason: Option<Reason>,
    pub message: Option<String>,
    /// Bytes of output, once it has ended.
    pub log_size: Option<u64>,
    /// It left something in `$BERTH_OUTPUT_DIR`.
    pub has_outputs: bool,
}

/// A change of status, or someone's entry into a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub at: Timestamp,
    pub status: Status,
    pub message: String,
    /// Who entered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    /// Finished runs too.
    pub all: bool,
    /// At most 1000, which is the default.
    pub limit: Option<u32>,
    /// The items of this array or schedule, which are otherwise left out.
    pub of: Option<RunId>,
    #[param(inline)]
    pub status: Option<Status>,
    /// The `next` of the page before.
    pub before: Option<i64>,
}

/// Newest first.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RunPage {
    pub runs: Vec<RunView>,
    pub next: Option<i64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// Go on until the run ends.
    pub follow: bool,
    /// The job, from 0.
    pub job: u32,
    /// Of a service, from 0.
    pub replica: u32,
    /// This attempt alone, from 1. By default the attempts follow each other.
    pub attempt: Option<u32>,
    /// The last so many lines.
    pub tail: Option<u64>,
    /// No more than the last so many bytes.
    pub tail_bytes: Option<u64>,
    /// What was written from this time on, to a tenth of a second.
    pub since: Option<Timestamp>,
    /// Resume in this attempt, at `from_offset`, in place of `tail` and `since`.
    pub from_attempt: Option<u32>,
    pub from_offset: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WaitQuery {
    /// Answer after so many seconds in any case. At most 60, which is the default.
    pub timeout: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RevisionQuery {
    /// Wait until the revision is another than this.
    pub seen: Option<u64>,
    /// Answer after so many seconds in any case. At most 60, which is the default.
    pub timeout: Option<u64>,
}

/// Changes whenever a run or a host does.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Revision {
    pub revision: u64,
}

/// Why a run waits, or how it ended.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub name: String,
    pub status: Status,
    pub reason: Option<Reason>,
    pub message: String,
    /// In the queue, from 1.
    pub position: Option<usize>,
    /// When it will start at the latest, where that is known.
    pub expected_start: Option<Timestamp>,
    /// Why each kind of host was passed over, for the first 50.
    pub hosts: Vec<HostVerdict>,
    /// The end of the output of the rank that failed, in a multi-node run.
    pub last_lines: Vec<String>,
    pub hint: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct HostVerdict {
    pub host: String,
    pub verdict: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HostStatus {
    /// It is being set up, and has not reported yet.
    Provisioning,
    Ready,
    /// It takes no new job.
    Draining,
    /// It cannot take one, for a cause in its `problems`.
    Blocked,
    Unreachable,
    /// It is being given back, and its provider has not yet said that it is gone.
    Terminating,
}

impl HostStatus {
    pub fn is_linked(self) -> bool {
        matches!(self, Self::Ready | Self::Draining | Self::Blocked)
    }
}

impl fmt::Display for HostStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HostView {
    pub id: HostId,
    pub name: String,
    pub fleet: String,
    pub status: HostStatus,
    /// True also while it is unreachable.
    pub draining: bool,
    /// The shim's.
    pub version: String,
    /// Its address in multi-node runs.
    #[schema(value_type = Option<String>)]
    pub internal_ip: Option<IpAddr>,
    /// How many slices it is cut into.
    pub blocks: Option<u32>,
    pub host_jobs: bool,
    pub rack: Option<String>,
    /// For a host that was set up over SSH.
    pub login: Option<Login>,
    pub rental: Option<RentalView>,
    pub cpus: u32,
    pub memory_mib: u64,
    pub gpus: Vec<Gpu>,
    pub docker: Docker,
    /// Whether `cpu` and `memory` limits are enforced on host jobs.
    pub host_limits: bool,
    /// The sum over `attempts`.
    pub reserved: Allocation,
    pub attempts: Vec<Tenant>,
    /// How many finished attempts still have some of their log or outputs only there.
    pub undelivered: usize,
    pub problems: Vec<String>,
}

/// An attempt that holds resources on a host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Tenant {
    pub id: AttemptId,
    /// Not named, if it is of a project that the caller cannot see.
    pub run: String,
    /// These three are given only in lists of hosts, and only of a project that the caller can see.
    pub run_id: Option<RunId>,
    pub project: Option<String>,
    pub user: Option<String>,
    pub allocation: Allocation,
    /// False if the host runs it and the coordinator has no record of it.
    pub known: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ServerInfo {
    pub version: String,
    /// Where hosts join, over TLS.
    pub join_url: String,
    /// The SHA-256 of the public key by which hosts know it.
    pub pin: Hash,
    /// Whose token made the request.
    pub user: String,
    /// That token's name.
    pub token_name: String,
    /// That user's role in every project.
    pub global_role: Option<Role>,
    /// Their role in each project in which they have one.
    #[serde(default)]
    pub roles: BTreeMap<String, Role>,
    /// The `pin` is not needed, since an authority vouches for the certificate.
    pub has_own_certificate: bool,
}
