//! Catches up after a restore. The backup has runs as waiting that have since been started, so nothing is placed until each host
//! has said what it remembers. Such a run is then given the attempts that it really had, in place of new ones.

use berth_protocol::{
    api::HostView,
    attempt::{Goal, Observation, Origin, Progress},
    id::{HostId, RunId},
    message::Down,
    time::Timestamp,
};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::Cluster,
    fleets::refuse,
    host::{Contact, HostRecord},
    refusals::Refusal,
    run::{Attempt, State},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recollection {
    pub(crate) run: RunId,
    attempts: Vec<(HostId, Origin, Observation)>,
}

impl HostRecord {
    /// As a restore leaves it.
    pub fn restored(self, now: Timestamp) -> Self {
        let may_have_run = self.removed_at.is_none() && self.inventory.cpus > 0;
        let rental = self.rental.map(|rental| rental.restored(now).into());
        Self { owes_recollection: may_have_run, is_waived: false, rental, ..self }
    }

    pub(crate) fn holds_up_scheduling(&self) -> bool {
        self.owes_recollection && !self.is_waived
    }
}

impl Cluster {
    /// Whether that attempt is one that the run, or an item that is yet to be made, would otherwise make again.
    fn lacks(&self, Origin { run: id, number, .. }: Origin, now: Timestamp) -> bool {
        let Some((_, nearest)) = self.runs.range(..=id).next_back() else { return false };
        if nearest.id == id {
            return nearest.jobs.first().is_some_and(|job| job.attempts.len() < number as usize);
        }
        let Some((parent, index)) = self.runs.get(&nearest.root()).zip(nearest.root().index_of(id)) else {
            return false;
        };
        match (&parent.spec.array, &parent.family) {
            (Some(_), Some(family)) => family.pending.contains(index),
            (Some(array), None) => index < array.size(),
            // Turns that were missed count as one, and one that is not due yet must really run.
            (None, family) => family
                .as_ref()
                .is_some_and(|family| index == family.turns + 1 && family.due.is_some_and(|due| due <= now)),
        }
    }

    pub(crate) fn restore_recollections(&mut self, all: Vec<Recollection>, now: Timestamp) {
        for Recollection { run, mut attempts } in all {
            attempts.retain(|(_, origin, _)| self.lacks(*origin, now));
            self.keep_recollection(Recollection { run, attempts });
        }
    }

    fn keep_recollection(&mut self, recollection: Recollection) {
        let (run, kept) = (recollection.run, Some(recollection).filter(|it| !it.attempts.is_empty()));
        self.adoptable.extend(kept.as_ref().map(|_| run));
        self.recollections.extend(kept.clone().map(|kept| (run, kept)));
        self.changes.recollections.insert(run, kept);
    }

    pub(crate) fn recall(&mut self, host: HostId, attempts: Vec<Observation>, is_last: bool, now: Timestamp) {
        if !self.hosts.get(&host).is_some_and(|host| host.record.owes_recollection) {
            return;
        }
        let mut spared = Vec::new();
        for seen in attempts.into_iter().filter(|seen| seen.attempt.is_on(host)) {
            spared.extend((!matches!(seen.progress, Progress::Finished(_))).then_some(seen.attempt));
            if let Some(origin) = seen.origin.filter(|origin| self.lacks(*origin, now)) {
                let mut attempts =
                    self.recollections.remove(&origin.run).map(|known| known.attempts).unwrap_or_default();
                attempts.retain(|(_, _, known)| known.attempt != seen.attempt);
                attempts.push((host, origin, seen));
                self.keep_recollection(Recollection { run: origin.run, attempts });
            }
        }
        spared.retain(|attempt| !self.placed.contains_key(attempt));
        self.amend_host(host, |record| {
            record.spared.extend(spared);
            record.owes_recollection = !is_last;
        });
    }

    /// Asks the host to stop the attempts of which there is no record. They keep their resources until they have ended.
    pub fn stop_unknown(&mut self, host: &str) -> Result<HostView, Refusal> {
        let host = &self.hosts[&self.find_host(host)?];
        if host.contact != Contact::Linked || host.record.owes_recollection {
            return refuse(format!("{} has not reported", host.record.name), "try again when it is back");
        }
        let unknown = host.tenants.iter().filter(|(_, tenant)| tenant.run.is_none());
        let stop = |(attempt, _): (&_, _)| {
            (host.record.id, Down::Desired { attempt: *attempt, goal: Goal::Stop { abort: false } })
        };
        self.changes.messages.extend(unknown.map(stop));
        Ok(host.view())
    }

    /// Gives a queued run the earliest try that its hosts remember. False if there is none with every rank.
    pub(crate) fn adopt(&mut self, id: RunId, now: Timestamp) -> bool {
        let Some(ranks) =
            self.runs.get(&id).filter(|run| matches!(run.state, State::Queued { .. })).map(|run| run.jobs.len())
        else {
            return false;
        };
        while let Some(Recollection { attempts, .. }) = self.recollections.remove(&id) {
            let first = attempts.iter().map(|(_, origin, _)| origin.number).min();
            let (mut tried, later): (Vec<_>, _) =
                attempts.into_iter().partition(|(_, origin, _)| Some(origin.number) == first);
            self.keep_recollection(Recollection { run: id, attempts: later });
            tried.retain(|(host, ..)| self.has_host(*host));
            tried.sort_by_key(|(_, origin, _)| origin.rank);
            if !tried.iter().map(|(_, origin, _)| origin.rank).eq(0..ranks) {
                continue;
            }
            let attempt = |(host, _, seen): &(_, _, Observation)| {
                Attempt::new(seen.attempt, &self.hosts[host], seen.allocation.clone(), now)
            };
            self.start_try(id, tried.iter().map(attempt).collect(), None, now);
            for (host, Origin { rank, .. }, Observation { attempt, progress, .. }) in tried {
                self.amend_host(host, |record| record.spared.retain(|other| *other != attempt));
                // It may have moved on since.
                self.changes.messages.push((host, Down::Desired { attempt, goal: Goal::Keep }));
                self.update(id, now, |run| run.advance(rank, progress, now));
            }
            return true;
        }
        false
    }
}
