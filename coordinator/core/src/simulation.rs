//! A seed drives the cluster through submissions, stops, crashes, reboots, partitions, and
//! messages that are repeated or late. `BERTH_SIMULATION_SEEDS` is a count of seeds, or a range such as `500..600`.
//!
//! The hosts here keep the promises of a shim, and the store takes only whole batches. What is
//! checked is what really runs on the hosts, and not the cluster's own idea of it.

use std::collections::{BTreeMap, BTreeSet};

use berth_protocol::{
    account::AccountKind,
    api::Status,
    attempt::{Goal, Observation, Outcome, Progress, Reason},
    host::Inventory,
    id::{AttemptId, HostId, JobId, RunId},
    message::{Down, Up},
    resources::Allocation,
    time::Timestamp,
};
use fastrand::Rng;
use serde_json::json;

use crate::{
    Cluster, Fleet, HostRecord, Run, Snapshot,
    tests::{SETTINGS, add_host, exited, inventory, new_run, observation, set_quota},
};

const QUOTAS: [(AccountKind, &str, u32); 2] = [(AccountKind::Project, "a", 5), (AccountKind::User, "bob", 4)];

struct Job {
    /// The run and the number of its try.
    run: Option<(RunId, u32)>,
    is_held: bool,
    seen: Observation,
    stored: bool,
}

impl Job {
    fn is_live(&self) -> bool {
        !matches!(self.seen.progress, Progress::Finished(_))
    }
}

struct Machine {
    inventory: Inventory,
    jobs: BTreeMap<AttemptId, Job>,
    linked: bool,
    /// Comes first on each link.
    report: Option<Up>,
    up: Vec<Up>,
    down: Vec<Down>,
}

impl Machine {
    fn cut(&mut self) {
        (self.linked, self.report) = (false, None);
        self.up.clear();
        self.down.clear();
    }

    fn connect(&mut self) {
        self.cut();
        let attempts = self.jobs.values().filter(|job| !job.stored).map(|job| job.seen.clone()).collect();
        (self.linked, self.report) = (true, Some(Up::Report { inventory: self.inventory.clone(), attempts }));
    }

    fn set(&mut self, attempt: AttemptId, progress: Option<Progress>) {
        let job = self.jobs.get_mut(&attempt).unwrap();
        if let Some(progress) = progress.filter(|_| job.is_live()) {
            job.seen.progress = progress;
        }
        if self.linked {
            self.up.push(Up::Observed { observation: job.seen.clone() });
        }
    }

    fn live(&self) -> Vec<AttemptId> {
        self.jobs.iter().filter(|(_, job)| job.is_live()).map(|(id, _)| *id).collect()
    }
}

struct World {
    random: Rng,
    now: Timestamp,
    cluster: Cluster,
    machines: Vec<Machine>,
    stored_runs: BTreeMap<RunId, Run>,
    stored_hosts: BTreeMap<HostId, HostRecord>,
    accepted: BTreeSet<RunId>,
    after: BTreeMap<RunId, Option<RunId>>,
    /// Each start on any host, by job and attempt number.
    starts: BTreeSet<(JobId, u32)>,
}

/// Any message of those in flight, which may also stay behind to arrive again.
fn deliver<T: Clone>(random: &mut Rng, flight: &mut Vec<T>, faults: bool) -> Option<T> {
    let index = if faults { random.choice(0..flight.len())? } else { flight.first().map(|_| 0)? };
    Some(if faults && random.u8(..5) == 0 { flight[index].clone() } else { flight.remove(index) })
}

/// Without what the store does not keep.
fn as_stored(run: &Run) -> Run {
    let mut stored: Run = serde_json::from_str(&serde_json::to_string(run).unwrap()).unwrap();
    stored.spec = run.spec.clone();
    stored
}

fn restore(seed: u64, snapshot: Snapshot, now: Timestamp) -> Cluster {
    let mut cluster = Cluster::restore(SETTINGS, seed, snapshot, now);
    QUOTAS.into_iter().for_each(|(kind, name, gpus)| set_quota(&mut cluster, kind, name, gpus));
    cluster
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let machine = |host| {
            let inventory =
                if host < 2 { inventory(host, 8, 4) } else { inventory(host, random.u32(1..9), random.usize(..9)) };
            Machine { inventory, jobs: BTreeMap::new(), linked: false, report: None, up: vec![], down: vec![] }
        };
        Self {
            machines: (0..3).map(machine).collect(),
            cluster: restore(seed, Snapshot::default(), Timestamp(0)),
            random,
            now: Timestamp(0),
            stored_runs: BTreeMap::new(),
            stored_hosts: BTreeMap::new(),
            accepted: BTreeSet::new(),
            after: BTreeMap::new(),
            starts: BTreeSet::new(),
        }
    }

    fn step(&mut self) {
        let host = self.random.usize(..self.machines.len());
        self.now.0 += self.random.u64(..300);
        match self.random.u8(..100) {
            0..10 => self.submit(),
            10..13 => {
                let items = (self.random.u8(..4) == 0).then(|| [self.random.u32(..4)].into_iter().collect());
                self.cluster.stop(RunId(self.random.u128(..60) << 32), items.as_ref(), self.random.bool(), self.now);
            }
            13..35 => self.host_hears(host, true),
            35..57 => self.coordinator_hears(host, true),
            57..70 => self.work(host, true),
            70..90 => self.commit(),
            90..95 if !self.machines[host].linked => self.machines[host].connect(),
            95 | 96 => self.partition(host),
            97 => self.reboot(host),
            98 => self.crash(),
            _ => {}
        }
    }

    /// Ids repeat, as they do when a client sends a request again.
    fn submit(&mut self) {
        let (id, gpus) = (self.random.u128(..60), self.random.u32(..5));
        let retry = self.random.bool().then(|| json!({"max_attempts": self.random.u32(1..4)}));
        let gpu = if self.random.u8(..5) == 0 {
            json!({"count": {"min": 1, "max": 1}, "share": self.random.choice([0.3, 0.5])})
        } else {
            json!({"count": {"min": gpus, "max": gpus + self.random.u32(..2)}})
        };
        let resources = json!({"gpu": gpu, "cpu": {"count": {"min": self.random.u32(1..4)}}});
        let array = (self.random.u8(..8) == 0).then(|| json!({"count": 4, "max_parallel": self.random.u32(1..4)}));
        let schedule = Vec::from_iter((array.is_none() && self.random.u8(..20) == 0).then_some("* * * * *"));
        let spec = json!({"resources": resources, "priority": self.random.u32(..3), "retry": retry, "array": array,
            "owner": self.random.choice(["a/ann", "a/bob", "b/bob"]), "preemptible": self.random.u8(..3) == 0,
            "max_duration": self.random.bool().then(|| self.random.u32(1..1000)), "schedule": schedule,
            "nodes": if self.random.u8(..3) == 0 { 2 } else { 1 },
            "startup_order": self.random.choice(["any", "master-first", "workers-first"])});
        let mut new = new_run(id, spec);
        let earlier = self.stored_runs.get(&RunId(self.random.u128(..200) << 32));
        new.after.extend(earlier.map(|run| (run.id, run.name.clone(), run.status())));
        let (id, after) = (new.id, earlier.map(|run| run.id));
        if !self.stored_runs.contains_key(&id)
            && self.cluster.run(id).is_none()
            && self.cluster.submit(new, self.now).is_ok()
        {
            self.after.insert(id, after);
        }
    }

    fn commit(&mut self) {
        self.cluster.schedule(self.now);
        let changes = self.cluster.take_changes();
        for run in changes.runs {
            let id = run.id;
            let before = self.stored_runs.insert(id, run);
            assert!(before.as_ref().is_none_or(|before| !before.status().is_finished()), "a finished run changed");
            assert_eq!(before.is_none(), changes.submitted.contains(&id));
            self.accepted.insert(id);
        }
        self.stored_hosts.extend(changes.hosts.into_iter().map(|host| (host.id, host)));
        for (host, message) in changes.messages {
            let machine = &mut self.machines[usize::try_from(host.0).unwrap()];
            if machine.linked {
                machine.down.push(message);
            }
        }
    }

    fn crash(&mut self) {
        let last = self.stored_runs.values().map(|run| run.sequence).max().unwrap_or(0);
        let runs = self.stored_runs.values().filter(|run| !run.status().is_finished()).map(as_stored).collect();
        let hosts = self.stored_hosts.values().cloned().collect();
        self.cluster = restore(
            self.random.u64(..),
            Snapshot {
                last_sequence: last,
                fleets: vec![Fleet::named("fleet", Timestamp(0))],
                policies: self.cluster.policies.values().cloned().collect(),
                hosts,
                runs,
                ..Snapshot::default()
            },
            self.now,
        );
        self.machines.iter_mut().for_each(Machine::cut);
    }

    fn partition(&mut self, host: usize) {
        self.machines[host].cut();
        self.cluster.link_lost(HostId(host as u128), self.now);
    }

    fn reboot(&mut self, host: usize) {
        self.partition(host);
        for attempt in self.machines[host].live() {
            let outcome = Outcome::without_exit(Reason::Interrupted, "rebooted", self.now);
            self.machines[host].set(attempt, Some(Progress::Finished(outcome)));
        }
    }

    fn coordinator_hears(&mut self, host: usize, faults: bool) {
        let machine = &mut self.machines[host];
        if let Some(message) = machine.report.take().or_else(|| deliver(&mut self.random, &mut machine.up, faults)) {
            add_host(&mut self.cluster, host as u128, "fleet");
            self.cluster.hear(HostId(host as u128), message, self.now);
        }
    }

    fn host_hears(&mut self, host: usize, faults: bool) {
        let machine = &mut self.machines[host];
        let (attempt, goal) = match deliver(&mut self.random, &mut machine.down, faults) {
            Some(Down::Desired { attempt, goal }) => (attempt, goal),
            Some(Down::Stored { attempt }) => return machine.jobs.get_mut(&attempt).unwrap().stored = true,
            _ => return,
        };
        let is_new = !machine.jobs.contains_key(&attempt);
        let (run, allocation) = match &goal {
            Goal::Start(start) if is_new => {
                assert!(self.starts.insert((start.job, start.number)), "an attempt started twice");
                (Some((start.run, start.number)), start.allocation.clone())
            }
            _ => (None, Allocation::default()),
        };
        let seen = observation(attempt, allocation, Progress::Starting { detail: None });
        let job = machine.jobs.entry(attempt).or_insert(Job { run, is_held: true, seen, stored: false });
        job.is_held &= !matches!(&goal, Goal::Start(start) if !start.is_held);
        assert!(!is_new || goal != Goal::Keep, "a host was told to keep what it never had");
        let stopped = Progress::Finished(Outcome::without_exit(Reason::StoppedByUser, "stopped", self.now));
        machine.set(attempt, matches!(goal, Goal::Stop { .. }).then_some(stopped));
    }

    fn work(&mut self, host: usize, faults: bool) {
        let machine = &mut self.machines[host];
        let Some(attempt) = self.random.choice(machine.live()) else { return };
        let Job { is_held, seen, .. } = &machine.jobs[&attempt];
        let progress = match seen.progress {
            Progress::Prepared if *is_held => return,
            _ if *is_held => Progress::Prepared,
            Progress::Starting { .. } | Progress::Prepared => Progress::Running { since: self.now },
            _ => Progress::Finished(exited(i32::from(faults && self.random.bool()), self.now)),
        };
        machine.set(attempt, Some(progress));
    }

    fn check(&self) {
        let mut tries = BTreeMap::new();
        for machine in &self.machines {
            let (mut gpus, mut cpu_millis) = (BTreeMap::<_, u16>::new(), 0);
            for job in machine.jobs.values().filter(|job| job.is_live()) {
                job.seen
                    .allocation
                    .gpus
                    .iter()
                    .for_each(|gpu| *gpus.entry(gpu).or_default() += job.seen.allocation.gpu_share.unwrap_or(1000));
                cpu_millis += job.seen.allocation.cpu_millis;
                let (run, number) = job.run.unwrap();
                assert!(*tries.entry(run).or_insert(number) == number, "two tries of one run are alive");
                let ranks = &self.stored_runs[&run].jobs;
                assert!(ranks.iter().all(|rank| rank.attempts.len() == number as usize), "a gang is partly placed");
                let hosts: BTreeSet<_> = self.stored_runs[&run].current().map(|attempt| attempt.host).collect();
                assert_eq!(hosts.len(), ranks.len(), "two ranks share a host");
                let has_arrived =
                    |attempt: &crate::Attempt| self.machines.iter().any(|host| host.jobs.contains_key(&attempt.id));
                assert!(
                    job.is_held || self.stored_runs[&run].current().all(has_arrived),
                    "a rank started ahead of its gang"
                );
                assert!(!self.stored_runs[&run].status().is_finished(), "a finished run still has a job");
            }
            assert!(gpus.values().all(|millis| *millis <= 1000), "a GPU is overbooked");
            assert!(cpu_millis <= u64::from(machine.inventory.cpus) * 1000, "CPUs are overbooked");
        }
        self.check_policy();
        for id in &self.accepted {
            assert!(self.cluster.run(*id).is_some() || self.stored_runs[id].status().is_finished(), "a run is missing");
        }
    }

    fn check_policy(&self) {
        let jobs = self.machines.iter().flat_map(|machine| machine.jobs.values()).filter(|job| job.is_live());
        let live: Vec<_> =
            jobs.map(|job| (&self.stored_runs[&job.run.unwrap().0], job.seen.allocation.gpu_millis())).collect();
        for (kind, name, gpus) in QUOTAS {
            let firm = live
                .iter()
                .filter(|(run, _)| !run.spec.preemptible && [&run.project, &run.user][kind as usize] == name);
            assert!(firm.map(|(_, millis)| millis).sum::<u64>() <= u64::from(gpus) * 1000, "a quota is exceeded");
        }
        for (run, _) in &live {
            assert!(
                self.after[&run.root()].is_none_or(|other| self.stored_runs[&other].status() == Status::Succeeded),
                "a run started ahead of its `after`"
            );
            let siblings: BTreeSet<_> =
                live.iter().filter(|(other, _)| other.root() == run.root()).map(|(other, _)| other.id).collect();
            assert!(
                siblings.len() <= run.spec.array.as_ref().and_then(|array| array.max_parallel).unwrap_or(1) as usize,
                "too many items run at once"
            );
        }
    }

    fn settle(&mut self) {
        for id in self.cluster.runs().filter(|run| !run.spec.schedule.is_empty()).map(|run| run.id).collect::<Vec<_>>()
        {
            self.cluster.stop(id, None, false, self.now);
        }
        self.machines.iter_mut().for_each(Machine::connect);
        for _ in 0..5000 {
            self.now.0 += 500;
            for host in 0..self.machines.len() {
                self.coordinator_hears(host, false);
                self.host_hears(host, false);
                self.work(host, false);
            }
            self.commit();
            self.check();
            let is_quiet = |machine: &Machine| machine.up.is_empty() && machine.down.is_empty();
            if self.cluster.runs.is_empty() && self.machines.iter().all(is_quiet) {
                return;
            }
        }
        panic!(
            "runs are left after the faults ended: {:?}",
            self.cluster.runs.values().map(Run::message).collect::<Vec<_>>()
        );
    }

    fn check_the_end(&self) {
        assert!(self.cluster.hosts().iter().all(|host| host.attempts.is_empty()), "something is still held");
        assert!(self.cluster.names.is_empty() && self.cluster.placed.is_empty() && self.cluster.queue.lines.is_empty());
        let jobs: BTreeMap<_, _> = self.machines.iter().flat_map(|machine| &machine.jobs).collect();
        assert!(jobs.values().all(|job| job.stored), "a result was never acknowledged");
        for run in self.stored_runs.values() {
            if let Some(counts) = run.view().items {
                let items = self.stored_runs.values().filter(|item| item.parent.is_some() && item.root() == run.id);
                assert_eq!(items.filter(|item| item.status() == Status::Succeeded).count(), counts.succeeded as usize);
                assert!(
                    run.spec.array.is_none() || counts.succeeded + counts.failed + counts.stopped == 4,
                    "an item is missing"
                );
                continue;
            }
            let was_preempted = |number: &usize| {
                run.jobs.iter().any(|job| job.attempts[*number].outcome.as_ref().unwrap().reason == Reason::Preempted)
            };
            let spent = (0..run.jobs[0].attempts.len()).filter(|number| !was_preempted(number)).count();
            assert!(run.spec.preemptible || spent == run.jobs[0].attempts.len(), "a firm run was preempted");
            let allowed = run.spec.retry.as_ref().and_then(|retry| retry.max_attempts).unwrap_or(1);
            assert!(spent <= allowed as usize, "a run had too many attempts");
            for attempt in run.jobs.iter().flat_map(|job| &job.attempts) {
                let mut stored = attempt.outcome.clone().unwrap();
                if matches!(stored.reason, Reason::PeerEnded | Reason::Preempted) {
                    (stored.reason, stored.message) = (Reason::StoppedByUser, "stopped".into());
                }
                assert_eq!(
                    jobs[&attempt.id].seen.progress,
                    Progress::Finished(stored),
                    "a result differs from the host's"
                );
            }
            let all_succeeded =
                |number: &usize| run.jobs.iter().all(|job| job.attempts[*number].outcome.as_ref().unwrap().succeeded());
            let successes = (0..run.jobs[0].attempts.len()).filter(all_succeeded).count();
            assert_eq!(successes, usize::from(run.status() == Status::Succeeded));
        }
    }
}

pub fn seeds() -> std::ops::Range<u64> {
    let wanted = std::env::var("BERTH_SIMULATION_SEEDS").unwrap_or_else(|_| "100".into());
    let (first, end) = wanted.split_once("..").unwrap_or(("0", &wanted));
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_fault_loses_a_run_repeats_an_attempt_or_shares_a_gpu() {
    let mut endings = BTreeSet::new();
    for seed in seeds() {
        println!("seed {seed}");
        let mut world = World::new(seed);
        for _ in 0..1000 {
            world.step();
            world.check();
        }
        world.settle();
        world.check_the_end();
        endings.extend(
            world.stored_runs.values().map(|run| (run.status().to_string(), run.jobs[0].attempts.len().min(2))),
        );
    }
    assert_eq!(endings.len(), 9, "the seeds miss some kind of ending: {endings:?}");
}
