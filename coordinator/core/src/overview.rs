//! The hosts, the queue and the services, as one user may see them. Only what is on a page is copied.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
};

use berth_protocol::{
    api::{HostStatus, HostView, LOCAL_FLEET},
    id::{HostId, RunId},
    overview::{Census, HostDetail, HostPage, HostQuery, QueueView, QueuedRun, ServiceLoad, Use},
    renting::{HostOffer, OfferQuery},
    spec::RunSpec,
    time::Timestamp,
};

use crate::{
    Cluster, Run,
    accounts::Owner,
    host::Host,
    run::{FOREIGN, State},
};

/// Of the runs that wait outside the queue, no more are looked at.
const MAX_LOOKED_AT: usize = 2000;
const MAX_ON_OFFER: usize = 100;

/// Numbers within names go by their value.
fn natural_order(one: &str, other: &str) -> Ordering {
    let same = one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    let digits = |name: &str| name.bytes().skip(same).take_while(u8::is_ascii_digit).count();
    digits(one).cmp(&digits(other)).then_with(|| one.cmp(other))
}

fn host_order(one: &&Host, other: &&Host) -> Ordering {
    let (one, other) = (&one.record, &other.record);
    let by_fleet = (one.fleet != LOCAL_FLEET, &one.fleet).cmp(&(other.fleet != LOCAL_FLEET, &other.fleet));
    by_fleet.then_with(|| natural_order(&one.name, &other.name))
}

/// The first so many, in order.
fn least<T>(mut all: Vec<T>, count: usize, order: impl Fn(&T, &T) -> Ordering) -> Vec<T> {
    if count < all.len() {
        all.select_nth_unstable_by(count, &order);
        all.truncate(count);
    }
    all.sort_unstable_by(order);
    all
}

impl Host {
    fn usage(&self) -> Use {
        let gpu_millis = self.tenants.values().map(|tenant| tenant.allocation.gpu_millis()).sum::<u64>();
        Use {
            gpus: self.whole.cards.len() as f64,
            gpus_held: gpu_millis as f64 / 1000.0,
            gpus_busy: 0.0,
            cpus: self.whole.cpu_millis as f64 / 1000.0,
            cpus_held: self.healthy.cpu_millis.saturating_sub(self.free.cpu_millis) as f64 / 1000.0,
        }
    }
}

impl Cluster {
    /// Without the fleets that none of their projects may use.
    fn hosts_open_to(&self, viewer: &str) -> impl Iterator<Item = &Host> {
        let hidden: BTreeSet<_> = self.fleet_names().filter(|fleet| !self.sees_fleet(viewer, fleet)).collect();
        self.hosts.values().filter(move |host| !hidden.contains(&*host.record.fleet))
    }

    /// Without the names of other projects' runs.
    fn host_seen_by(&self, viewer: &str, host: &Host, now: Timestamp) -> HostView {
        let (mut view, sees_all) = (host.view_at(now), self.people.global_role(viewer).is_some());
        view.login.take_if(|_| !sees_all);
        for tenant in &mut view.attempts {
            let run = self.placed.get(&tenant.id).and_then(|(run, _)| self.runs.get(run));
            match run.filter(|run| self.people.sees(viewer, &run.project)) {
                Some(run) => {
                    (tenant.run_id, tenant.project, tenant.user) =
                        (Some(run.id), Some(run.project.clone()), Some(run.user.clone()));
                }
                None if sees_all => {}
                None => tenant.run = FOREIGN.into(),
            }
        }
        view
    }

    /// `now` is for their costs.
    pub fn hosts_seen_by(&self, viewer: &str, now: Timestamp) -> Vec<HostView> {
        let hosts = least(self.hosts_open_to(viewer).collect(), usize::MAX, host_order);
        hosts.into_iter().map(|host| self.host_seen_by(viewer, host, now)).collect()
    }

    /// With no samples yet.
    pub fn host_page(&self, viewer: &str, query: &HostQuery, limit: usize, now: Timestamp) -> HostPage {
        let part = query.search.as_deref().unwrap_or_default().as_bytes();
        let names = query.name.as_ref().map(|names| names.split(',').collect::<BTreeSet<_>>());
        let matches = |host: &&Host| {
            let name = &host.record.name;
            names.as_ref().is_none_or(|names| names.contains(name.as_str()))
                && query.fleet.as_ref().is_none_or(|fleet| *fleet == host.record.fleet)
                && (part.is_empty() || name.as_bytes().windows(part.len()).any(|own| own.eq_ignore_ascii_case(part)))
                && (!query.troubled || host.is_troubled())
        };
        let detail = |host: &Host| HostDetail {
            host: self.host_seen_by(viewer, host, now),
            gpu_links: host
                .record
                .inventory
                .gpu_links
                .iter()
                .map(|row| row.iter().copied().map(u32::from).collect())
                .collect(),
            samples: Vec::new(),
        };
        let (found, offset) = (self.hosts_open_to(viewer).filter(matches).collect::<Vec<_>>(), query.offset as usize);
        HostPage {
            total: found.len(),
            hosts: least(found, offset + limit, host_order).into_iter().skip(offset).map(detail).collect(),
        }
    }

    pub fn hosts_on_offer(&self, project: &str, user: &str, query: &OfferQuery, now: Timestamp) -> Vec<HostOffer> {
        let OfferQuery { resources, terms, fleets, .. } = query.clone();
        let (owner, spec) = (
            Owner { project: project.into(), user: user.into() },
            RunSpec { resources, terms, fleets, ..RunSpec::default() },
        );
        let Ok((_, request)) = self.jobs_for(owner, &spec) else { return Vec::new() };
        let judged = |host| {
            let need = request.demand.needs().find(|need| need.fit_ever(host).is_ok())?;
            Some((self.obstacle(need, host).is_none(), host))
        };
        let fitting = self.hosts_open_to(user).filter_map(judged).collect();
        let best =
            least(fitting, MAX_ON_OFFER, |one, other| other.0.cmp(&one.0).then_with(|| host_order(&one.1, &other.1)));
        best.into_iter()
            .map(|(has_room, host)| HostOffer { host: self.host_seen_by(user, host, now), has_room })
            .collect()
    }

    pub fn census(&self, viewer: &str) -> Census {
        let mut census = Census::default();
        for host in self.hosts_open_to(viewer) {
            census.hosts += 1;
            census.ready_hosts += usize::from(host.status() == HostStatus::Ready);
            census.jobs += host.tenants.len();
            census.usage.add(&host.usage(), 1.0);
        }
        census
    }

    /// `busy` gives a host's `gpus_busy`.
    pub fn use_by_fleet(&self, busy: impl Fn(HostId) -> f64) -> BTreeMap<String, Use> {
        let mut fleets = BTreeMap::<&String, Use>::new();
        for host in self.hosts.values() {
            fleets
                .entry(&host.record.fleet)
                .or_default()
                .add(&Use { gpus_busy: busy(host.record.id), ..host.usage() }, 1.0);
        }
        fleets.into_iter().map(|(fleet, usage)| (fleet.clone(), usage)).collect()
    }

    pub fn queue_seen_by(&self, viewer: &str, limit: usize, now: Timestamp) -> QueueView {
        let lines = self.queue.lines.values().filter(|line| self.people.sees(viewer, &line.request.owner.project));
        let (mut standings, mut heads, mut total) = (BTreeMap::new(), Vec::new(), 0);
        for line in lines {
            let owner = &line.request.owner;
            let standing = *standings.entry(owner).or_insert_with(|| self.accounts.standing(owner, now));
            heads.extend(line.tickets.first().map(|head| (head.among_all(standing, &self.holders), standing, line)));
            total += line.tickets.len();
        }
        let places =
            least(heads, limit, |one, other| one.0.cmp(&other.0)).into_iter().flat_map(|(_, standing, line)| {
                line.tickets.iter().take(limit).map(move |ticket| ticket.among_all(standing, &self.holders))
            });
        let in_line =
            least(places.collect(), limit, Ord::cmp).into_iter().filter_map(|(.., ticket)| self.runs.get(&ticket.run));

        let (resting, following) = (self.deadlines.iter().map(|(_, id)| id), self.dependents.iter().map(|(_, id)| id));
        let mut listed = BTreeSet::<RunId>::new();
        let aside =
            resting.take(MAX_LOOKED_AT).chain(following.take(MAX_LOOKED_AT)).filter_map(|id| self.runs.get(id)).filter(
                |run| {
                    matches!(run.state, State::BackingOff { .. } | State::Waiting { .. })
                        && self.people.sees(viewer, &run.project)
                        && listed.insert(run.id)
                },
            );
        let entry = |run: &Run| QueuedRun {
            run: run.view_at(now),
            more_items: run.parent.and_then(|parent| self.runs.get(&parent.id)?.items_to_come()).unwrap_or(0),
        };
        QueueView { runs: in_line.chain(aside).take(limit).map(entry).collect(), total }
    }

    /// By project and name.
    pub fn services_seen_by(&self, viewer: &str, limit: usize, now: Timestamp) -> Vec<ServiceLoad> {
        let all = self.services.iter().filter_map(|(id, watch)| Some((self.runs.get(id)?, &watch.meter)));
        let seen = all.filter(|(run, _)| self.people.sees(viewer, &run.project)).collect();
        let first =
            least(seen, limit, |(one, _), (other, _)| (&one.project, &one.name).cmp(&(&other.project, &other.name)));
        let view = |(run, meter): (&Run, &crate::scaling::Meter)| {
            let load = meter.load(60, now);
            ServiceLoad {
                run: run.view_at(now),
                rps: load.rps,
                in_flight: load.in_flight,
                needs_token: run.spec.service.as_ref().is_some_and(|service| service.access.auth),
                requests: meter.by_minute(now),
            }
        };
        first.into_iter().map(view).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_in_names_go_by_their_value() {
        let sorted = least(vec!["n10", "n2-b", "n100", "n", "n2-a", "m9", "n19"], 6, |a, b| natural_order(a, b));
        assert_eq!(sorted, ["m9", "n", "n2-a", "n2-b", "n10", "n19"]);
    }
}
