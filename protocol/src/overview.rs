//! What the routes under `/cluster` take and give: views across projects, each of a bounded size.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    api::{HostView, RunView},
    id::RunId,
    metrics::GpuSample,
    time::Timestamp,
};

pub const DEFAULT_PAGE: u32 = 50;

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HostQuery {
    pub fleet: Option<String>,
    /// Any of these whole names, with commas between.
    pub name: Option<String>,
    /// Part of a name, in any case.
    pub search: Option<String>,
    /// Only those that are out of reach, or have a problem or a GPU in quarantine.
    pub troubled: bool,
    /// How many to pass over.
    pub offset: u32,
    /// At most 1000; 50 by default.
    pub limit: Option<u32>,
}

/// By fleet and name, with `gpu-2` before `gpu-10`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct HostPage {
    pub hosts: Vec<HostDetail>,
    /// How many match.
    pub total: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct HostDetail {
    pub host: HostView,
    /// How well each GPU is linked to each other: 20 is NVLink, 6 to 1 are PCIe paths from the shortest, and 0 is unknown.
    pub gpu_links: Vec<Vec<u32>>,
    /// From the last 30 s.
    pub samples: Vec<GpuSample>,
}

/// Hosts that are out of reach count too, since their jobs keep what they hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Use {
    pub gpus: f64,
    pub gpus_held: f64,
    /// The sum of each GPU's utilization, from 0 to 1. Only the history has it.
    pub gpus_busy: f64,
    pub cpus: f64,
    pub cpus_held: f64,
}

impl Use {
    pub fn add(&mut self, other: &Self, times: f64) {
        self.gpus += other.gpus * times;
        self.gpus_held += other.gpus_held * times;
        self.gpus_busy += other.gpus_busy * times;
        self.cpus += other.cpus * times;
        self.cpus_held += other.cpus_held * times;
    }
}

/// Of the hosts that the caller's projects may use.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Census {
    pub hosts: usize,
    pub ready_hosts: usize,
    /// The attempts on them, of any project.
    pub jobs: usize,
    #[serde(rename = "use")]
    pub usage: Use,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Span {
    #[default]
    Hour,
    Day,
    Week,
}

impl Span {
    pub const ALL: [Self; 3] = [Self::Hour, Self::Day, Self::Week];
    pub const STEPS: u32 = 240;

    pub fn length(self) -> Duration {
        Duration::from_hours(match self {
            Self::Hour => 1,
            Self::Day => 24,
            Self::Week => 7 * 24,
        })
    }

    pub fn step(self) -> Duration {
        self.length() / Self::STEPS
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    #[param(inline)]
    pub span: Span,
}

/// The mean over one step of a span.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UsePoint {
    pub at: Timestamp,
    #[serde(rename = "use")]
    pub usage: Use,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LimitQuery {
    /// At most 1000; 50 by default.
    pub limit: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QueueView {
    /// In the order of service, and then those that wait for a retry or for their `after`.
    pub runs: Vec<QueuedRun>,
    /// How many wait for room. Of an array, only its next item does.
    pub total: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QueuedRun {
    pub run: RunView,
    /// Of an array's item: how many more are to come after it.
    pub more_items: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ServiceLoad {
    pub run: RunView,
    /// Over the last minute.
    pub rps: f64,
    pub in_flight: u32,
    /// Its `auth`.
    pub needs_token: bool,
    /// In each of the last 60 minutes, oldest first. They are counted from the coordinator's start.
    pub requests: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum RunOrder {
    #[default]
    Submitted,
    Name,
    Status,
    User,
    /// With these two, one whose figure still grows counts as more than any other.
    Duration,
    Cost,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RunSearch {
    /// Any of these, with commas between.
    pub status: Option<String>,
    pub user: Option<String>,
    pub project: Option<String>,
    /// Part of a name, in any case.
    pub search: Option<String>,
    #[param(inline)]
    pub sort: RunOrder,
    pub ascending: bool,
    /// The `next` of a page of the same search.
    pub after: Option<String>,
    /// Its `previous`.
    pub before: Option<String>,
    /// In place of `after`: those that follow this run.
    pub after_run: Option<RunId>,
    /// Only this run, whatever the other filters say.
    pub id: Option<RunId>,
    /// Give each run's `spec` too, and at most 100 of them.
    pub with_specs: bool,
    /// At most 1000; 50 by default.
    pub limit: Option<u32>,
}

/// Items and replicas are left out.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FoundRuns {
    pub runs: Vec<RunView>,
    pub next: Option<String>,
    pub previous: Option<String>,
}
