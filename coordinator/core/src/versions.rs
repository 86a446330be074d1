//! What users ask of a service: a first version, a new one, or the one before.

use std::sync::Arc;

use berth_protocol::{
    api::Event,
    id::RunId,
    serving::{MODELS_NAME, label},
    spec::RunSpec,
    time::Timestamp,
};

use crate::{
    accounts::Owner,
    cluster::Cluster,
    refusals::Refusal,
    rollout::Course,
    run::{Run, State},
    service::{Previous, Serving},
};

pub struct NewVersion {
    pub from_version: u32,
    pub spec: Arc<RunSpec>,
    /// The same text as before, if the secrets are the same.
    pub sealed_secrets: Option<String>,
    pub restart: bool,
}

pub(crate) fn refuse<T>(message: String, hint: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::Service { message, hint: hint.into() })
}

/// Each group starts with as many as the group in its place has now.
fn course(version: u32, spec: &RunSpec, before: &[u32]) -> Course {
    let groups = spec.replica_groups().iter().enumerate();
    let wanted = groups
        .map(|(place, group)| before.get(place).copied().unwrap_or(0).clamp(group.replicas.min, group.replicas.max));
    Course { version, wanted: wanted.collect(), ..Course::default() }
}

impl Serving {
    pub fn first(spec: &RunSpec) -> Self {
        Self { current: course(1, spec, &[]), last_version: 1, ..Self::default() }
    }
}

impl Cluster {
    /// Passes any other run.
    pub(crate) fn check_service(&self, owner: &Owner, spec: &RunSpec) -> Result<(), Refusal> {
        let Some(service) = &spec.service else { return Ok(()) };
        service.groups.iter().try_for_each(|group| self.jobs_for(owner.clone(), &spec.for_replica(group)).map(drop))?;
        self.gateway_for(&service.gateway)?;
        let Some(name) = &spec.name else { return Ok(()) };
        let own = label(&owner.project, name);
        if own == label(&owner.project, MODELS_NAME) {
            return refuse(format!("{own} is the host name of a gateway's model endpoint"), "choose another name");
        }
        let waiting = self.dependents.iter().map(|(_, dependent)| dependent);
        let mut others = self
            .services
            .keys()
            .chain(waiting)
            .filter_map(|id| self.runs.get(id))
            .filter(|run| run.spec.service.is_some());
        match others
            .find(|run| label(&run.project, &run.name) == own && (&*run.project, &run.name) != (&*owner.project, name))
        {
            Some(run) => {
                refuse(format!("the service {} has the host name {own} already", run.name), "choose another name")
            }
            None => Ok(()),
        }
    }

    fn service(&self, id: RunId) -> Result<(&Run, &Serving), Refusal> {
        let run = self.runs.get(&id).filter(|run| run.state == State::Serving);
        match run.and_then(|run| Some((run, run.serving.as_deref().filter(|serving| serving.ending.is_none())?))) {
            Some(found) => Ok(found),
            None => refuse(
                format!("{} is not a service that is running", run.map_or("the run", |run| &run.name)),
                "start one with `berth apply`",
            ),
        }
    }

    pub fn update_service(&mut self, id: RunId, new: NewVersion, now: Timestamp) -> Result<(), Refusal> {
        self.index.refresh(&mut self.hosts);
        let (run, serving) = self.service(id)?;
        match serving.current.version {
            version if version == new.from_version => {}
            _ if run.spec == new.spec => return Ok(()),
            version => {
                return refuse(
                    format!("{} has changed to version {version} meanwhile", run.name),
                    "apply the file again",
                );
            }
        }
        self.check_service(&run.owner(), &new.spec)?;
        let course = course(serving.last_version + 1, &new.spec, &serving.current.wanted);
        // A version that never worked is nothing to fall back on, or to return to.
        let keeps_previous =
            !serving.current.is_proven && serving.previous.as_ref().is_some_and(|old| old.course.is_proven);
        let next = Previous { course, spec: new.spec, sealed_secrets: new.sealed_secrets };
        self.switch(id, next, keeps_previous, new.restart, now);
        Ok(())
    }

    pub fn roll_back(&mut self, id: RunId, to_version: Option<u32>, now: Timestamp) -> Result<(), Refusal> {
        let (run, serving) = self.service(id)?;
        if to_version == Some(serving.current.version) {
            return Ok(());
        }
        let Some(old) =
            serving.previous.as_ref().filter(|old| to_version.is_none_or(|version| version == old.course.version))
        else {
            return refuse(
                format!("{} has no such version to return to; only the one before is kept", run.name),
                "apply the file that you want",
            );
        };
        let next = Previous { course: course(old.course.version, &old.spec, &serving.current.wanted), ..old.clone() };
        self.switch(id, next, false, false, now);
        Ok(())
    }

    /// Replicas that would be started the same way pass to the next version as they are.
    fn switch(&mut self, id: RunId, next: Previous, keeps_previous: bool, restart: bool, now: Timestamp) {
        let (Previous { course, spec, sealed_secrets }, mut serving) =
            (next, self.runs[&id].serving.clone().unwrap_or_default());
        let kinds: Vec<_> = spec.replica_groups().iter().map(|group| spec.for_replica(group)).collect();
        for member in &mut serving.members {
            if let Some(label) = member.formerly.take().filter(|_| keeps_previous) {
                (member.view.version, member.view.group) = label;
            }
        }
        for member in serving.members.iter_mut().filter(|member| !restart && !member.is_retired) {
            let replica =
                self.runs.get(&id.item(member.view.number)).filter(|run| run.sealed_secrets == sealed_secrets);
            let fits = |group: &usize| replica.is_some_and(|run| kinds.get(*group) == Some(&run.spec));
            if let Some(group) = std::iter::once(member.view.group).chain(0..kinds.len()).find(fits) {
                member.formerly = Some((member.view.version, member.view.group));
                (member.view.version, member.view.group) = (course.version, group);
            }
        }
        // Its own job never runs, and keeps its volumes from being deleted while it has no replica.
        let jobs = kinds.first().and_then(|kind| self.jobs_for(self.runs[&id].owner(), kind).ok());
        self.changes.respecified.insert(id);
        self.update(id, now, |run| {
            let message = format!(
                "rolling {} version {}",
                if course.version > serving.last_version { "out" } else { "back to" },
                course.version
            );
            (serving.last_version, serving.is_rolled_out) = (serving.last_version.max(course.version), false);
            (run.priority, run.resources, run.warnings) = (spec.priority, spec.resources.clone(), spec.warnings());
            let before = Previous {
                course: std::mem::replace(&mut serving.current, course),
                spec: std::mem::replace(&mut run.spec, spec),
                sealed_secrets: std::mem::replace(&mut run.sealed_secrets, sealed_secrets),
            };
            serving.previous = serving.previous.take().filter(|_| keeps_previous).or(Some(before));
            run.serving = Some(serving);
            jobs.into_iter().for_each(|(jobs, _)| run.jobs = jobs);
            run.record(Event { at: now, status: run.status(), message, user: None });
        });
    }
}
