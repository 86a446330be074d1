//! A run as it is stored, and as users see it.

use std::{net::IpAddr, sync::Arc, time::Duration};

use berth_protocol::{
    api::{AttemptView, Event, JobView, RunView, Status},
    attempt::{Outcome, Reason},
    id::{AttemptId, HostId, JobId, RunId},
    resources::{Allocation, Resources},
    spec::{RetryEvent, RunSpec, RunType},
    time::Timestamp,
    volume::VolumeMount,
};
use serde::{Deserialize, Serialize};

use crate::{
    accounts::Owner,
    families::{Family, Parent},
    queue::Request,
    rent::Meter,
    service::{Serving, Vitals},
};

/// In place of a name that the reader may not see.
pub(crate) const FOREIGN: &str = "another project's run";
const MAX_HISTORY: usize = 200;
/// For a killed job to be gone, and for two clocks that run at slightly different rates.
const LEASE_MARGIN: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: RunId,
    /// The order of submission.
    pub sequence: i64,
    /// Its place in that order when it is queued, which for an array's item is its array's.
    pub(crate) age: i64,
    pub parent: Option<Parent>,
    pub(crate) family: Option<Family>,
    pub(crate) serving: Option<Box<Serving>>,
    pub name: String,
    pub project: String,
    pub user: String,
    /// Stored apart, once: it can be large, and only a service's ever changes.
    #[serde(skip)]
    pub spec: Arc<RunSpec>,
    /// These three repeat the spec, so that a list of runs can be made without it.
    pub(crate) kind: RunType,
    pub(crate) priority: u32,
    pub(crate) resources: Resources,
    /// Its own secrets, which only the server can open.
    pub sealed_secrets: Option<String>,
    pub(crate) submitted_at: Timestamp,
    pub(crate) state: State,
    /// By rank.
    pub jobs: Vec<Job>,
    /// For each try that has ended, the rank whose outcome counted.
    pub(crate) decisive_ranks: Vec<usize>,
    pub(crate) warnings: Vec<String>,
    pub(crate) history: Vec<Event>,
    #[serde(default, skip_serializing_if = "Meter::is_unused")]
    pub(crate) meter: Meter,
    /// How much of the history is yet to be recorded as events.
    #[serde(skip)]
    pub(crate) fresh_history: usize,
    /// While it is queued: the fleets that policy keeps it off.
    #[serde(skip)]
    pub(crate) barred: Arc<[String]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub(crate) id: JobId,
    pub(crate) volumes: Vec<VolumeMount>,
    /// The host that has those volumes, or the folder that it runs in.
    pub(crate) home: Option<HostId>,
    pub attempts: Vec<Attempt>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// For these runs to succeed, each with its name.
    Waiting {
        after: Vec<(RunId, String)>,
    },
    /// An array or a schedule, whose items do the work.
    Parenting,
    /// A service, whose replicas do the work.
    Serving,
    /// Between two attempts, and not yet back in the queue.
    BackingOff {
        until: Timestamp,
        message: String,
    },
    Queued {
        since: Timestamp,
        message: String,
    },
    /// The last attempt of each job holds resources on its host, until it has an outcome.
    Placed(Placed),
    Finished(Ending),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placed {
    /// The rank whose end makes the others stop.
    pub ended_by: Option<usize>,
    /// A gang's rendezvous.
    pub port: Option<u16>,
    /// The name of the run that it is being stopped for.
    pub preempted_for: Option<String>,
    pub stop: Option<Stop>,
    /// Why its service is stopping it.
    pub dismissal: Option<(Reason, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Graceful,
    Abort,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub status: Status,
    pub reason: Reason,
    pub exit_code: Option<i32>,
    pub message: String,
    pub at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub id: AttemptId,
    pub host: HostId,
    pub host_name: String,
    pub allocation: Allocation,
    /// Which of the spec's choices of resources it got.
    pub choice: usize,
    pub address: IpAddr,
    pub placed_at: Timestamp,
    /// The run whose reservation it was placed around.
    pub passed: Option<RunId>,
    /// It has some of its host's blocks, and not all.
    pub is_slice: bool,
    /// What the host is doing to start it.
    pub detail: Option<String>,
    pub is_prepared: bool,
    /// The job may well be alive, so its resources stay reserved.
    pub silent_since: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    pub outcome: Option<Outcome>,
    /// The outcome is the coordinator's own, so it does not say where the log ends.
    pub is_written_off: bool,
    /// Of a replica.
    pub vitals: Option<Vitals>,
}

impl Placed {
    /// How its attempts are being ended, for whatever cause.
    pub fn ending(&self) -> Option<Stop> {
        self.stop.or((self.ended_by.is_some() || self.preempted_for.is_some()).then_some(Stop::Graceful))
    }
}

/// The longest that one attempt can hold its resources once it has started.
pub(crate) fn longest_stay(spec: &RunSpec) -> Option<Duration> {
    Some(Duration::from_secs(spec.max_duration? + spec.stop_duration))
}

impl Run {
    pub(crate) fn owner(&self) -> Owner {
        Owner { project: self.project.as_str().into(), user: self.user.as_str().into() }
    }

    /// For a message that the members of `project` read.
    pub(crate) fn name_for(&self, project: &str) -> &str {
        if self.project == project { &self.name } else { FOREIGN }
    }

    pub(crate) fn request(&self) -> Request {
        Request::of(self.owner(), &self.spec, &self.jobs, self.barred.clone())
    }

    pub(crate) fn gpu_millis(&self) -> u64 {
        self.live().map(|(_, attempt)| attempt.allocation.gpu_millis()).sum()
    }

    /// The run under whose id its own secrets are sealed.
    pub fn root(&self) -> RunId {
        self.parent.map_or(self.id, |parent| parent.id)
    }

    /// The item that `--job N` means, for an array or a schedule. A schedule's turns count from 1, and 0 is its latest.
    pub fn item(&self, index: u32) -> Option<RunId> {
        self.family.as_ref().map(|family| self.id.item(if index == 0 { family.turns } else { index }))
    }

    /// Of a service: the one in that place among those that it has now, or else the one of that number, or the last.
    pub fn replica(&self, index: u32) -> Option<RunId> {
        let serving = self.serving.as_ref()?;
        let active = serving.members.iter().filter(|member| !member.is_retired).nth(index as usize);
        let otherwise = if index == 0 { serving.made.saturating_sub(1) } else { index };
        Some(self.id.item(active.map_or(otherwise, |member| member.view.number)))
    }

    /// Its own, and the one that a service could roll back to.
    pub fn specs(&self) -> impl Iterator<Item = &Arc<RunSpec>> {
        std::iter::once(&self.spec)
            .chain(self.serving.iter().flat_map(|serving| &serving.previous).map(|previous| &previous.spec))
    }

    /// An item shares its parent's.
    pub fn has_own_spec(&self) -> bool {
        self.parent.is_none() || self.kind == RunType::Service
    }

    /// Where its end is to be announced. An array's items are announced as one.
    pub fn notify_url(&self) -> Option<&str> {
        self.spec.notify.as_deref().filter(|_| self.parent.is_none() || self.spec.array.is_none())
    }

    pub fn submitted_at(&self) -> Timestamp {
        self.submitted_at
    }

    pub fn finished_at(&self) -> Option<Timestamp> {
        if let State::Finished(ending) = &self.state { Some(ending.at) } else { None }
    }

    pub fn reason(&self) -> Option<Reason> {
        if let State::Finished(ending) = &self.state { Some(ending.reason) } else { None }
    }

    /// Of an array or a schedule: how many items it has yet to make.
    pub fn items_to_come(&self) -> Option<u32> {
        self.family.as_ref().map(|family| family.pending.count())
    }

    /// Only while it is in the queue for room.
    pub fn queued_since(&self) -> Option<Timestamp> {
        if let State::Queued { since, .. } = self.state { Some(since) } else { None }
    }

    pub fn status(&self) -> Status {
        match &self.state {
            State::Waiting { .. } | State::BackingOff { .. } | State::Queued { .. } => Status::Queued,
            State::Parenting => self.family.as_ref().map_or(Status::Queued, Family::status),
            State::Serving => self.serving.as_deref().map_or(Status::Queued, Serving::status),
            State::Placed(placed) if placed.ending().is_some() => Status::Stopping,
            State::Placed(_) if self.silent().is_some() => Status::Unreachable,
            State::Placed(_) if self.has_started() => Status::Running,
            State::Placed(_) => Status::Starting,
            State::Finished(ending) => ending.status,
        }
    }

    /// The last attempt of each rank.
    pub(crate) fn current(&self) -> impl Iterator<Item = &Attempt> + Clone {
        self.jobs.iter().filter_map(|job| job.attempts.last())
    }

    /// The attempts that hold resources, with their ranks.
    pub fn live(&self) -> impl Iterator<Item = (usize, &Attempt)> {
        self.current().enumerate().filter(|(_, attempt)| attempt.is_live())
    }

    fn silent(&self) -> Option<&Attempt> {
        self.current().find(|attempt| attempt.is_live() && attempt.silent_since.is_some())
    }

    fn has_started(&self) -> bool {
        self.current().all(|attempt| attempt.started_at.is_some())
    }

    pub(crate) fn port(&self) -> Option<u16> {
        if let State::Placed(placed) = &self.state { placed.port } else { None }
    }

    /// Of a gang whose last try has failed.
    pub fn failed_job(&self) -> Option<(usize, &Attempt)> {
        let rank = *self.decisive_ranks.last().filter(|_| self.jobs.len() > 1)?;
        let attempt = self.jobs[rank].attempts.get(self.decisive_ranks.len() - 1)?;
        attempt
            .outcome
            .as_ref()
            .filter(|outcome| {
                !outcome.succeeded() && !matches!(outcome.reason, Reason::StoppedByUser | Reason::Preempted)
            })
            .map(|_| (rank, attempt))
    }

    pub(crate) fn message(&self) -> String {
        let placed = match &self.state {
            State::BackingOff { message, .. } | State::Queued { message, .. } => return message.clone(),
            State::Finished(ending) => return ending.message.clone(),
            State::Waiting { after } => {
                return format!("waiting for {} to succeed", show_names(after.iter().map(|(_, name)| name.as_str())));
            }
            State::Parenting => return self.family.as_ref().map(Family::summary).unwrap_or_default(),
            State::Serving => return self.serving.as_deref().map(Serving::message).unwrap_or_default(),
            State::Placed(placed) => placed,
        };
        let hosts = show_names(self.live().map(|(_, attempt)| attempt.host_name.as_str()));
        let preemption = placed.preempted_for.as_ref().map(|name| format!("preempted for {name}; "));
        let cause = placed.ended_by.map(|rank| self.blame(rank) + "; ").or(preemption).unwrap_or_default();
        match (self.silent().map(|attempt| &attempt.host_name), placed.ending()) {
            (Some(host), Some(_)) => format!("{cause}{host} does not answer; the job is stopped when it does"),
            (Some(host), None) => {
                format!("{host} does not answer; the job may still be running, and keeps its resources")
            }
            (None, Some(Stop::Abort)) => format!("{cause}being killed on {hosts}"),
            (None, Some(Stop::Graceful)) => format!("{cause}stopping on {hosts}"),
            (None, None) if let Some(cause) = self.vitals().and_then(Vitals::complaint) => {
                format!("not ready on {hosts}: {cause}")
            }
            (None, None) if self.has_started() => format!("running on {hosts}"),
            (None, None) => {
                let mut waiting = self.current().filter(|attempt| attempt.started_at.is_none());
                let detail =
                    waiting.find_map(|attempt| Some(format!("{}: {}", attempt.host_name, attempt.detail.as_ref()?)));
                format!("starting on {}", detail.unwrap_or(hosts))
            }
        }
    }

    /// When a silent attempt is sure to have stopped itself.
    pub(crate) fn lease_end(&self, attempt: &Attempt) -> Option<Timestamp> {
        let span = Duration::from_secs(self.spec.lost_after? + self.spec.stop_duration);
        Some(attempt.silent_since?.after(span + span / 1000 + LEASE_MARGIN))
    }

    /// When the run next needs attention with no input.
    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        match self.state {
            State::BackingOff { until, .. } => Some(until),
            State::Queued { since, .. } => self.longest_wait().map(|limit| since.after(limit)),
            State::Placed(_) => self.live().filter_map(|(_, attempt)| self.lease_end(attempt)).min(),
            State::Parenting => self.family.as_ref()?.due,
            State::Waiting { .. } | State::Serving | State::Finished(_) => None,
        }
    }

    pub(crate) fn longest_wait(&self) -> Option<Duration> {
        let retry = self.spec.retry.as_ref().filter(|retry| retry.covers(RetryEvent::NoCapacity))?;
        // A preemption is no failure to find room.
        let was_preempted = self
            .current()
            .any(|attempt| attempt.outcome.as_ref().is_some_and(|outcome| outcome.reason == Reason::Preempted));
        retry.duration.filter(|_| !was_preempted).map(Duration::from_secs)
    }

    /// Adds to the history if the status has changed.
    pub(crate) fn note(&mut self, now: Timestamp) {
        let status = self.status();
        if self.history.last().is_none_or(|last| last.status != status) {
            self.record(Event { at: now, status, message: self.message(), user: None });
        }
    }

    /// Changes of status and entries each have a limit, past which all but their first roll.
    pub(crate) fn record(&mut self, event: Event) {
        let alike = (0..self.history.len()).filter(|place| self.history[*place].user.is_some() == event.user.is_some());
        if let Some(place) = alike.clone().nth(MAX_HISTORY / 10).filter(|_| alike.count() >= MAX_HISTORY) {
            self.history.remove(place);
        }
        self.history.push(event);
        self.fresh_history += 1;
    }

    /// With its cost as it was when that was last stored.
    pub fn view(&self) -> RunView {
        self.view_at(Timestamp(0))
    }

    /// Without the spec.
    pub fn view_at(&self, now: Timestamp) -> RunView {
        let ending = if let State::Finished(ending) = &self.state { Some(ending) } else { None };
        let job_view = |(job, index): (&Job, u32)| JobView {
            id: job.id,
            index,
            attempts: job.attempts.iter().zip(1..).map(|(attempt, number)| attempt.view(number)).collect(),
        };
        let attempts = || self.jobs.iter().flat_map(|job| &job.attempts);
        let serving = self.serving.as_deref();
        RunView {
            id: self.id,
            name: self.name.clone(),
            kind: self.kind,
            parent: self.parent.map(|parent| parent.id),
            project: self.project.clone(),
            user: self.user.clone(),
            status: self.status(),
            exit_code: ending.and_then(|ending| ending.exit_code),
            reason: ending.map(|ending| ending.reason),
            message: self.message(),
            attempts: self
                .family
                .as_ref()
                .map(|family| family.attempts)
                .or(serving.map(|serving| serving.made))
                .unwrap_or(attempts().count().try_into().unwrap_or(u32::MAX)),
            url: serving.map(|serving| serving.url.clone()),
            service: serving.map(Serving::view),
            items: self.family.as_ref().map(Family::counts),
            failed_job: self.failed_job().map(|(rank, _)| rank),
            last_lines: Vec::new(),
            priority: self.priority,
            resources: self.resources.clone(),
            submitted_at: self.submitted_at,
            started_at: attempts()
                .filter_map(|attempt| attempt.started_at)
                .min()
                .or(self.family.as_ref().and_then(|family| family.started_at))
                .or(serving.and_then(|serving| serving.started_at)),
            finished_at: ending.map(|ending| ending.at),
            cost: self.meter.cost(ending.map_or(now, |ending| ending.at)),
            price: ending.map_or(self.meter.price, |_| 0.0),
            warnings: self.warnings.clone(),
            jobs: self
                .jobs
                .iter()
                .filter(|_| self.family.is_none() && serving.is_none())
                .zip(0..)
                .map(job_view)
                .collect(),
            history: self.history.clone(),
            spec: None,
        }
    }
}

/// The first few by name.
pub(crate) fn show_names<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let first = names.by_ref().take(3).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

impl Attempt {
    pub(crate) fn new(id: AttemptId, host: &crate::host::Host, allocation: Allocation, now: Timestamp) -> Self {
        let cpu_millis = u64::from(host.record.inventory.cpus) * 1000;
        Self {
            id,
            host: host.record.id,
            host_name: host.record.name.clone(),
            choice: 0,
            address: host.address.unwrap_or(std::net::Ipv4Addr::LOCALHOST.into()),
            is_slice: host.blocks.is_some_and(|blocks| allocation.cpu_millis + u64::from(blocks) <= cpu_millis),
            placed_at: now,
            passed: None,
            allocation,
            detail: None,
            is_prepared: false,
            silent_since: None,
            started_at: None,
            outcome: None,
            is_written_off: false,
            vitals: None,
        }
    }

    pub(crate) fn is_live(&self) -> bool {
        self.outcome.is_none()
    }

    fn view(&self, number: u32) -> AttemptView {
        let outcome = self.outcome.as_ref();
        AttemptView {
            id: self.id,
            number,
            host: self.host_name.clone(),
            allocation: self.allocation.clone(),
            started_at: self.started_at,
            finished_at: outcome.map(|outcome| outcome.finished_at),
            exit_code: outcome.and_then(|outcome| outcome.exit_code),
            reason: outcome.map(|outcome| outcome.reason),
            message: outcome.map(|outcome| outcome.message.clone()),
            log_size: outcome.filter(|_| !self.is_written_off).map(|outcome| outcome.log_size),
            has_outputs: outcome.is_some_and(|outcome| outcome.has_outputs),
        }
    }
}
