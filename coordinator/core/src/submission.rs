//! What becomes of a spec that a user submits, or would.

use std::sync::Arc;

use berth_protocol::{
    api::{LOCAL_FLEET, Plan, Status},
    id::{HostId, JobId, RunId},
    spec::RunSpec,
    time::Timestamp,
};

use crate::{
    accounts::Owner,
    cluster::Cluster,
    demand::Demand,
    explain::show_order,
    host::Host,
    placement::Applicant,
    queue::Request,
    queue::{Ticket, Wait},
    refusals::Refusal,
    run::show_names,
    run::{Job, Run, State},
};

const MAX_PLANNED_OFFERS: usize = 100;

pub struct NewRun {
    pub id: RunId,
    pub project: String,
    pub user: String,
    /// Already validated.
    pub spec: Arc<RunSpec>,
    pub sealed_secrets: Option<String>,
    /// The runs of its `after`, as they were stored.
    pub after: Vec<(RunId, String, Status)>,
}

impl Cluster {
    /// The coordinator's own machine, if a host job was submitted from there.
    pub(crate) fn callers_host(&self, spec: &RunSpec) -> Option<&Host> {
        let caller = spec.caller.as_ref()?;
        self.local_host().filter(|host| caller.host.as_ref().is_none_or(|name| *name == host.record.inventory.hostname))
    }

    /// The host on which a host job can run in its caller's folder.
    pub(crate) fn home_for(&self, owner: &Owner, spec: &RunSpec) -> Option<HostId> {
        let demand = || Demand::of(spec, &[None], false, self.barred(&owner.project, &owner.user, spec));
        let fits = |host: &&Host| demand().choices.iter().flatten().any(|need| need.fit_ever(host).is_ok());
        self.callers_host(spec).filter(|_| spec.node_count() == 1).filter(fits).map(|host| host.record.id)
    }

    /// Its jobs, still without ids, if the hosts could ever take them.
    pub(crate) fn jobs_for(&self, owner: Owner, spec: &RunSpec) -> Result<(Vec<Job>, Request), Refusal> {
        spec.fleets.iter().filter(|name| *name != LOCAL_FLEET).try_for_each(|name| self.fleet(name).map(drop))?;
        let in_place = self.home_for(&owner, spec).filter(|_| spec.uploads.is_empty());
        let job = |(volumes, home): (_, Option<_>)| Job {
            id: JobId(0),
            volumes,
            home: home.or(in_place),
            attempts: Vec::new(),
        };
        let jobs: Vec<_> = self.find_volumes(&owner.project, spec)?.into_iter().map(job).collect();
        let barred = self.barred(&owner.project, &owner.user, spec);
        let request = Request::of(owner, spec, &jobs, barred.clone());
        self.check_rentable(spec, &request.demand)?;
        let fits = self.check_ever_fits(spec, &request.demand);
        let has_a_fleet = || self.fleet_names().any(|fleet| request.demand.choices[0][0].may_use(fleet));
        if let Some(message) =
            self.cap_in_the_way(&request.owner.project, &request.demand).filter(|_| fits.is_err() || !has_a_fleet())
        {
            let hint = "an admin raises it in the fleet's file, or with `berth project set --max-cost`".into();
            return Err(Refusal::OverQuota { message, hint });
        }
        if !barred.is_empty() {
            self.check_policy(&request.owner, spec, &jobs, &barred, fits.is_ok())?;
        }
        fits?;
        self.check_quota(&request).map(|()| (jobs, request))
    }

    /// The caller has made sure that no finished run has this id.
    pub fn submit(&mut self, new: NewRun, now: Timestamp) -> Result<(), Refusal> {
        let NewRun { id, project, user, spec, sealed_secrets, after } = new;
        if self.runs.contains_key(&id) {
            return Ok(());
        }
        if self.names.len() >= self.settings.max_unfinished_runs {
            return Err(Refusal::QueueFull { limit: self.settings.max_unfinished_runs });
        }
        self.index.refresh(&mut self.hosts);
        let owner = Owner { project: project.as_str().into(), user: user.as_str().into() };
        self.check_service(&owner, &spec)?;
        let first_replica = spec.first_replica();
        let (mut jobs, request) = self.jobs_for(owner, first_replica.as_ref().unwrap_or(&spec))?;
        jobs.iter_mut().for_each(|job| job.id = JobId(self.random.u128(..)));
        let is_taken = |name: &String| self.names.contains_key(&(project.clone(), name.clone()));
        let mut sequence = self.last_sequence + 1;
        while spec.name.is_none() && is_taken(&format!("run-{sequence}")) {
            sequence += 1;
        }
        let name = spec.name.clone().unwrap_or_else(|| format!("run-{sequence}"));
        if is_taken(&name) {
            return Err(Refusal::NameTaken { name });
        }
        let mut run = Run {
            id,
            sequence,
            age: sequence,
            parent: None,
            family: None,
            serving: None,
            name,
            project,
            user,
            kind: spec.kind,
            priority: spec.priority,
            resources: spec.resources_of(0, 0).clone(),
            sealed_secrets,

            submitted_at: now,
            state: State::Waiting { after: after.iter().map(|(id, name, _)| (*id, name.clone())).collect() },
            jobs,
            decisive_ranks: Vec::new(),
            warnings: spec.warnings(),
            history: Vec::new(),
            fresh_history: 0,
            meter: Default::default(),
            barred: Arc::default(),
            spec,
        };
        if after.is_empty() {
            run.begin(now);
        }
        for (id, name, stored) in after {
            let status = self.runs.get(&id).map_or(stored, Run::status);
            status.is_finished().then(|| run.hear_of(id, &name, status, now));
        }
        request.demand.needs().for_each(|need| self.index.mix.note(need));
        self.last_sequence = sequence;
        self.admit_run(run, now);
        self.tend(id, now);
        Ok(())
    }

    pub(crate) fn admit_run(&mut self, mut run: Run, now: Timestamp) {
        run.note(now);
        self.changed.insert(run.id);
        self.changes.submitted.insert(run.id);
        self.note_service_news(&run);
        self.insert(run);
    }

    pub fn plan(&self, project: &str, user: &str, spec: RunSpec, now: Timestamp) -> Result<Plan, Refusal> {
        let (owner, first_replica) = (Owner { project: project.into(), user: user.into() }, spec.first_replica());
        self.check_service(&owner, &spec)?;
        let (jobs, request) = self.jobs_for(owner, first_replica.as_ref().unwrap_or(&spec))?;
        let (ticket, budget) =
            (Ticket::new(spec.priority, self.last_sequence + 1, RunId(0)), self.budget(RunId(0), &request, now));
        let applicant = Applicant {
            request: &request,
            image: spec.image.as_deref(),
            budget: if spec.preemptible { u64::MAX } else { budget },
            now,
        };
        let seats = request.demand.choices.iter().enumerate().find_map(|(choice, ranks)| {
            let fitting = if let [need] = &ranks[..] { self.index.scan(need, &self.hosts) } else { Vec::new() };
            self.seat(&applicant, choice, fitting.into_iter().find(|host| !self.holds.contains_key(host)))
        });
        let is_over = request.demand.choices.iter().all(|ranks| Demand::gpu_millis(ranks) > applicant.budget);
        let quote = match seats {
            None if !is_over => self.quote(first_replica.as_ref().unwrap_or(&spec), &jobs, &request.demand, now),
            _ => Err(None),
        };
        let (host, allocation, message) = match seats {
            _ if !spec.after.is_empty() => {
                (None, None, format!("waits for {} to succeed", show_names(spec.after.iter().map(String::as_str))))
            }
            _ if !spec.schedule.is_empty() => (None, None, format!("runs at {}, in UTC", spec.schedule.join(" and "))),
            Some(ranks) => {
                let (first, names) =
                    (&self.hosts[&ranks[0].host], ranks.iter().map(|rank| self.hosts[&rank.host].record.name.as_str()));
                (
                    Some(first.record.name.clone()),
                    Some(first.allocation_of(&ranks[0].grant)),
                    format!("starts now on {}", show_names(names)),
                )
            }
            None if let Ok(ways) = &quote => (None, None, show_order(&ways[0])),
            None => {
                let lack = quote.clone().err().flatten().filter(|_| !self.could_be_placed(&request.demand));
                let cause = || self.show_wait(&request, if is_over { Wait::Quota } else { Wait::Room });
                let cause = lack.map_or_else(cause, |lack| format!("waiting for {lack}"));
                (None, None, format!("queued at position {}, {cause}", self.position(ticket, &request.owner, now)))
            }
        };
        let namesake = spec.name.clone().and_then(|name| self.names.get(&(project.into(), name)));
        let existing = namesake
            .and_then(|id| self.run(*id))
            .map(|run| berth_protocol::api::RunView { spec: Some(run.spec.clone()), ..run.view() });
        Ok(Plan {
            is_at_home: self.home_for(&request.owner, &spec).is_some(),
            offers: quote
                .into_iter()
                .flatten()
                .filter_map(|way| way.into_iter().next())
                .take(MAX_PLANNED_OFFERS)
                .collect(),
            warnings: spec.warnings(),
            spec,
            host,
            allocation,
            message,
            existing,
        })
    }
}
