//! Keeps each service's replicas as [`scaling`] and [`rollout`] want them.

use std::{sync::Arc, time::Duration};

use berth_protocol::{
    api::{Event, Status},
    attempt::Reason,
    id::{HostId, JobId, RunId},
    serving::{ReplicaView, Traffic},
    spec::RunSpec,
    time::Timestamp,
    units::show_duration,
};

use crate::{
    cluster::Cluster,
    families::Parent,
    rollout,
    run::{Ending, Job, Run, State},
    scaling::{self, Meter, Trend},
    service::{Member, Serving},
};

/// A replica that was ready this long starts a new streak of failures.
const STEADY_SPAN: Duration = Duration::from_secs(60);
/// After so many, a service that has never served fails, unless it has `retry`.
const MAX_FIRST_FAILURES: u32 = 3;

/// What is known of a service and not stored.
pub struct Watch {
    pub meter: Meter,
    /// By group.
    trends: Vec<Trend>,
    pub alarm: Option<Timestamp>,
}

/// One look at one service.
struct Round {
    id: RunId,
    spec: Arc<RunSpec>,
    serving: Serving,
    now: Timestamp,
    events: Vec<String>,
    alarms: Vec<Timestamp>,
    /// The replicas that it stops, each with the cause.
    dismissals: Vec<(u32, Reason, String)>,
}

impl Cluster {
    /// `source` is a gateway's host, or nothing for the coordinator's own proxy.
    pub fn note_traffic(&mut self, source: Option<HostId>, traffic: &[Traffic], now: Timestamp) {
        if source.is_some_and(|host| self.gateways.values().all(|gateway| gateway.host != host)) {
            return;
        }
        for traffic in traffic {
            if let Some(watch) = self.services.get_mut(&traffic.run) {
                watch.meter.note(source, *traffic, now);
                self.untended.insert(traffic.run);
            }
        }
    }

    pub(crate) fn tend_services(&mut self, now: Timestamp) {
        let due = self.services.iter().filter(|(_, watch)| watch.alarm.is_some_and(|alarm| alarm <= now));
        self.untended.extend(due.map(|(id, _)| *id));
        while let Some(id) = self.untended.pop_first() {
            match self.runs.get(&id).filter(|run| run.state == State::Serving) {
                Some(Run { spec, serving: Some(serving), .. }) => {
                    let (spec, serving) = (spec.clone(), Serving::clone(serving));
                    self.tend_service(Round {
                        id,
                        spec,
                        serving,
                        now,
                        events: Vec::new(),
                        alarms: Vec::new(),
                        dismissals: Vec::new(),
                    });
                }
                _ => self.changes.has_new_routes |= self.services.remove(&id).is_some(),
            }
        }
    }

    fn tend_service(&mut self, mut round: Round) {
        let (id, now) = (round.id, round.now);
        let mut watch = self.services.remove(&id).unwrap_or_else(|| Watch {
            meter: Meter::new(now),
            trends: Vec::new(),
            alarm: None,
        });
        self.review_members(&mut round);
        round.check_lifetime();
        if round.serving.ending.is_some() {
            round.serving.members.iter_mut().for_each(|member| member.is_retired = true);
        } else {
            round.scale(&mut watch, self.is_gateway_away(id));
            self.roll(&mut round);
        }
        let Round { mut serving, events, alarms, dismissals, .. } = round;
        for (number, reason, message) in dismissals {
            self.update(id.item(number), now, |run| {
                if let State::Placed(placed) = &mut run.state {
                    placed.dismissal = Some((reason, message));
                }
            });
        }
        for member in &mut serving.members {
            let replica = id.item(member.view.number);
            if member.is_retired {
                self.stop(replica, None, serving.is_aborted, now);
            }
            if let Some(run) = self.runs.get(&replica) {
                (member.view.status, member.view.message) = (run.status(), run.message());
                member.view.ready = run.status() == Status::Running && run.passes_probes();
            }
        }
        let (run, was_rolled_out) = (&self.runs[&id], serving.is_rolled_out);
        (serving.url, serving.model) = self.address_of(run, &serving);
        serving.note_completion();
        let news = (!was_rolled_out && serving.is_rolled_out && serving.previous.is_some())
            .then(|| format!("version {} is rolled out", serving.current.version));
        watch.alarm = alarms.into_iter().filter(|alarm| *alarm > now).min();
        self.services.insert(id, watch);
        self.update(id, now, |run| {
            if let Some(ending) = serving.ending.clone().filter(|_| serving.members.is_empty()) {
                run.state = State::Finished(Ending { at: now, ..ending });
            }
            let status = serving.status();
            run.serving = Some(Box::new(serving));
            events
                .into_iter()
                .chain(news)
                .for_each(|message| run.record(Event { at: now, status, message, user: None }));
        });
    }

    /// Lets go of those that have ended, and retires those that stay unready.
    fn review_members(&self, round: &mut Round) {
        let now = round.now;
        for mut member in std::mem::take(&mut round.serving.members) {
            let Some(run) = self.runs.get(&round.id.item(member.view.number)) else { continue };
            let ending = if let State::Finished(ending) = &run.state { Some(ending) } else { None };
            let last_chance = round.spec.service.as_ref().and_then(|service| run.last_chance(service));
            round.alarms.extend(last_chance.iter().map(|(at, _)| *at).chain(run.lost_at()));
            round.serving.started_at =
                round.serving.started_at.or(run.current().find_map(|attempt| attempt.started_at));
            round.serving.has_served |= run.passes_probes();
            let unready = last_chance.filter(|(at, _)| *at <= now).map(|(_, message)| Ending {
                status: Status::Failed,
                reason: Reason::Unready,
                exit_code: None,
                message,
                at: now,
            });
            if let Some(failure) = ending.filter(|ending| ending.reason != Reason::StoppedByUser).cloned().or(unready)
                && !member.is_retired
            {
                member.is_retired = true;
                round.dismissals.push((member.view.number, failure.reason, failure.message.clone()));
                round.note_failure(run, member.view.version, failure);
            }
            round.serving.members.extend(ending.is_none().then_some(member));
        }
    }

    fn roll(&mut self, round: &mut Round) {
        let (Round { id, now, .. }, serving) = (&*round, &round.serving);
        let (id, now) = (*id, *now);
        let active = serving.members.iter().filter(|member| !member.is_retired).filter_map(|member| {
            let run = self.runs.get(&id.item(member.view.number)).filter(|run| run.status() != Status::Stopping)?;
            Some(member.with(run.phase(now)))
        });
        let replicas: Vec<_> = active.collect();
        let serving = &mut round.serving;
        serving.current.note_progress(&replicas);
        let previous = serving.previous.as_ref().map(|previous| &previous.course);
        let steps = rollout::plan(&serving.current, previous, &replicas, now);
        round.alarms.extend(std::iter::once(&serving.current).chain(previous).filter_map(|course| course.paused_until));
        serving.members.iter_mut().for_each(|member| member.is_retired |= steps.stop.contains(&member.view.number));
        let cause = |replica: &rollout::Replica| match round.serving.current.version {
            version if version == replica.version => "the service had more replicas than it needs".into(),
            version => format!("gave way to version {version}"),
        };
        let surplus = replicas.iter().filter(|replica| steps.stop.contains(&replica.number));
        round.dismissals.extend(surplus.map(|replica| (replica.number, Reason::Retired, cause(replica))));
        let mut refused = std::collections::BTreeSet::new();
        for (version, group) in steps.start {
            if let Err(cause) = self.start_replica(id, &mut round.serving, version, group, now)
                && refused.insert(version)
            {
                round.serving.note_failure(version, cause, false, now);
            }
        }
    }

    fn start_replica(
        &mut self,
        id: RunId,
        serving: &mut Serving,
        version: u32,
        group: usize,
        now: Timestamp,
    ) -> Result<(), String> {
        self.index.refresh(&mut self.hosts);
        let (service, number) = (&self.runs[&id], serving.made);
        let old = serving.previous.as_ref().filter(|previous| previous.course.version == version);
        let (spec, sealed) =
            old.map_or((&service.spec, &service.sealed_secrets), |old| (&old.spec, &old.sealed_secrets));
        let spec = spec.for_replica(spec.replica_groups().get(group).ok_or("it has no such group")?);
        let (jobs, request) = self.jobs_for(service.owner(), &spec).map_err(|refusal| refusal.to_string())?;
        request.demand.needs().for_each(|need| self.index.mix.note(need));
        self.last_sequence += 1;
        let mut replica = Run {
            id: id.item(number),
            sequence: self.last_sequence,
            age: self.last_sequence,
            name: format!("{}[{number}]", service.name),
            parent: Some(Parent { id, sequence: service.sequence, index: number }),
            serving: None,
            priority: spec.priority,
            resources: spec.resources.clone(),
            spec: spec.into(),
            sealed_secrets: sealed.clone(),
            submitted_at: now,
            jobs: jobs.into_iter().map(|job| Job { id: JobId(self.random.u128(..)), ..job }).collect(),
            warnings: Vec::new(),
            history: Vec::new(),
            fresh_history: 0,
            meter: Default::default(),
            ..service.clone()
        };
        replica.begin(now);
        self.admit_run(replica, now);
        let view = ReplicaView { number, version, group, status: Status::Queued, ready: false, message: String::new() };
        serving.members.push(Member { view, is_retired: false, formerly: None });
        serving.made += 1;
        Ok(())
    }
}

impl Round {
    fn note_failure(&mut self, replica: &Run, version: u32, failure: Ending) {
        let (serving, now) = (&mut self.serving, self.now);
        let message = format!("{}: {}", replica.name, failure.message);
        let ready_at = replica.vitals().and_then(|vitals| vitals.first_ready_at);
        let was_steady = ready_at.is_some_and(|at| now.since(at) >= STEADY_SPAN);
        serving.note_failure(version, message.clone(), was_steady, now);
        self.events.push(message.clone());
        let most = self.spec.retry.as_ref().map_or(MAX_FIRST_FAILURES * serving.current.total().max(1), |retry| {
            retry.max_attempts.unwrap_or(u32::MAX)
        });
        if !serving.has_served && serving.current.failures >= most {
            let message = format!("no replica became ready in {} tries; {message}", serving.current.failures);
            serving.ending.get_or_insert(Ending { status: Status::Failed, message, ..failure });
        }
    }

    fn check_lifetime(&mut self) {
        let Some((start, limit)) = self.serving.started_at.zip(self.spec.max_duration.map(Duration::from_secs)) else {
            return;
        };
        self.alarms.push(start.after(limit));
        if start.after(limit) <= self.now {
            let message = format!("reached `max_duration` ({})", show_duration(limit));
            self.serving.ending.get_or_insert(Ending {
                status: Status::Failed,
                reason: Reason::MaxDuration,
                exit_code: None,
                message,
                at: self.now,
            });
        }
    }

    /// `is_blind` while its gateway cannot report, and may well be busy.
    fn scale(&mut self, watch: &mut Watch, is_blind: bool) {
        let (groups, serving, now) = (self.spec.replica_groups(), &mut self.serving, self.now);
        // A replica that a request has woken gets its chance, however long it takes to load.
        let is_loading =
            |member: &Member| !member.is_retired && !member.view.ready && member.view.status != Status::Queued;
        if is_blind
            || serving.members.iter().all(is_loading)
                && !serving.members.is_empty()
                && serving.current.trouble.is_none()
        {
            watch.meter.busy_at = now;
        }
        watch.trends.resize(groups.len(), Trend::Level);
        for ((group, wanted), trend) in groups.iter().zip(&mut serving.current.wanted).zip(&mut watch.trends) {
            let (Some(scaling), before) = (&group.scaling, *wanted) else { continue };
            (*wanted, *trend) =
                scaling::decide(group.replicas, scaling, before, watch.meter.load(scaling.window, now), *trend, now);
            if is_blind && (*wanted < before || matches!(trend, Trend::Down(_))) {
                (*wanted, *trend) = (before, Trend::Level);
            }
            self.alarms.extend(scaling::next_look(group.replicas, *wanted, *trend, now));
            let of = group.name.as_ref().map(|name| format!(" {name}")).unwrap_or_default();
            self.events.extend((*wanted != before).then(|| format!("scaled{of} from {before} to {wanted}")));
        }
    }
}
