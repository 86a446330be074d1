//! A seed drives renting through a provider that refuses, lies and loses machines, and a coordinator that crashes.

use std::{collections::BTreeMap, time::Duration};

use berth_protocol::{
    asset::{Asset, Cause, Condition, Fault, Form, Handle, Kind, Label, Traits},
    attempt::{Goal, Observation, Progress},
    host::Inventory,
    id::{AttemptId, HostId, RunId},
    message::{Down, Up},
    offer::{Cards, Offer},
    resources::{Arch, Vendor},
    time::Timestamp,
};
use serde_json::{Value, json};

use crate::{
    Backend, Cluster, Fleet, HostRecord, Mark, Purse, Run, Snapshot, Survey, Token,
    tests::{SETTINGS, exited, inventory, new_run, observation, stopped},
};

const MAX_NODES: usize = 5;

pub fn backend(name: &str, form: Form) -> Backend {
    let seconds = Duration::from_secs;
    let traits =
        Traits { form, has_volumes: true, boot_limit: seconds(60), settle_time: seconds(10), offers_last: seconds(60) };
    Backend { name: name.into(), kind: name.into(), traits, retry_after: seconds(20) }
}

/// With 4 CPUs for each GPU, and 4 more.
pub fn offer(backend: &str, zone: &str, gpus: u32, price: f64) -> Offer {
    let cards = Cards {
        vendor: Vendor::Nvidia,
        name: "H100".into(),
        count: gpus,
        memory_mib: 80 << 10,
        compute_capability: Some((9, 0)),
    };
    Offer {
        backend: backend.into(),
        region: "west".into(),
        availability_zone: Some(zone.into()),
        instance_type: format!("g{gpus}"),
        spot: false,
        price: price.try_into().unwrap(),
        arch: Arch::X86,
        cpus: 4 * (gpus + 1),
        memory_mib: 64 << 10,
        gpus: (gpus > 0).then_some(cards),
        disk_gb: None,
        available: true,
        networked: true,
        reservation: None,
    }
}

struct Machine {
    label: Label,
    offer: Offer,
    /// Until then its provider does not list it.
    listed_from: Timestamp,
    is_linked: bool,
    attempts: BTreeMap<AttemptId, Observation>,
}

#[derive(Default)]
struct Store {
    mark: Mark,
    purses: BTreeMap<String, Purse>,
    fleets: BTreeMap<String, Fleet>,
    hosts: BTreeMap<HostId, HostRecord>,
    runs: BTreeMap<RunId, Run>,
}

struct World {
    random: fastrand::Rng,
    now: Timestamp,
    cluster: Cluster,
    store: Store,
    machines: BTreeMap<String, Machine>,
    orders: Vec<Label>,
    has_faults: bool,
}

impl World {
    fn new(seed: u64) -> Self {
        let (random, now) = (fastrand::Rng::with_seed(seed), Timestamp(1000));
        let cluster = Cluster::restore(SETTINGS, seed, Snapshot::default(), now);
        let mut world = Self {
            random,
            now,
            cluster,
            store: Store::default(),
            machines: BTreeMap::new(),
            orders: Vec::new(),
            has_faults: true,
        };
        world.restart();
        let placement = (seed.is_multiple_of(3)).then_some("cluster");
        let fleet = json!({"name": "cloud", "placement": placement, "renting": {"nodes": {"max": MAX_NODES}, "idle_duration": seed % 2 * 15}});
        world.cluster.put_fleet(serde_json::from_value(fleet).unwrap(), now).unwrap();
        world.cluster.allow_everything("cloud");
        world.commit();
        world
    }

    fn is_unlucky(&mut self, one_in: u32) -> bool {
        self.has_faults && self.random.u32(..one_in) == 0
    }

    fn restart(&mut self) {
        let Store { mark, purses, fleets, hosts, runs } = &self.store;
        let snapshot = Snapshot {
            mark: mark.clone(),
            last_sequence: runs.values().map(|run| run.sequence).max().unwrap_or(0),
            purses: purses.values().cloned().collect(),
            fleets: fleets.values().cloned().collect(),
            policies: self.cluster.policies.values().cloned().collect(),
            hosts: hosts.values().cloned().collect(),
            runs: runs.values().filter(|run| !run.status().is_finished()).cloned().collect(),
            ..Snapshot::default()
        };
        self.cluster = Cluster::restore(SETTINGS, self.random.u64(..), snapshot, self.now);
        self.cluster.open_market(vec![backend("vm", Form::Machine), backend("box", Form::Container)], self.now);
        let sizes = |backend, markup: f64| {
            ["a", "b"]
                .into_iter()
                .flat_map(move |zone| [0, 1, 4].map(|gpus| offer(backend, zone, gpus, f64::from(gpus) + markup)))
        };
        self.cluster.take_offers("vm", Ok(sizes("vm", 0.1).collect()));
        self.cluster.take_offers("box", Ok(sizes("box", 0.2).collect()));
        self.machines.values_mut().for_each(|machine| machine.is_linked = false);
    }

    fn commit(&mut self) {
        self.cluster.schedule(self.now);
        let (changes, store) = (self.cluster.take_changes(), &mut self.store);
        store.mark = changes.mark.unwrap_or(store.mark.clone());
        store.purses.extend(changes.purses.into_iter().filter_map(|(key, it)| Some((key, it?))));
        store.fleets.extend(changes.fleets.into_iter().filter_map(|(key, it)| Some((key, it?))));
        store.hosts.extend(changes.hosts.into_iter().map(|host| (host.id, host)));
        store.hosts.retain(|id, _| !changes.gone_hosts.contains(id));
        store.runs.extend(changes.runs.into_iter().map(|run| (run.id, run)));
        assert!(store.hosts.len() <= MAX_NODES);
        for (host, message) in changes.messages {
            let Some(machine) = self.machines.values_mut().find(|it| it.label.id == host.0 && it.is_linked) else {
                continue;
            };
            let Down::Desired { attempt, goal } = message else { continue };
            let progress = match goal {
                Goal::Start(it) if it.is_held => Progress::Prepared,
                Goal::Start(_) | Goal::Keep => Progress::Running { since: self.now },
                Goal::Stop { .. } => Progress::Finished(stopped(self.now)),
            };
            if !machine.attempts.get(&attempt).is_some_and(|it| matches!(it.progress, Progress::Finished(_))) {
                machine.attempts.insert(attempt, observation(attempt, Default::default(), progress));
            }
            self.cluster.hear(host, Up::Observed { observation: machine.attempts[&attempt].clone() }, self.now);
        }
    }

    fn order(&mut self, id: HostId) {
        let token = Token { hash: id.to_string(), issued_at: self.now, expires_at: Timestamp(u64::MAX) };
        let Some(order) = self.cluster.begin_order(id, token, false) else { return };
        self.commit();
        assert!(!self.orders.contains(&order.label), "it was ordered twice");
        self.orders.push(order.label);
        let handle = Handle { kind: Kind::Machine, region: "west".into(), id: format!("i-{}", self.orders.len()) };
        let cause =
            self.is_unlucky(3).then(|| self.random.choice([Cause::NoCapacity, Cause::NoQuota, Cause::Unsure]).unwrap());
        if cause.is_none() || self.random.bool() {
            let listed_from = self.now.after(Duration::from_secs(self.random.u64(..8)));
            let machine = Machine {
                label: order.label,
                offer: order.offer,
                listed_from,
                is_linked: false,
                attempts: BTreeMap::new(),
            };
            self.machines.insert(handle.id.clone(), machine);
        }
        if self.is_unlucky(8) {
            return self.restart();
        }
        self.cluster.take_answer(id, cause.map_or(Ok(handle), |cause| Err(Fault::new(cause, "no"))), self.now);
    }

    fn visit(&mut self, backend: &str) {
        let agenda = self.cluster.agenda(backend, self.now);
        agenda
            .sent
            .into_iter()
            .for_each(|id| self.cluster.take_answer(id, Err(Fault::new(Cause::Unsure, "lost")), self.now));
        for handle in agenda.deletions {
            let is_live = |it: &Observation| !matches!(it.progress, Progress::Finished(_));
            assert!(
                self.machines.get(&handle.id).is_none_or(|it| !it.attempts.values().any(is_live)),
                "a job's machine is being deleted"
            );
            (!self.is_unlucky(3)).then(|| self.machines.remove(&handle.id));
        }
        let listed = self.machines.iter().filter(|(_, it)| it.offer.backend == backend && it.listed_from <= self.now);
        let asset = |(id, it): (&String, &Machine)| Asset {
            handle: Handle { kind: Kind::Machine, region: "west".into(), id: id.clone() },
            label: Some(it.label),
            state: Condition::Ready,
            zone: None,
            address: None,
        };
        let assets: Vec<_> = listed.map(asset).collect();
        let absent = agenda.known.into_iter().filter(|handle| assets.iter().all(|it| it.handle != *handle)).collect();
        let survey = match self.is_unlucky(5) {
            true => Survey { as_of: self.now, trouble: Some("down".into()), ..Survey::default() },
            false => Survey { as_of: self.now, assets, absent, trouble: None },
        };
        self.cluster.take_survey(backend, &survey, self.now);
        agenda.due.into_iter().for_each(|id| self.order(id));
    }

    fn live(&mut self, id: &str) {
        let (is_lost, moves) = (self.is_unlucky(150), self.random.u32(..4) == 0);
        let machine = self.machines.get_mut(id).unwrap();
        let (host, cpus) = (HostId(machine.label.id), machine.offer.cpus);
        if is_lost {
            self.machines.remove(id);
            return self.cluster.link_lost(host, self.now);
        }
        if moves && !machine.is_linked && self.cluster.admit(id, Some(&host.to_string()), "", self.now).is_ok() {
            let addresses = vec![format!("10.0.0.{}/24", id[2..].parse::<u32>().unwrap() % 250).parse().unwrap()];
            let inventory = Inventory { addresses, ..inventory(1, cpus, machine.offer.gpu_count() as usize) };
            self.cluster.hear(
                host,
                Up::Report { inventory, attempts: machine.attempts.values().cloned().collect() },
                self.now,
            );
            machine.is_linked = true;
        }
        for seen in machine.attempts.values_mut().filter(|it| moves && matches!(it.progress, Progress::Running { .. }))
        {
            seen.progress = Progress::Finished(exited(0, self.now));
            machine.is_linked.then(|| self.cluster.hear(host, Up::Observed { observation: seen.clone() }, self.now));
        }
    }

    fn submit(&mut self) {
        let gpus = self.random.choice([0, 1, 1, 4]).unwrap();
        let mut spec = json!({"image": "i", "commands": ["c"], "retry": {}, "resources": {"gpu": {"count": {"min": gpus, "max": gpus}}}});
        let (key, value): (_, Value) = match self.random.u32(..6) {
            0 => ("nodes", self.random.u32(2..=4).into()),
            1 => ("array", json!({"count": 6})),
            2 => ("terms", json!({"backends": ["box"]})),
            3 => ("terms", json!({"availability_zones": ["b"]})),
            _ => ("priority", self.random.u32(..3).into()),
        };
        spec[key] = value;
        self.cluster.submit(new_run(self.store.runs.len() as u128 + 1, spec), self.now).unwrap();
    }

    fn step(&mut self) {
        self.now = self.now.after(Duration::from_secs(1));
        self.is_unlucky(12).then(|| self.submit());
        if self.is_unlucky(60) {
            let id = self.random.choice(self.store.runs.keys().copied());
            id.into_iter().for_each(|id| self.cluster.stop(id, None, false, self.now));
        }
        self.commit();
        ["vm", "box"].into_iter().for_each(|backend| self.visit(backend));
        self.machines.keys().cloned().collect::<Vec<_>>().iter().for_each(|id| self.live(id));
        if self.is_unlucky(40) { self.restart() } else { self.commit() }
    }
}

#[test]
fn once_the_faults_end_every_run_ends_and_nothing_is_left() {
    for seed in crate::simulation::seeds() {
        println!("seed {seed}");
        let mut world = World::new(seed);
        (0..200).for_each(|_| world.step());
        world.has_faults = false;
        let is_done =
            |world: &World| world.machines.is_empty() && world.store.hosts.is_empty() && world.cluster.runs.is_empty();
        let ended = (0..3000).any(|_| {
            world.step();
            is_done(&world)
        });
        let waiting: Vec<_> =
            world.cluster.runs().map(|run| (run.spec.show_resources(), &run.spec.terms, run.message())).collect();
        assert!(
            ended,
            "seed {seed}: {waiting:#?} on {:#?}",
            world.cluster.rentals().map(|(_, it)| it).collect::<Vec<_>>()
        );
        let by_runs: f64 =
            world.store.runs.values().filter(|run| run.parent.is_none()).map(|run| run.view().cost).sum();
        let (project, fleet) =
            (world.cluster.spending_of_project("main", world.now), world.cluster.spending_of_fleet("cloud", world.now));
        assert!(project.cost <= fleet.cost + 1e-6 && by_runs <= fleet.cost + 1e-6 && fleet.price == 0.0, "seed {seed}");
    }
}
