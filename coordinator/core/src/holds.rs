//! Room that is kept for a blocked run, and what may be placed around it.

use std::collections::{BTreeMap, BTreeSet};

use berth_protocol::{
    id::{HostId, RunId},
    time::Timestamp,
};

use crate::{
    accounts::Allowance,
    cluster::Cluster,
    demand::{Demand, Need},
    host::{Host, Lodger},
    matching,
    queue::{Request, Ticket},
    room::{Grant, Room},
    run::Run,
};

/// A reservation looks at so many of the emptiest hosts of each kind, and so many of those whose jobs end first.
const CANDIDATES: usize = 4;
const ENDINGS: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    pub holder: Ticket,
    /// Several, where runs have each preempted for a place on this host.
    pub needs: Vec<Need>,
    /// When the holder starts at the latest.
    pub until: Option<Timestamp>,
    /// The runs that its room is being cleared for, one for each need. With any, a preemptible run would only be stopped again.
    pub claimants: Vec<RunId>,
    /// The holder has no quota, or is over it. One that takes back what it has lent may have the host.
    pub is_yielding: bool,
}

pub type Holds = BTreeMap<HostId, Hold>;

/// The runs that have holds, each with its place in the order in which they got them.
pub type Holders = BTreeMap<RunId, Holder>;

#[derive(Clone, Copy)]
pub struct Holder {
    pub seniority: u64,
    pub is_borrowing: bool,
}

/// Quota that is kept for a blocked run, so that smaller ones of its project or user cannot starve it.
pub struct Pledge {
    pub run: RunId,
    pub gpu_millis: u64,
    /// When the run starts at the latest.
    pub until: Option<Timestamp>,
}

pub type Pledges = [BTreeMap<String, Vec<Pledge>>; 2];

impl Hold {
    pub fn is_clearing(&self) -> bool {
        !self.claimants.is_empty()
    }

    /// With no time known, it waits for every job that was there before it, but for replicas.
    fn outlasts(&self, tenant: &Lodger) -> bool {
        match self.until {
            _ if self.is_clearing() => !tenant.is_leaving,
            _ if tenant.is_preemptible && tenant.passed == Some(self.holder.run) => false,
            Some(until) => tenant.ends_by.is_none_or(|end| end > until),
            None => tenant.is_lasting || tenant.passed == Some(self.holder.run),
        }
    }

    /// Whether a later run can have this without delaying the holder.
    pub fn admits(&self, host: &Host, request: &Request, grant: &Grant, now: Timestamp) -> bool {
        let ends_in_time = self.until.zip(request.span).is_some_and(|(until, span)| now.after(span) <= until);
        !self.is_clearing() && (ends_in_time || request.is_preemptible)
            || seat_all(&self.needs, host.room_beside(|tenant| self.outlasts(tenant)).after(grant), host).is_some()
    }
}

/// What is left once they all have their place. A range has its lower bound, or the answer would depend on their order.
pub fn seat_all(needs: &[Need], room: Room, host: &Host) -> Option<Room> {
    needs.iter().try_fold(room, |room, need| {
        let mut grant = need.fit(&room, host).ok()?;
        while need.give_up_a_card(&mut grant, host) {}
        Some(room.after(&grant))
    })
}

fn fits_beside_replicas(need: &Need, host: &Host) -> bool {
    let is_lasting = |tenant: &Lodger| tenant.is_lasting;
    !host.tenants.values().any(is_lasting) || need.fit(&host.room_beside(is_lasting), host).is_ok()
}

/// When the need is sure to fit, if the tenants' limits say.
fn free_by(need: &Need, host: &Host, run: RunId, now: Timestamp) -> Option<Timestamp> {
    let times: BTreeSet<_> =
        host.tenants.values().filter_map(|tenant| tenant.ends_by).map(|end| end.max(now)).chain([now]).collect();
    let stays = |tenant: &Lodger, time| {
        tenant.ends_by.is_none_or(|end| end > time) && !(tenant.is_preemptible && tenant.passed == Some(run))
    };
    times.into_iter().find(|time| need.fit(&host.room_beside(|tenant| stays(tenant, *time)), host).is_ok())
}

impl Cluster {
    /// The thousandths of a GPU that its quotas leave it. What its owner has borrowed does not count against a firm run.
    pub(crate) fn budget(&self, run: RunId, request: &Request, now: Timestamp) -> u64 {
        self.accounts
            .allowances(&request.owner)
            .map(|allowance| self.left_of(&allowance, run, request, now))
            .min()
            .unwrap_or(u64::MAX)
    }

    pub(crate) fn left_of(&self, allowance: &Allowance, run: RunId, request: &Request, now: Timestamp) -> u64 {
        let ends_in_time =
            |pledge: &Pledge| pledge.until.zip(request.span).is_some_and(|(until, span)| now.after(span) <= until);
        let pledges = self.pledges[allowance.kind as usize].get(allowance.name).into_iter().flatten();
        let pledged: u64 = pledges
            .take_while(|pledge| pledge.run != run)
            .filter(|pledge| !ends_in_time(pledge))
            .map(|pledge| pledge.gpu_millis)
            .sum();
        allowance.quota.saturating_sub(if request.is_preemptible {
            allowance.held + self.claimed_of(allowance, run)
        } else {
            allowance.firmly_held + pledged
        })
    }

    /// What other runs of the account will hold once their victims have gone. Were it taken for free, a run that is
    /// about to borrow could stop one that does not, which would take its room back, and so on without end.
    fn claimed_of(&self, allowance: &Allowance, run: RunId) -> u64 {
        let claims = self.holds.values().flat_map(|hold| hold.claimants.iter().zip(&hold.needs));
        let is_its_own = |other: &Run| [&other.project, &other.user][allowance.kind as usize] == allowance.name;
        let of_account = claims.filter(|(other, _)| self.runs.get(other).is_some_and(is_its_own));
        // A claim that has been made stands, whatever was claimed after it.
        if self.is_a_claimant(run) { 0 } else { of_account.map(|(_, need)| need.gpu_millis()).sum() }
    }

    /// Keeps the `earlier` reservation of a run that lacks only quota which is back by its time, as a backfill's is.
    pub(crate) fn keep_holds(&mut self, run: RunId, request: &Request, earlier: &Holds, now: Timestamp) -> bool {
        let kept = || earlier.iter().filter(|(_, hold)| hold.holder.run == run);
        let Some(until) = kept().find_map(|(_, hold)| hold.until) else { return false };
        let wanted: u64 = kept().map(|(_, hold)| Demand::gpu_millis(&hold.needs)).sum();
        let suffices = |allowance: Allowance| {
            let ending = self.endings.iter().take_while(|(end, ..)| *end <= until);
            let own = ending.filter_map(|(_, attempt, host)| {
                let tenant = self.hosts.get(host)?.tenants.get(attempt).filter(|tenant| !tenant.is_preemptible)?;
                let other = &self.runs[&tenant.run?];
                ([&other.project, &other.user][allowance.kind as usize] == allowance.name).then_some(tenant)
            });
            let returning: u64 = own.map(|tenant| tenant.allocation.gpu_millis()).sum();
            self.left_of(&allowance, run, request, now) + returning >= wanted
        };
        let is_sound = self.passed_edition == self.index.edition
            && kept().all(|(host, _)| !self.holds.contains_key(host))
            && self.accounts.allowances(&request.owner).all(suffices);
        self.holds.extend(kept().filter(|_| is_sound).map(|(host, hold)| (*host, hold.clone())));
        is_sound
    }

    pub(crate) fn claimants(&self) -> BTreeSet<RunId> {
        self.holds.values().flat_map(|hold| hold.claimants.iter().copied()).collect()
    }

    /// Lets go of the room that was being cleared for these runs.
    pub(crate) fn drop_claims(&mut self, is_dropped: impl Fn(&Self, RunId) -> bool) {
        let mut holds = std::mem::take(&mut self.holds);
        holds.retain(|_, hold| {
            if !hold.is_clearing() {
                return true;
            }
            (hold.claimants, hold.needs) =
                hold.claimants.drain(..).zip(hold.needs.drain(..)).filter(|(run, _)| !is_dropped(self, *run)).unzip();
            hold.is_clearing()
        });
        self.holds = holds;
    }

    pub(crate) fn drop_pledges(&mut self, run: RunId) {
        for accounts in &mut self.pledges {
            accounts.retain(|_, pledges| {
                pledges.retain(|pledge| pledge.run != run);
                !pledges.is_empty()
            });
        }
    }

    /// A run that has a hold gets one in each of its quotas. Any other gets one where it is the first that is short of it.
    pub(crate) fn pledge(&mut self, run: RunId, request: &Request, has_hold: bool) -> bool {
        // The quota that a replica lacks may be held by the ones that it is to replace.
        if !has_hold && self.runs[&run].spec.service.is_some() {
            return false;
        }
        let gpu_millis = request.demand.choices.iter().map(|ranks| Demand::gpu_millis(ranks)).min().unwrap_or(0);
        let is_first_short = |it: &Allowance| {
            (it.quota.saturating_sub(it.firmly_held) + 1..=it.quota).contains(&gpu_millis)
                && !self.pledges[it.kind as usize].contains_key(it.name)
        };
        let allowances = self
            .accounts
            .allowances(&request.owner)
            .filter(|it| !request.is_preemptible && (has_hold || is_first_short(it)));
        let accounts: Vec<_> = allowances.map(|it| (it.kind, it.name.to_owned())).collect();
        let has_a_host =
            |need: &Need| self.index.samples(&self.hosts, need).into_iter().any(|host| need.could_use(host).is_ok());
        if accounts.is_empty() || !request.demand.needs().any(has_a_host) {
            return false;
        }
        let until = self.holds.values().find(|hold| hold.holder.run == run).and_then(|hold| hold.until);
        for (kind, name) in accounts {
            self.pledges[kind as usize].entry(name).or_default().push(Pledge { run, gpu_millis, until });
        }
        true
    }

    /// Keeps the hosts on which it can start soonest. `earlier` are the last pass's holds, and a tie stays with them,
    /// or the room that it has gathered would be lost again and again.
    pub(crate) fn reserve(
        &mut self,
        ticket: Ticket,
        request: &Request,
        earlier: &Holds,
        is_yielding: bool,
        now: Timestamp,
    ) -> bool {
        let was_held = |host: &HostId| earlier.get(host).is_some_and(|hold| hold.holder.run == ticket.run);
        // Where no job has a limit, no other hosts can be known to be better.
        let kept = || earlier.iter().filter(|(host, _)| was_held(host));
        let still_holds = |(host, hold): (&HostId, &Hold)| {
            hold.until.is_none()
                && hold.is_yielding == is_yielding
                && !hold.is_clearing()
                && !self.holds.contains_key(host)
        };
        if self.endings.is_empty()
            && self.passed_edition == self.index.edition
            && kept().count() == request.demand.nodes()
            && kept().all(still_holds)
        {
            self.holds.extend(kept().map(|(host, hold)| (*host, hold.clone())));
            return true;
        }
        let is_open = |host: &HostId| !self.holds.contains_key(host);
        let plan = |ranks: &[Need]| {
            let mut candidates: BTreeSet<_> =
                earlier.keys().copied().filter(was_held).chain(ranks.iter().filter_map(Need::home)).collect();
            candidates.extend(self.endings.iter().take(ENDINGS + ranks.len()).map(|(_, _, host)| *host));
            for (_, kind) in self.index.kinds() {
                let suits = |host: HostId| {
                    ranks.chunk_by(PartialEq::eq).any(|alike| alike[0].could_use(&self.hosts[&host]).is_ok())
                };
                let hosts = kind.hosts().filter(is_open).take(CANDIDATES + ranks.len() - 1);
                candidates.extend(kind.hosts().next().is_some_and(suits).then_some(hosts).into_iter().flatten());
            }
            let candidates: Vec<&Host> =
                candidates.iter().filter(|id| is_open(id)).filter_map(|id| self.hosts.get(id)).collect();
            let islands: BTreeSet<_> = candidates.iter().map(|host| host.island()).collect();
            let cost = |need: &Need, host: &Host| {
                let time = free_by(need, host, ticket.run, now).map_or(u64::MAX, |time| time.0);
                (time, !was_held(&host.record.id), std::cmp::Reverse((host.free.gpu_millis(), host.free.cpu_millis)))
            };
            let on_island = |island| {
                let seats = matching::assign(ranks, |need| {
                    let suits = |(_, host): &(usize, &&Host)| {
                        host.island() == island && need.could_use(host).is_ok() && fits_beside_replicas(need, host)
                    };
                    let soonest_first: BTreeSet<_> = candidates
                        .iter()
                        .enumerate()
                        .filter(suits)
                        .map(|(index, host)| (cost(need, host), index))
                        .collect();
                    soonest_first.into_iter().map(|(_, index)| index).collect()
                })?;
                let worst = seats.iter().zip(ranks).map(|(index, need)| cost(need, candidates[*index])).max()?;
                Some((
                    worst,
                    seats.into_iter().map(|index| candidates[index].record.id).zip(ranks.to_vec()).collect::<Vec<_>>(),
                ))
            };
            islands.into_iter().filter_map(on_island).min_by_key(|(worst, _)| *worst)
        };
        let Some(((time, ..), seats)) =
            request.demand.choices.iter().filter_map(|ranks| plan(ranks)).min_by_key(|(worst, _)| *worst)
        else {
            return false;
        };
        let until = (time < u64::MAX).then_some(Timestamp(time));
        self.holds.extend(seats.into_iter().map(|(host, need)| {
            (host, Hold { holder: ticket, needs: vec![need], until, claimants: Vec::new(), is_yielding })
        }));
        true
    }
}
