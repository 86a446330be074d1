//! The unfinished runs and the hosts, and what users' requests and the passing of time do to them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use berth_protocol::{
    api::Status,
    attempt::{Outcome, Reason},
    id::{AttemptId, HostId, RunId, VolumeId},
    items::Items,
    policy::Policy,
    spec::Runtime,
    time::Timestamp,
    units::show_duration,
};

use crate::{
    accounts::Accounts,
    changes::{Changes, Snapshot},
    fleets::Fleet,
    gateways::Gateway,
    holds::{Holders, Holds, Pledges},
    host::{Contact, Host, HostRecord},
    index::Index,
    people::People,
    placement::Placement,
    queue::Queue,
    recollection::Recollection,
    rent::Market,
    run::{Attempt, Ending, Placed, Run, State, Stop},
    tending::Watch,
    volumes::Volume,
};

const MAX_PASSES: usize = 4;
/// torchrun's default.
const FIRST_GANG_PORT: u16 = 29_500;
/// How long hosts have to reconnect after the coordinator starts, or after the last of them did, and how long at most.
const RECONNECT_GRACE: Duration = Duration::from_secs(2);
const LONGEST_GRACE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub log_limit: u64,
    pub max_unfinished_runs: usize,
    /// How long a rented machine that does not answer is kept for a result that it may not have sent.
    pub keep_unsent: Duration,
}

pub struct Cluster {
    pub(crate) settings: Settings,
    pub(crate) random: fastrand::Rng,
    pub(crate) last_sequence: i64,
    pub(crate) runs: BTreeMap<RunId, Run>,
    pub(crate) people: Arc<People>,
    /// By fleet.
    pub(crate) policies: BTreeMap<String, Policy>,
    pub(crate) fleets: BTreeMap<String, Fleet>,
    pub(crate) hosts: BTreeMap<HostId, Host>,
    // The next four follow from the hosts' records.
    pub(crate) local: Option<HostId>,
    pub(crate) host_names: HashSet<String>,
    pub(crate) credentials: HashMap<String, HostId>,
    pub(crate) revoked: HashMap<String, Timestamp>,
    pub(crate) volumes: BTreeMap<VolumeId, Volume>,
    pub(crate) gateways: BTreeMap<String, Gateway>,
    pub(crate) services: BTreeMap<RunId, Watch>,
    /// The services to which something has happened.
    pub(crate) untended: BTreeSet<RunId>,
    pub(crate) recollections: BTreeMap<RunId, Recollection>,
    /// Those of them that may be queued.
    pub(crate) adoptable: BTreeSet<RunId>,
    /// The hosts for whose recollection all scheduling waits.
    pub(crate) owing: BTreeSet<HostId>,
    pub(crate) accounts: Accounts,
    pub(crate) market: Market,
    pub(crate) index: Index,
    /// These three are as the last pass left them.
    pub(crate) holds: Holds,
    pub(crate) pledges: Pledges,
    pub(crate) holders: Holders,
    /// The hosts that are known to have each image.
    pub(crate) images: HashMap<String, BTreeSet<HostId>>,
    /// Runs that are yet to hear that one in their `after` has ended.
    pub(crate) news: Vec<(RunId, RunId, String, Status)>,
    // The next ten follow from the runs' states, and `update` keeps them so.
    pub(crate) queue: Queue,
    pub(crate) placed: HashMap<AttemptId, (RunId, usize)>,
    pub(crate) gang_ports: BTreeSet<(IpAddr, u16)>,
    pub(crate) names: HashMap<(String, String), RunId>,
    pub(crate) deadlines: BTreeSet<(Timestamp, RunId)>,
    /// Each run that is waited for, with one that waits for it.
    pub(crate) dependents: BTreeSet<(RunId, RunId)>,
    pub(crate) endings: BTreeSet<(Timestamp, AttemptId, HostId)>,
    /// The preemptible attempts: by priority, and by the run whose reservation they passed.
    pub(crate) yielding: BTreeSet<(u32, HostId, AttemptId)>,
    pub(crate) passers: BTreeSet<(RunId, HostId, AttemptId)>,
    pub(crate) preempted: BTreeSet<RunId>,
    /// Until when hosts that have not reported since the start are given the benefit of the doubt.
    awaited_until: Option<Timestamp>,
    started_at: Timestamp,
    /// Something was queued or freed since the last pass.
    pub(crate) needs_pass: bool,
    /// The index's edition at the last pass.
    pub(crate) passed_edition: u64,
    pub(crate) changed: BTreeSet<RunId>,
    pub(crate) changes: Changes,
}

impl Cluster {
    /// No host is scheduled on until it has reported.
    pub fn restore(settings: Settings, seed: u64, snapshot: Snapshot, now: Timestamp) -> Self {
        let Snapshot {
            last_sequence,
            mark,
            purses,
            users,
            projects,
            policies,
            recollections,
            fleets,
            hosts,
            volumes,
            gateways,
            ledgers,
            quotas,
            runs,
        } = snapshot;
        let mut cluster = Self {
            settings,
            random: fastrand::Rng::with_seed(seed),
            last_sequence,
            runs: BTreeMap::new(),
            people: Arc::new(People::restore(users, projects)),
            policies: policies.into_iter().map(|policy| (policy.fleet.clone(), policy)).collect(),
            fleets: fleets.into_iter().map(|fleet| (fleet.spec.name.clone(), fleet)).collect(),
            hosts: BTreeMap::new(),
            local: None,
            host_names: HashSet::new(),
            credentials: HashMap::new(),
            revoked: HashMap::new(),
            volumes: volumes.into_iter().map(|volume| (volume.id, volume)).collect(),
            gateways: gateways.into_iter().map(|gateway| (gateway.spec.name.clone(), gateway)).collect(),
            services: BTreeMap::new(),
            recollections: BTreeMap::new(),
            adoptable: BTreeSet::new(),
            owing: BTreeSet::new(),
            untended: BTreeSet::new(),
            accounts: Accounts::restore(ledgers, quotas),
            index: Index::default(),
            market: Market::default(),
            holds: Holds::new(),
            pledges: Pledges::default(),
            holders: Holders::new(),
            images: HashMap::new(),
            news: Vec::new(),
            dependents: BTreeSet::new(),
            endings: BTreeSet::new(),
            yielding: BTreeSet::new(),
            passers: BTreeSet::new(),
            passed_edition: 0,
            preempted: BTreeSet::new(),
            queue: Queue::default(),
            placed: HashMap::new(),
            gang_ports: BTreeSet::new(),
            names: HashMap::new(),
            deadlines: BTreeSet::new(),
            awaited_until: (!hosts.is_empty()).then(|| now.after(RECONNECT_GRACE)),
            started_at: now,
            needs_pass: false,
            changed: BTreeSet::new(),
            changes: Changes::default(),
        };
        (cluster.market.mark, cluster.market.purses) =
            (mark, purses.into_iter().map(|it| (it.key.clone(), it)).collect());
        hosts.into_iter().for_each(|host| cluster.insert_host(host, Contact::Awaited));
        cluster.hosts.values_mut().for_each(|host| host.silent_since = now);
        for mut run in runs {
            // The last coordinator may have renewed a lease since it wrote this down, so each is waited out afresh.
            let attempts =
                run.jobs.iter_mut().filter_map(|job| job.attempts.last_mut()).filter(|attempt| attempt.is_live());
            attempts.for_each(|attempt| attempt.silent_since = attempt.silent_since.map(|_| now));
            cluster.accounts.change(&run.owner(), run.gpu_millis().cast_signed(), run.spec.preemptible, None);
            run.request().demand.needs().for_each(|need| cluster.index.mix.note(need));
            cluster.note_service_news(&run);
            cluster.market.metered.extend((run.meter.price > 0.0).then_some(run.id));
            cluster.insert(run);
        }
        cluster.restore_recollections(recollections, now);
        cluster.index.refresh(&mut cluster.hosts);
        cluster
    }

    /// Finished runs are here only until their changes are taken.
    pub fn run(&self, id: RunId) -> Option<&Run> {
        self.runs.get(&id)
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values()
    }

    /// Does nothing to a run that has finished. An abort can follow a stop. `items` are those of an array.
    pub fn stop(&mut self, id: RunId, items: Option<&Items>, abort: bool, now: Timestamp) {
        if self.runs.get(&id).is_some_and(|run| run.state == State::Parenting) {
            return self.stop_items(id, items, abort, now);
        }
        self.update(id, now, |run| match &mut run.state {
            _ if items.is_some() => {}
            State::Placed(placed) => {
                placed.stop = placed.stop.max(Some(if abort { Stop::Abort } else { Stop::Graceful }))
            }
            State::Serving => {
                if let Some(serving) = &mut run.serving {
                    let (status, reason, message) =
                        (Status::Stopped, Reason::StoppedByUser, "stopped on request".into());
                    serving.ending.get_or_insert(Ending { status, reason, exit_code: None, message, at: now });
                    serving.is_aborted |= abort;
                }
            }
            State::Finished(_) => {}
            _ => run.state = ended(Status::Stopped, Reason::StoppedByUser, "stopped while it was queued".into(), now),
        });
    }

    /// False if the run has ended.
    pub fn note_entry(&mut self, id: RunId, user: String, message: String, now: Timestamp) -> bool {
        let Some(run) = self.runs.get_mut(&id) else { return false };
        run.record(berth_protocol::api::Event { at: now, status: run.status(), message, user: Some(user) });
        self.changed.insert(id);
        true
    }

    /// A large fleet takes a while to come back, and marking each of its runs unreachable meanwhile would only slow that.
    pub(crate) fn extend_grace(&mut self, now: Timestamp) {
        let until = now.after(RECONNECT_GRACE).min(self.started_at.after(LONGEST_GRACE));
        self.awaited_until = self.awaited_until.map(|_| until);
    }

    /// Acts on the deadlines that have passed, and starts what fits.
    pub fn schedule(&mut self, now: Timestamp) {
        if self.awaited_until.take_if(|until| *until <= now).is_some() {
            let overdue =
                self.hosts.values().filter(|host| host.contact == Contact::Awaited).map(|host| host.record.id);
            overdue.collect::<Vec<_>>().into_iter().for_each(|host| self.link_lost(host, now));
        }
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            if self.runs[&id].state == State::Parenting {
                self.tend(id, now)
            } else {
                self.update(id, now, |run| meet_deadline(run, now))
            }
        }
        while let Some((dependent, id, name, status)) = self.news.pop() {
            self.update(dependent, now, |run| run.hear_of(id, &name, status, now));
        }
        self.tend_services(now);
        if !self.owing.is_empty() {
            self.market.next_round = None;
            return self.index.refresh(&mut self.hosts);
        }
        while let Some(id) = self.adoptable.pop_first() {
            self.adopt(id, now);
        }
        // What a pass stops holding is of use to lines that it has skipped.
        for _ in 0..MAX_PASSES {
            if self.needs_pass {
                self.needs_pass = self.pass(now);
            }
            self.tend_services(now);
        }
        self.index.refresh(&mut self.hosts);
        self.rent(now);
        self.index.refresh(&mut self.hosts);
    }

    /// When [`Self::schedule`] must be called if no input comes first.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        // A service that has just ended has yet to tell those that wait for it.
        let at_once =
            (!self.news.is_empty() || self.owing.is_empty() && !self.adoptable.is_empty()).then_some(Timestamp(0));
        self.services
            .values()
            .filter_map(|watch| watch.alarm)
            .chain(at_once)
            .chain(self.awaited_until)
            .chain(self.market.next_round)
            .chain(self.deadlines.first().map(|(deadline, _)| *deadline))
            .min()
    }

    pub fn take_changes(&mut self) -> Changes {
        let mut changes = std::mem::take(&mut self.changes);
        for id in std::mem::take(&mut self.changed) {
            let Some(run) = self.runs.get_mut(&id) else { continue };
            changes.fresh_history.push(std::mem::take(&mut run.fresh_history));
            changes.runs.extend(if run.status().is_finished() { self.runs.remove(&id) } else { Some(run.clone()) });
        }
        changes
    }

    pub(crate) fn place(&mut self, id: RunId, ranks: Vec<Placement>, now: Timestamp) {
        // An array's next item is made within the pass that places it.
        if !self.recollections.is_empty() && self.adopt(id, now) {
            return;
        }
        let (mut attempts, mut unenforced) = (Vec::new(), None);
        for Placement { host: id, grant, choice, passed } in ranks {
            let host = &self.hosts[&id];
            let allocation = host.allocation_of(&grant);
            let HostRecord { name, inventory, .. } = &host.record;
            if !inventory.host_limits {
                unenforced = Some(format!(
                    "{name} gives Berth no cgroups, so `cpu` and `memory` limits are not enforced on host jobs"
                ));
            }
            attempts.push(Attempt {
                choice,
                passed,
                ..Attempt::new(AttemptId::on(id, self.random.u64(..)), host, allocation, now)
            });
        }
        self.start_try(id, attempts, unenforced, now);
    }

    /// `unenforced` is the warning for a host job that has limits.
    pub(crate) fn start_try(&mut self, id: RunId, attempts: Vec<Attempt>, unenforced: Option<String>, now: Timestamp) {
        attempts.iter().for_each(|attempt| self.note_tenant(attempt.host, id));
        let is_free = |port: &u16| attempts.iter().all(|attempt| !self.gang_ports.contains(&(attempt.address, *port)));
        let port = (attempts.len() > 1).then(|| (FIRST_GANG_PORT..u16::MAX).find(is_free).unwrap_or(u16::MAX));
        self.update(id, now, |run| {
            let matters = run.spec.runtime == Runtime::Host && run.resources.has_limits();
            let warning = unenforced.filter(|warning| matters && !run.warnings.contains(warning));
            run.warnings.extend(warning);
            run.jobs.iter_mut().zip(attempts).for_each(|(job, attempt)| job.attempts.push(attempt));
            run.state = State::Placed(Placed { port, ..Placed::default() });
        });
    }
}

fn meet_deadline(run: &mut Run, now: Timestamp) {
    match (&run.state, run.longest_wait()) {
        (State::Placed(_), _) => {
            let lost = run.live().find(|(_, attempt)| run.lease_end(attempt).is_some_and(|end| end <= now));
            if let Some((rank, attempt)) = lost {
                let message = format!("{} was silent for longer than `lost_after`", attempt.host_name);
                run.write_off(rank, Outcome::interrupted(&message, now), now);
            }
        }
        (State::Queued { message, .. }, Some(limit)) => {
            let message = format!("found no room within `retry.duration` ({}): {message}", show_duration(limit));
            run.state = ended(Status::Failed, Reason::NoCapacity, message, now);
        }
        _ => run.state = State::Queued { since: now, message: run.message() },
    }
}

pub(crate) fn ended(status: Status, reason: Reason, message: String, at: Timestamp) -> State {
    State::Finished(Ending { status, reason, exit_code: None, message, at })
}
