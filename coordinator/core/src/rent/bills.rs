//! Who pays for each rented machine, and what happens at a `max_cost`.
//!
//! A fleet pays for its machines from the order until they are gone. The runs on a machine split its price by what they hold,
//! and a run pays for a machine that boots for it. A project pays for its runs, and for a machine that idles after one of them.

use std::collections::{BTreeMap, BTreeSet};

use berth_protocol::{
    api::Status,
    attempt::Reason,
    event::{Entry, Topic},
    id::RunId,
    offer::Dollars,
    renting::Spending,
    resources::Allocation,
    time::Timestamp,
};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::{Cluster, ended},
    demand::Demand,
    host::Host,
    refusals::Refusal,
    run::{Ending, State, Stop},
};

/// Stored only when its price changes, since the time after that can be added whenever it is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meter {
    spent: f64,
    /// For an hour.
    pub price: f64,
    as_of: Timestamp,
}

impl Meter {
    pub fn running(price: f64, since: Timestamp) -> Self {
        Self { spent: 0.0, price, as_of: since }
    }

    pub fn is_unused(&self) -> bool {
        *self == Self::default()
    }

    pub fn cost(&self, now: Timestamp) -> f64 {
        self.spent + self.price * now.since(self.as_of).as_secs_f64() / 3600.0
    }

    /// False if nothing has changed.
    fn set_price(&mut self, price: f64, now: Timestamp) -> bool {
        let is_new = (price - self.price).abs() > 1e-9;
        if is_new {
            *self = Self { spent: self.cost(now), price, as_of: now.max(self.as_of) };
        }
        is_new
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Purse {
    /// `fleet/NAME` or `project/NAME`.
    pub(crate) key: String,
    meter: Meter,
    max_cost: Option<Dollars>,
}

fn fleet_key(name: &str) -> String {
    format!("fleet/{name}")
}

fn project_key(name: &str) -> String {
    format!("project/{name}")
}

/// The largest part that it holds of any of the host's resources.
fn share(host: &Host, held: &Allocation) -> f64 {
    let parts = [
        (held.gpu_millis(), host.whole.gpu_millis()),
        (held.cpu_millis, host.whole.cpu_millis),
        (held.memory_mib, host.whole.memory_mib),
    ];
    parts.into_iter().map(|(part, whole)| part as f64 / whole.max(1) as f64).fold(1e-6, f64::max)
}

impl Cluster {
    fn amend_purse(&mut self, key: &str, change: impl FnOnce(&mut Purse) -> bool) {
        let purse =
            self.market.purses.entry(key.into()).or_insert_with(|| Purse { key: key.into(), ..Purse::default() });
        if change(purse) {
            self.changes.purses.insert(key.into(), Some(purse.clone()));
        }
    }

    fn set_cap(&mut self, key: &str, max_cost: Option<Dollars>, now: Timestamp) {
        self.amend_purse(key, |purse| std::mem::replace(&mut purse.max_cost, max_cost) != max_cost);
        self.note_caps(now);
    }

    pub(crate) fn cap_fleet(&mut self, name: &str, max_cost: Option<Dollars>, now: Timestamp) {
        self.set_cap(&fleet_key(name), max_cost, now);
    }

    pub fn cap_project(&mut self, name: &str, max_cost: Option<Dollars>, now: Timestamp) -> Result<Spending, Refusal> {
        self.project(name)?;
        self.set_cap(&project_key(name), max_cost, now);
        Ok(self.spending_of_project(name, now))
    }

    pub(crate) fn drop_purse(&mut self, topic: Topic, name: &str) {
        let key = format!("{topic}/{name}");
        self.market.capped.remove(&key);
        if self.market.purses.remove(&key).is_some() {
            self.changes.purses.insert(key, None);
        }
    }

    fn spending(&self, key: &str, now: Timestamp) -> Spending {
        let view = |it: &Purse| Spending { cost: it.meter.cost(now), price: it.meter.price, max_cost: it.max_cost };
        self.market.purses.get(key).map(view).unwrap_or_default()
    }

    pub(crate) fn spending_of_fleet(&self, name: &str, now: Timestamp) -> Spending {
        self.spending(&fleet_key(name), now)
    }

    pub(crate) fn spending_of_project(&self, name: &str, now: Timestamp) -> Spending {
        self.spending(&project_key(name), now)
    }

    /// Sets every meter to what is rented and placed now. A run that has just ended is still in memory.
    pub(super) fn bill(&mut self, now: Timestamp) {
        let (mut runs, mut purses) = (BTreeMap::<RunId, f64>::new(), BTreeMap::<String, f64>::new());
        for (host, rental) in self.rentals().filter(|(_, rental)| rental.meter().price > 0.0) {
            let (price, fleet) = (rental.meter().price, &host.record.fleet);
            let tenants =
                host.tenants.values().filter_map(|tenant| Some((tenant.run?, share(host, &tenant.allocation))));
            let awaiting =
                rental.purpose.or(rental.kept).map(|seat| (seat.root, 1.0)).filter(|_| host.tenants.is_empty());
            let payers: Vec<_> = tenants
                .chain(awaiting)
                .filter_map(|(id, share)| Some((self.runs.get(&id)?, share)))
                .filter(|(run, _)| !run.status().is_finished())
                .collect();
            let whole: f64 = payers.iter().map(|(_, share)| share).sum();
            for (run, share) in &payers {
                let ids = BTreeSet::from([run.id, run.root()]);
                ids.into_iter().for_each(|id| *runs.entry(id).or_default() += price * share / whole);
                *purses.entry(project_key(&run.project)).or_default() += price * share / whole;
            }
            let last_user = rental.payer.as_ref().filter(|name| payers.is_empty() && self.project(name).is_ok());
            let keys = last_user
                .map(|name| project_key(name))
                .into_iter()
                .chain(self.fleets.get(fleet).map(|_| fleet_key(fleet)));
            keys.for_each(|key| *purses.entry(key).or_default() += price);
        }
        let earlier = std::mem::replace(&mut self.market.metered, runs.keys().copied().collect());
        for id in earlier.into_iter().chain(runs.keys().copied()) {
            let price = runs.get(&id).copied().unwrap_or(0.0);
            if self.runs.get_mut(&id).is_some_and(|run| run.meter.set_price(price, now)) {
                self.changed.insert(id);
            }
        }
        for key in self.market.purses.keys().chain(purses.keys()).cloned().collect::<BTreeSet<_>>() {
            self.amend_purse(&key, |purse| purse.meter.set_price(purses.get(&key).copied().unwrap_or(0.0), now));
        }
    }

    pub(crate) fn is_capped(&self, fleet: &str, project: Option<&str>) -> bool {
        let capped = &self.market.capped;
        !capped.is_empty()
            && self.fleets.get(fleet).is_some_and(|fleet| fleet.spec.renting.is_some())
            && (capped.contains(&fleet_key(fleet)) || project.is_some_and(|name| capped.contains(&project_key(name))))
    }

    /// Such as `the fleet gpus has cost its `max_cost` of $100.00`.
    pub(crate) fn show_cap(&self, fleet: &str, project: &str) -> Option<String> {
        let keys = [fleet_key(fleet), project_key(project)];
        let key = keys.iter().find(|key| self.is_capped(fleet, Some(project)) && self.market.capped.contains(*key))?;
        Some(format!(
            "the {} has cost its `max_cost` of {}",
            key.replacen('/', " ", 1),
            self.market.purses.get(key)?.max_cost?
        ))
    }

    /// Of the fleets that a run names, or of all.
    pub(crate) fn cap_in_the_way(&self, project: &str, demand: &Demand) -> Option<String> {
        let named =
            self.fleets.keys().filter(|fleet| demand.choices[0][0].names(fleet) && self.is_shared_with(fleet, project));
        named.filter(|_| !self.market.capped.is_empty()).find_map(|fleet| self.show_cap(fleet, project))
    }

    pub(super) fn note_caps(&mut self, now: Timestamp) {
        let is_spent = |purse: &&Purse| purse.max_cost.is_some_and(|most| purse.meter.cost(now) >= most.into());
        let capped: BTreeSet<_> = self.market.purses.values().filter(is_spent).map(|purse| purse.key.clone()).collect();
        if capped != self.market.capped {
            self.market.capped = capped;
            self.apply_policies();
            self.queue.wake_all();
        }
    }

    pub(super) fn enforce_caps(&mut self, now: Timestamp) {
        let before = self.market.capped.clone();
        self.note_caps(now);
        for key in self.market.capped.difference(&before).cloned().collect::<Vec<_>>() {
            let entry = match key.split_once('/') {
                Some(("project", name)) => Entry::new(Topic::Project, name, "capped", now).within(name),
                other => Entry::new(Topic::Fleet, other.unwrap_or_default().1, "capped", now),
            };
            self.record(entry.saying("it has cost its `max_cost`, so its jobs on rented machines are stopped"));
        }
        let mut doomed = BTreeMap::new();
        for (host, _) in self.rentals().filter(|_| !self.market.capped.is_empty()) {
            let runs = host.tenants.values().filter_map(|tenant| self.runs.get(&tenant.run?));
            doomed.extend(runs.filter_map(|run| Some((run.id, self.show_cap(&host.record.fleet, &run.project)?))));
        }
        for run in self.market.metered.iter().filter_map(|id| self.runs.get(id)).filter(|run| run.parent.is_none()) {
            let Some(most) = run.spec.max_cost.filter(|most| run.meter.cost(now) >= f64::from(*most)) else { continue };
            let family = self.runs.range(run.id..).take_while(|(_, it)| it.root() == run.id);
            doomed.extend(family.map(|(id, _)| (*id, format!("{} has cost its `max_cost` of {most}", run.name))));
        }
        // Items first, so that each ends for this cause and not for its parent's stop.
        doomed.into_iter().rev().for_each(|(id, why)| self.stop_for_cost(id, why, now));
    }

    fn stop_for_cost(&mut self, id: RunId, why: String, now: Timestamp) {
        let Some(run) = self.runs.get(&id).filter(|run| run.status() != Status::Stopping) else { return };
        if matches!(run.state, State::Parenting | State::Serving) {
            self.add_to_history(id, why.clone(), now);
            let ending =
                Ending { status: Status::Failed, reason: Reason::MaxCost, exit_code: None, message: why, at: now };
            self.update(id, now, |run| {
                run.serving.iter_mut().for_each(|serving| serving.ending = Some(ending.clone()));
                run.family.iter_mut().for_each(|family| family.verdict = Some(ending.clone()));
            });
            return self.stop(id, None, false, now);
        }
        self.update(id, now, |run| match &mut run.state {
            State::Placed(placed) => {
                (placed.stop, placed.dismissal) = (Some(Stop::Graceful), Some((Reason::MaxCost, why)))
            }
            State::Finished(_) => {}
            state => *state = ended(Status::Failed, Reason::MaxCost, why, now),
        });
    }
}
