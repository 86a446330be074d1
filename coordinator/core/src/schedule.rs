//! One pass over the queue.
//!
//! Runs are served by priority, fair share and age. One that cannot start preempts if that gives it room; otherwise the
//! first of them gets a reservation, and later runs start only around it. Runs that borrow quota come last of all,
//! and do the same among themselves.

use std::{ops::Bound, sync::Arc};

use berth_protocol::{id::HostId, time::Timestamp};

use crate::{
    cluster::Cluster,
    demand::{Demand, Lack, Obstacle},
    holds::{Holder, Holds},
    placement::Applicant,
    queue::{Gate, Request, Ticket, Wait},
    room::Room,
    turns::{Turn, Turns},
};

/// In one pass, so many blocked lines may look for victims in vain, and so many for a reservation.
const MAX_VAIN_SEARCHES: usize = 16;

/// With more hosts changed than this, every line is looked at.
const MAX_OPENINGS: usize = 64;

/// What one pass remembers.
struct Pass {
    now: Timestamp,
    turns: Turns,
    earlier_holds: Holds,
    next_seniority: u64,
    is_borrowing: bool,
    /// A start has left an account over its quota, so a run that has had its turn may now find victims.
    has_lent: bool,
    /// The kinds of host that a run with a reservation could use. Another gets one only if it could use none of them.
    contested: u64,
    /// The hosts that have changed since the last pass, each with its kind and its room.
    openings: Vec<(HostId, u64, Room)>,
    preemption_searches: usize,
    reservation_searches: usize,
}

impl Cluster {
    /// True if it has let go of a hold or made a borrower, and another pass is needed.
    pub(crate) fn pass(&mut self, now: Timestamp) -> bool {
        let mut pass = self.begin_pass(now);
        let mut lines: Vec<_> = self.queue.awake.iter().copied().collect();
        for is_borrowing in [false, true] {
            pass.is_borrowing = is_borrowing;
            lines.drain(..).for_each(|line| self.line_up(&mut pass, line, Bound::Unbounded));
            self.line_up_claimants(&mut pass);
            while let Some(turn) = pass.turns.next(&self.accounts, now) {
                if turn.gate.is_none_or(|gate| self.concerns(&pass, &gate)) && !self.serve(&mut pass, turn) {
                    lines.push(turn.line);
                }
            }
        }
        self.queue.tidy();
        self.drop_claims(|cluster, run| !cluster.holders.contains_key(&run));
        self.passed_edition = self.index.edition;
        self.index.changed = pass
            .earlier_holds
            .into_iter()
            .filter(|(host, hold)| self.holds.get(host) != Some(hold))
            .map(|(host, _)| host)
            .collect();
        pass.has_lent || !self.index.changed.is_empty()
    }

    fn begin_pass(&mut self, now: Timestamp) -> Pass {
        self.index.refresh(&mut self.hosts);
        self.index.learn(&self.hosts);
        if self.index.changed.len() > MAX_OPENINGS || self.passed_edition != self.index.edition {
            self.queue.wake_all();
            self.index.changed.clear();
        }
        self.drop_claims(|cluster, run| !cluster.queue.has(run));
        self.pledges = Default::default();
        // Claimants keep their room and their quota, even against runs ahead of them, or the victims were stopped in vain.
        let earlier_holds = self.holds.clone();
        self.holds.retain(|_, hold| hold.is_clearing());
        for run in self.claimants() {
            self.pledge(run, &self.runs[&run].request(), true);
        }
        let opening = |id: &HostId| Some((*id, self.index.kind_bit(*id), self.hosts.get(id)?.free.clone()));
        Pass {
            now,
            openings: self.index.changed.iter().filter_map(opening).collect(),
            next_seniority: self.holders.values().map(|holder| holder.seniority + 1).max().unwrap_or(0),
            turns: Turns::new(std::mem::take(&mut self.holders), &self.queue),
            earlier_holds,
            is_borrowing: false,
            has_lent: false,
            contested: 0,
            preemption_searches: 0,
            reservation_searches: 0,
        }
    }

    /// Whether a line that is asleep might start, preempt or get a reservation.
    fn concerns(&self, pass: &Pass, gate: &Gate) -> bool {
        gate.kinds & pass.contested == 0 && pass.reservation_searches < MAX_VAIN_SEARCHES
            || !self.yielding.is_empty() && pass.preemption_searches < MAX_VAIN_SEARCHES
            || pass.openings.iter().any(|(_, kind, room)| gate.opens_for(*kind, room))
    }

    /// False if it has to borrow, and so must wait until all others have had their turn.
    fn serve(&mut self, pass: &mut Pass, Turn { ticket, line, .. }: Turn) -> bool {
        self.queue.wake(line);
        let request = self.queue.lines[&line].request.clone();
        let held = pass.turns.holders.get(&ticket.run).copied();
        let own = if pass.is_borrowing { u64::MAX } else { self.budget(ticket.run, &request, pass.now) };
        let is_short = request.demand.choices.iter().all(|ranks| Demand::gpu_millis(ranks) > own);
        // A hold is not lost because later runs of the same account have turned its holder into a borrower. One that
        // need not borrow may not, or it would take back what was lent only to have it taken back in turn.
        let must_borrow = is_short && request.is_preemptible && held.is_some_and(|holder| !holder.is_borrowing);
        // For the same reason it borrows nothing for the top of its range.
        let needed = || request.demand.choices.iter().map(|ranks| Demand::gpu_millis(ranks)).max().unwrap_or(0);
        let (budget, is_over) = if must_borrow { (needed(), false) } else { (own, is_short) };
        if is_over && request.is_preemptible {
            return false;
        }
        if held.is_some() && self.is_a_claimant(ticket.run) {
            self.drop_claims(|_, run| run == ticket.run);
            self.drop_pledges(ticket.run);
        }
        if is_over {
            self.wait_for_quota(pass, ticket, line, &request);
        } else if self.try_start(ticket, line, &request, budget, pass.now) {
            pass.openings.iter_mut().for_each(|(host, _, room)| room.clone_from(&self.hosts[host].free));
            pass.turns.reconsider(&request.owner);
            pass.has_lent |= self.accounts.allowances(&request.owner).any(|it| it.held > it.quota);
            self.line_up(pass, line, Bound::Unbounded);
        } else {
            self.block(pass, ticket, line, &request, budget);
        }
        true
    }

    fn wait_for_quota(&mut self, pass: &mut Pass, ticket: Ticket, line: u64, request: &Request) {
        let kinds = self.gate(line, &request.demand).kinds;
        let has_hold =
            kinds & pass.contested == 0 && self.keep_holds(ticket.run, request, &pass.earlier_holds, pass.now);
        if has_hold {
            pass.contested |= kinds;
        }
        if self.pledge(ticket.run, request, has_hold) {
            self.note_holder(pass, ticket);
        }
        self.tell(line, Wait::Quota);
    }

    fn gate(&mut self, line: u64, demand: &Demand) -> Gate {
        let known = self.queue.lines[&line].gate.filter(|(_, edition)| *edition == self.index.edition);
        let suitable = demand.needs().flat_map(|need| {
            self.index.samples(&self.hosts, need).into_iter().filter(|host| need.could_use(host).is_ok())
        });
        let gate = known.map_or_else(
            || Gate::of(demand, suitable.fold(0, |kinds, host| kinds | self.index.kind_bit(host.record.id))),
            |(gate, _)| gate,
        );
        self.queue.lines.entry(line).and_modify(|line| line.gate = Some((gate, self.index.edition)));
        gate
    }

    fn line_up(&self, pass: &mut Pass, number: u64, after: Bound<Ticket>) {
        let line = &self.queue.lines[&number];
        line.tickets
            .range((after, Bound::Unbounded))
            .take(1)
            .for_each(|head| pass.turns.add(&line.request.owner, *head, number));
    }

    /// One that is not the head of its line needs a turn too, or its claim would lapse.
    fn line_up_claimants(&self, pass: &mut Pass) {
        for run in self.claimants().iter().filter(|run| !self.holders.contains_key(run)).map(|run| &self.runs[run]) {
            self.queue.line_of(run.id).into_iter().for_each(|line| pass.turns.add(&run.owner(), Ticket::of(run), line));
        }
    }

    fn try_start(&mut self, ticket: Ticket, line: u64, request: &Arc<Request>, budget: u64, now: Timestamp) -> bool {
        for choice in 0..request.demand.choices.len() {
            let ranking = self.queue.lines.get_mut(&line).and_then(|line| line.rankings.get_mut(choice));
            let best = ranking.and_then(|(need, number)| {
                self.index.best(need, number, &self.hosts, |host| self.holds.contains_key(host))
            });
            // Most blocked lines get no further, and are spared the look at their run.
            let image = (best.is_some() || request.demand.nodes() > 1)
                .then(|| self.runs[&ticket.run].spec.image.as_deref())
                .flatten();
            if let Some(placements) = self.seat(&Applicant { request, image, budget, now }, choice, best) {
                self.place(ticket.run, placements, now);
                self.index.refresh(&mut self.hosts);
                return true;
            }
        }
        false
    }

    fn block(&mut self, pass: &mut Pass, ticket: Ticket, line: u64, request: &Request, budget: u64) {
        let gate = self.gate(line, &request.demand);
        if gate.kinds == 0 {
            return self.tell(line, Wait::Room);
        }
        if pass.preemption_searches < MAX_VAIN_SEARCHES
            && self.preempt_for(ticket, request, budget, pass.is_borrowing, pass.now)
        {
            self.note_holder(pass, ticket);
            self.pledge(ticket.run, request, true);
            self.tell_run(ticket.run, Wait::Victims);
            self.queue.lines.get_mut(&line).map(|line| line.untold.insert(ticket));
            // The next in line may make room for itself too.
            return self.line_up(pass, line, Bound::Excluded(ticket));
        }
        pass.preemption_searches += 1;
        // One that is tied to a host contests only that host.
        let kinds = if request.demand.needs().any(|need| need.home().is_some()) { 0 } else { gate.kinds };
        if pass.reservation_searches < MAX_VAIN_SEARCHES && kinds & pass.contested == 0 {
            let is_yielding = pass.is_borrowing || self.accounts.allowances(&request.owner).next().is_none();
            if self.reserve(ticket, request, &pass.earlier_holds, is_yielding, pass.now) {
                self.note_holder(pass, ticket);
                self.pledge(ticket.run, request, true);
                pass.contested |= kinds;
            } else {
                pass.reservation_searches += 1;
            }
        }
        self.tell(line, Wait::Room);
        if kinds != 0 && request.demand.choices.iter().all(|ranks| Demand::gpu_millis(ranks) <= budget) {
            self.queue.put_to_sleep(line, ticket, gate);
        }
    }

    fn note_holder(&mut self, pass: &mut Pass, ticket: Ticket) {
        let seniority = pass.turns.holders.get(&ticket.run).map_or(pass.next_seniority, |holder| holder.seniority);
        self.holders.insert(ticket.run, Holder { seniority, is_borrowing: pass.is_borrowing });
        pass.next_seniority += 1;
    }

    /// What keeps it from the host that is nearest to taking it.
    pub(crate) fn nearest_obstacle(&self, demand: &Demand) -> Option<Obstacle> {
        if demand.nodes() > 1 && !self.could_ever_place(demand) {
            return Some(Obstacle::Never(Lack::Hosts));
        }
        let obstacles = demand.needs().flat_map(|need| {
            // The fullest host of a kind is what stops a gang, where the emptiest would take a rank.
            let fullest = self
                .index
                .kinds()
                .filter(|_| demand.nodes() > 1)
                .filter_map(|(_, kind)| self.hosts.get(&kind.hosts().last()?));
            let held = self.holds.keys().filter_map(|id| self.hosts.get(id));
            self.index
                .samples(&self.hosts, need)
                .into_iter()
                .chain(fullest)
                .chain(held)
                .filter_map(move |host| self.obstacle(need, host))
        });
        obstacles.max()
    }
}
