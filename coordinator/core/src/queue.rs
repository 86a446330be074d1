//! The waiting runs, in one line for each set of them that the scheduler cannot tell apart.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use berth_protocol::{id::RunId, spec::RunSpec, time::Timestamp};

use crate::{
    accounts::Owner,
    demand::{Demand, Need},
    holds::Holders,
    room::{Room, WHOLE},
    run::{Job, Run},
};

/// Sorts in the order of service within one owner's runs. A retried run keeps its age, and an item has its array's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub priority: Reverse<u32>,
    age: i64,
    pub run: RunId,
}

/// Priority, seniority, standing and ticket.
pub type Place = (Reverse<u32>, u64, (u64, u64), Ticket);

impl Ticket {
    pub fn new(priority: u32, age: i64, run: RunId) -> Self {
        Self { priority: Reverse(priority), age, run }
    }

    pub fn of(run: &Run) -> Self {
        Self::new(run.priority, run.age, run.id)
    }

    /// The order of service among all runs. One that has room kept for it stays first of its priority, or a shift in
    /// fair share would throw away what it has gathered.
    pub fn among_all(self, standing: (u64, u64), holders: &Holders) -> Place {
        (self.priority, self.seniority(holders), standing, self)
    }

    pub fn seniority(self, holders: &Holders) -> u64 {
        holders.get(&self.run).map_or(u64::MAX, |holder| holder.seniority)
    }
}

/// All that decides where and when a run may start, but for its ticket.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub owner: Owner,
    pub demand: Demand,
    pub is_preemptible: bool,
    /// The longest that it can hold its place.
    pub span: Option<Duration>,
}

impl Request {
    pub fn of(owner: Owner, spec: &RunSpec, jobs: &[Job], barred: Arc<[String]>) -> Self {
        Self {
            owner,
            demand: Demand::of_jobs(spec, jobs, barred),
            is_preemptible: spec.preemptible,
            span: crate::run::longest_stay(spec),
        }
    }
}

/// Why a line waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Room,
    Quota,
    Victims,
}

/// The least that a host must have free to be of use to a line.
#[derive(Clone, Copy)]
pub struct Gate {
    /// The bits of the kinds of host that it could use.
    pub kinds: u64,
    cpu_millis: u64,
    memory_mib: u64,
    cards: usize,
    share: u16,
}

impl Gate {
    pub fn of(demand: &Demand, kinds: u64) -> Self {
        let gpus = || demand.needs().map(|need| need.gpu.as_ref().map_or((0, WHOLE), |gpu| (gpu.least(), gpu.share)));
        Self {
            kinds,
            cpu_millis: demand.needs().map(|need| need.cpu_millis).min().unwrap_or(0),
            memory_mib: demand.needs().map(|need| need.memory_mib).min().unwrap_or(0),
            cards: gpus().map(|(cards, _)| cards).min().unwrap_or(0),
            share: gpus().map(|(_, share)| share).min().unwrap_or(0),
        }
    }

    pub fn opens_for(&self, kind: u64, room: &Room) -> bool {
        self.kinds & kind != 0
            && self.cpu_millis <= room.cpu_millis
            && self.memory_mib <= room.memory_mib
            && room.cards.iter().filter(|card| **card >= self.share).count() >= self.cards
    }
}

pub struct Line {
    /// With the index's edition that it is for.
    pub gate: Option<(Gate, u64)>,
    pub request: Arc<Request>,
    pub tickets: BTreeSet<Ticket>,
    /// For a run of one node: each choice, with the number of its ranking in the index.
    pub rankings: Vec<(Arc<Need>, usize)>,
    /// What its runs were last told, with the index's edition then.
    pub told: Option<(Wait, u64)>,
    /// Those that joined since.
    pub untold: BTreeSet<Ticket>,
}

#[derive(Default)]
pub struct Queue {
    numbers: HashMap<Arc<Request>, u64>,
    next_number: u64,
    pub lines: BTreeMap<u64, Line>,
    places: HashMap<RunId, u64>,
    /// Lines that found no room, by their heads. A pass skips one unless a host that has changed opens its gate.
    pub sleepers: BTreeMap<Owner, BTreeMap<Ticket, (u64, Gate)>>,
    /// All the others.
    pub awake: BTreeSet<u64>,
}

impl Queue {
    pub fn join(&mut self, run: &Run) {
        let request = Arc::new(run.request());
        let number = *self.numbers.entry(request.clone()).or_insert(self.next_number);
        self.next_number = self.next_number.max(number + 1);
        self.wake(number);
        let line = self.lines.entry(number).or_insert_with(|| {
            let alone = request.demand.choices.iter().filter(|ranks| ranks.len() == 1);
            let rankings = alone.map(|ranks| (ranks[0].clone().into(), usize::MAX)).collect();
            Line { gate: None, request, tickets: BTreeSet::new(), rankings, told: None, untold: BTreeSet::new() }
        });
        line.tickets.insert(Ticket::of(run));
        line.untold.insert(Ticket::of(run));
        self.places.insert(run.id, number);
    }

    /// Its line stays until [`Self::tidy`], since an array's next item may be about to join it.
    pub fn leave(&mut self, run: &Run) {
        let Some(number) = self.places.remove(&run.id) else { return };
        self.wake(number);
        if let Some(line) = self.lines.get_mut(&number) {
            line.tickets.remove(&Ticket::of(run));
            line.untold.remove(&Ticket::of(run));
        }
    }

    pub fn has(&self, run: RunId) -> bool {
        self.places.contains_key(&run)
    }

    pub fn line_of(&self, run: RunId) -> Option<u64> {
        self.places.get(&run).copied()
    }

    pub fn wake(&mut self, number: u64) {
        if self.awake.insert(number)
            && let Some(line) = self.lines.get(&number)
            && let Some(own) = self.sleepers.get_mut(&line.request.owner)
        {
            line.tickets.first().map(|head| own.remove(head));
        }
    }

    pub fn wake_all(&mut self) {
        self.awake.extend(
            std::mem::take(&mut self.sleepers).into_values().flat_map(BTreeMap::into_values).map(|(line, _)| line),
        );
    }

    pub fn put_to_sleep(&mut self, number: u64, head: Ticket, gate: Gate) {
        let line = &self.lines[&number];
        if line.tickets.first() == Some(&head) && self.awake.remove(&number) {
            self.sleepers.entry(line.request.owner.clone()).or_default().insert(head, (number, gate));
        }
    }

    pub fn tidy(&mut self) {
        self.sleepers.retain(|_, own| !own.is_empty());
        for number in self.awake.extract_if(.., |number| self.lines[number].tickets.is_empty()).collect::<Vec<_>>() {
            self.lines.remove(&number).map(|line| self.numbers.remove(&line.request));
        }
    }
}

impl crate::Cluster {
    /// From 1, as fair share now stands.
    pub(crate) fn position(&self, ticket: Ticket, owner: &Owner, now: Timestamp) -> usize {
        let ours = ticket.among_all(self.accounts.standing(owner, now), &self.holders);
        let ahead = |line: &Line| {
            let theirs = self.accounts.standing(&line.request.owner, now);
            line.tickets.iter().filter(|other| other.among_all(theirs, &self.holders) < ours).count()
        };
        1 + self.queue.lines.values().map(ahead).sum::<usize>()
    }
}
