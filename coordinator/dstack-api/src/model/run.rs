//! A run with its jobs, as dstack shows it. What it has no status for goes into `status_message`.

use berth_protocol::{
    api::{AttemptView, HostView, JobView, RunView, Status},
    attempt::Reason,
    spec::RunSpec,
};
use serde_json::{Value, json};

use super::{escaped, machines, spec_out};
use crate::ids::{Try, Uuid};

/// A run, and of a service the replicas that are shown, in order.
pub struct Family {
    pub run: RunView,
    pub replicas: Vec<RunView>,
}

/// How much of each run the client has asked for.
#[derive(Clone, Copy)]
pub struct Detail {
    pub has_jobs: bool,
    /// The last so many of each job.
    pub tries: usize,
}

impl Detail {
    pub const FULL: Self = Self { has_jobs: true, tries: 100 };
}

/// A job's status and `termination_reason`.
fn ending(reason: Option<Reason>, exit_code: Option<i32>) -> (&'static str, &'static str) {
    match reason.unwrap_or(Reason::Unknown) {
        Reason::Exited if exit_code == Some(0) => ("done", "done_by_runner"),
        Reason::Exited | Reason::OutOfMemory => ("failed", "container_exited_with_error"),
        Reason::ImagePullFailed | Reason::StartFailed => ("failed", "creating_container_error"),
        Reason::Interrupted | Reason::Preempted | Reason::GpuFailed => ("failed", "interrupted_by_no_capacity"),
        Reason::NoCapacity => ("failed", "failed_to_start_due_to_no_capacity"),
        Reason::StoppedByUser => ("terminated", "terminated_by_user"),
        Reason::MaxDuration => ("terminated", "max_duration_exceeded"),
        Reason::LowUtilization => ("terminated", "terminated_due_to_utilization_policy"),
        Reason::Inactivity => ("terminated", "inactivity_duration_exceeded"),
        Reason::Retired => ("terminated", "scaled_down"),
        Reason::PeerEnded | Reason::MaxCost => ("terminated", "terminated_by_server"),
        Reason::Unready | Reason::DependencyFailed | Reason::Unknown => ("failed", "executor_error"),
    }
}

fn ending_words(reason: Option<Reason>, exit_code: Option<i32>) -> String {
    match (reason, exit_code) {
        (Some(Reason::Exited), Some(code)) => format!("exited ({code})"),
        (Some(Reason::StoppedByUser), _) => "stopped".into(),
        (reason, _) => json!(reason).as_str().unwrap_or("error").replace('_', " "),
    }
}

/// The run's status, and that of a job that has not ended.
fn statuses(run: &RunView) -> (&'static str, &'static str) {
    match run.status {
        Status::Queued if run.attempts > 0 => ("pending", "submitted"),
        Status::Queued => ("submitted", "submitted"),
        Status::Starting => ("provisioning", "pulling"),
        Status::Running | Status::Unreachable => ("running", "running"),
        Status::Stopping => ("terminating", "terminating"),
        Status::Succeeded => ("done", "done"),
        Status::Failed => ("failed", "failed"),
        Status::Stopped => ("terminated", "terminated"),
    }
}

fn words(run: &RunView) -> String {
    match run.status {
        _ if run.items.is_some() => escaped(&format!("{}: {}", statuses(run).0, run.message)),
        Status::Queued => escaped(&format!("queued: {}", run.message)),
        Status::Unreachable => "unreachable".into(),
        status if status.is_finished() => ending_words(run.reason, run.exit_code),
        _ => statuses(run).0.into(),
    }
}

/// With no attempt, it stands for the run as it waits, or as it ended without one.
fn submission(owner: &RunView, attempt: Option<&AttemptView>, hosts: &[HostView]) -> Value {
    let ended = attempt.filter(|attempt| attempt.finished_at.is_some());
    let (finished_at, reason, exit_code, message) = match (ended, attempt) {
        (Some(it), _) => (it.finished_at, it.reason, it.exit_code, it.message.as_deref()),
        (None, None) if owner.status.is_finished() => {
            (owner.finished_at, owner.reason, owner.exit_code, Some(&*owner.message))
        }
        (None, _) => (None, None, None, None),
    };
    let (status, termination_reason) = ending(reason, exit_code);
    let place = |it: &AttemptView| {
        machines::provisioning_data(&it.host, hosts.iter().find(|host| host.name == it.host), &it.allocation)
    };
    let started_at = attempt.and_then(|it| it.started_at);
    json!({
        "status": if ended.is_some() { status } else { statuses(owner).1 },
        "status_message": if ended.is_some() { ending_words(reason, exit_code) } else { words(owner) },
        "termination_reason": finished_at.map(|_| termination_reason), "termination_reason_message": message.map(escaped),
        "error": message.filter(|_| status == "failed" && reason != Some(Reason::Exited)).map(escaped),
        "exit_status": exit_code, "finished_at": finished_at,
        "submitted_at": started_at.filter(|_| attempt.is_some_and(|it| it.number > 1)).unwrap_or(owner.submitted_at),
        "last_processed_at": finished_at.or(started_at).unwrap_or(owner.submitted_at),
        "job_provisioning_data": attempt.map(place),
    })
}

impl Family {
    /// Each run that has jobs of its own, with its number if it is a replica.
    pub fn owners(&self) -> Vec<(&RunView, Option<u32>)> {
        match &self.replicas[..] {
            [] => vec![(&self.run, None)],
            replicas => replicas.iter().map(|replica| (replica, self.run.id.index_of(replica.id))).collect(),
        }
    }

    pub fn host_names(&self) -> impl Iterator<Item = &str> {
        let jobs = std::iter::once(&self.run).chain(&self.replicas).flat_map(|run| &run.jobs);
        jobs.filter_map(|job| job.attempts.last()).map(|attempt| attempt.host.as_str())
    }

    /// dstack counts them from 0.
    fn deployment(&self, replica: Option<u32>) -> u32 {
        let Some(service) = &self.run.service else { return 0 };
        let own = service.replicas.iter().find(|it| Some(it.number) == replica);
        own.map_or(service.version, |it| it.version).saturating_sub(1)
    }

    /// Never none, since the client looks at the last one.
    fn submissions(
        &self,
        (owner, replica): (&RunView, Option<u32>),
        job: Option<&JobView>,
        tries: usize,
        hosts: &[HostView],
    ) -> Vec<Value> {
        let attempts = job.map_or(&[][..], |job| &job.attempts);
        let mut all: Vec<_> = attempts.iter().map(|attempt| (attempt.number, Some(attempt))).collect();
        // It waits for a retry, or it was stopped or given up while it did.
        let is_past = |last: &&AttemptView| {
            let has_ended_otherwise =
                owner.status.is_finished() && owner.jobs.len() == 1 && owner.reason != last.reason;
            last.finished_at.is_some() && (owner.status == Status::Queued || has_ended_otherwise)
        };
        all.extend(attempts.is_empty().then_some((u32::from(owner.items.is_none()), None)));
        all.extend(attempts.last().filter(is_past).map(|last| (last.number + 1, None)));
        let numbered = |(number, attempt): &(u32, Option<&AttemptView>)| {
            let mut shown = submission(owner, *attempt, hosts);
            shown["id"] = json!(Try { replica, job: job.map_or(0, |job| job.index), attempt: *number }.id(self.run.id));
            shown["submission_num"] = number.saturating_sub(1).into();
            shown["deployment_num"] = self.deployment(replica).into();
            shown
        };
        all[all.len().saturating_sub(tries.max(1))..].iter().map(numbered).collect()
    }

    fn jobs(&self, spec: &RunSpec, tries: usize, hosts: &[HostView]) -> Vec<Value> {
        let (mut jobs, replica) = (Vec::new(), spec.first_replica());
        for (place, owner) in self.owners().into_iter().enumerate() {
            let own = if owner.0.items.is_some() { &[][..] } else { &owner.0.jobs };
            for job in own.iter().map(Some).chain(own.is_empty().then_some(None)) {
                jobs.push(json!({
                    "job_spec": spec_out::job_spec(replica.as_ref().unwrap_or(spec), &self.run.name, place, job.map_or(0, |job| job.index)),
                    "job_submissions": self.submissions(owner, job, tries, hosts),
                }));
            }
        }
        jobs
    }

    fn service(&self, spec: &RunSpec) -> Option<Value> {
        let (url, access) = (self.run.url.as_ref()?, &spec.service.as_ref()?.access);
        let model = access.model.as_ref().map(|model| {
            let base_url = match url.starts_with('/') {
                true => format!("/proxy/models/{}/", self.run.project),
                false => format!("{}{}", url.trim_end_matches('/'), model.prefix),
            };
            json!({"name": model.name, "base_url": base_url, "type": "chat"})
        });
        Some(json!({"url": url, "model": model}))
    }

    pub fn show(&self, detail: Detail, hosts: &[HostView]) -> Value {
        let (run, spec) = (&self.run, self.run.spec.clone().unwrap_or_default());
        let jobs = if detail.has_jobs { self.jobs(&spec, detail.tries, hosts) } else { Vec::new() };
        // The client shows this one's words for a run that has ended.
        let telling = jobs.get(run.failed_job.unwrap_or(0)).and_then(|job| job["job_submissions"].as_array()?.last());
        let termination_reason = match run.status {
            Status::Succeeded => Some("all_jobs_done"),
            Status::Failed => Some("job_failed"),
            Status::Stopped => Some("stopped_by_user"),
            _ => None,
        };
        let is_an_error = run.status == Status::Failed && run.reason != Some(Reason::Exited);
        json!({
            "id": Uuid::new(run.id.0), "project_name": run.project, "user": run.user, "cost": run.cost, "deleted": false,
            "submitted_at": run.submitted_at, "last_processed_at": run.history.last().map_or(run.submitted_at, |event| event.at),
            "status": statuses(run).0, "termination_reason": termination_reason,
            "status_message": if run.status.is_finished() { statuses(run).0.into() } else { words(run) },
            "error": is_an_error.then(|| escaped(&run.message)),
            "run_spec": spec_out::run_spec(&spec, &run.name), "latest_job_submission": telling, "jobs": jobs,
            "service": self.service(&spec), "deployment_num": self.deployment(None),
        })
    }
}
