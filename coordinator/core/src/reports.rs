//! What hosts' messages, and their silence, do to the cluster.

use std::collections::BTreeSet;

use berth_protocol::{
    attempt::{Goal, Observation, Progress},
    id::{AttemptId, HostId, RunId},
    message::{Down, Up},
    time::Timestamp,
    upload::Hash,
};

use crate::{
    cluster::Cluster,
    host::{Contact, Lodger},
    placement::image_key,
    service::Vitals,
};

/// Of one host. With more than a hundred times as many in all, they are forgotten and learned again.
const MAX_IMAGES: usize = 1000;

impl Cluster {
    /// A host that has not been admitted, or has been removed, is not heard.
    pub fn hear(&mut self, host: HostId, message: Up, now: Timestamp) {
        match message {
            Up::Report { inventory, attempts } => {
                self.take_inventory(host, inventory, now);
                self.reconcile(host, attempts, now);
            }
            Up::Recalled { attempts, is_last } => self.recall(host, attempts, is_last, now),
            Up::Inventory { inventory } => self.take_inventory(host, inventory, now),
            Up::Observed { observation } => self.observe(host, observation, now),
            Up::VolumeErased { volume } => self.forget_volume(host, volume),
            Up::Renew { attempt, sent } => self.renew(host, attempt, sent),
            Up::Delivered { attempt } => drop(self.hosts.get_mut(&host).map(|host| host.undelivered.remove(&attempt))),
            Up::Images { images } => images.iter().take(MAX_IMAGES).for_each(|image| self.note_image(host, image)),
            Up::Probed { attempt, readiness } => {
                if let Some(&(run, rank)) = self.placed.get(&attempt).filter(|_| attempt.is_on(host)) {
                    self.update(run, now, |run| {
                        if let Some(attempt) = run.jobs[rank].attempts.last_mut() {
                            attempt.vitals = Some(Vitals::after(attempt.vitals.as_ref(), readiness, now));
                        }
                    });
                }
            }
            Up::Traffic { traffic } => self.note_traffic(Some(host), &traffic, now),
            Up::Metrics { .. } | Up::Unknown => {}
        }
    }

    fn note_image(&mut self, host: HostId, image: &str) {
        if self.images.len() > 100 * MAX_IMAGES {
            self.images.clear();
        }
        self.images.entry(image_key(image).into()).or_default().insert(host);
    }

    /// Whether one of the host's attempts has this upload.
    pub fn needs_upload(&self, host: HostId, project: &str, manifest: Hash) -> bool {
        let mut runs = self.ranks_on(host).into_iter().filter_map(|(run, _)| self.runs.get(&run));
        runs.any(|run| run.project == project && run.spec.uploads.iter().any(|upload| upload.manifest == manifest))
    }

    /// An attempt that has been given up may not have started yet, and so has no runner to end it.
    fn renew(&mut self, id: HostId, attempt: AttemptId, sent: u64) {
        let Some(host) = self.hosts.get(&id).filter(|host| host.contact == Contact::Linked) else { return };
        let answer = match host.tenants.get(&attempt) {
            Some(Lodger { run: Some(_), .. }) => Down::Renewed { attempt, sent },
            _ if host.record.owes_recollection || host.record.spared.contains(&attempt) => {
                Down::Renewed { attempt, sent }
            }
            _ => Down::Desired { attempt, goal: Goal::Stop { abort: false } },
        };
        self.changes.messages.push((id, answer));
    }

    /// Silence is not death: the host's runs keep their resources for any length of time, or until their leases end.
    pub fn link_lost(&mut self, host: HostId, now: Timestamp) {
        self.set_contact(host, Contact::Lost, now);
    }

    /// An attempt missing from the report has not ended for that. The host is asked about it.
    fn reconcile(&mut self, id: HostId, attempts: Vec<Observation>, now: Timestamp) {
        let Some(host) = self.hosts.get_mut(&id) else { return };
        let reported: BTreeSet<_> = attempts.iter().map(|observation| observation.attempt).collect();
        host.undelivered.clear();
        host.tenants.retain(|attempt, tenant| tenant.run.is_some() || reported.contains(attempt));
        for Observation { attempt, run_name, allocation, progress, .. } in &attempts {
            if !matches!(progress, Progress::Finished(_)) && !host.tenants.contains_key(attempt) {
                let stranger = Lodger { name: run_name.clone(), allocation: allocation.clone(), ..Lodger::default() };
                host.tenants.insert(*attempt, stranger);
                // The answer frees it, should the report have been out of date.
                self.changes.messages.push((id, Down::Desired { attempt: *attempt, goal: Goal::Keep }));
            }
        }
        self.changes.messages.extend(host.record.owes_recollection.then_some((id, Down::Recall)));
        self.amend_host(id, |record| record.spared.retain(|attempt| reported.contains(attempt)));
        attempts.into_iter().for_each(|observation| self.observe(id, observation, now));
        self.set_contact(id, Contact::Linked, now);
        for (run, rank) in self.ranks_on(id) {
            let run = &self.runs[&run];
            self.changes.messages.extend(run.wishes()[rank].and_then(|(_, wish)| self.goal(run, rank, wish)));
        }
        self.ask_to_erase(id);
    }

    fn set_contact(&mut self, id: HostId, contact: Contact, now: Timestamp) {
        let Some(host) = self.hosts.get_mut(&id) else { return };
        let before = std::mem::replace(&mut host.contact, contact);
        if before == Contact::Linked {
            host.silent_since = now;
            self.changes.has_errands |= host.record.rental.is_some();
        }
        self.index.rebuild(id);
        host.trouble.take_if(|_| contact == Contact::Linked);
        match (before, contact) {
            // A host that is there after the coordinator's restart is no news.
            (Contact::Awaited, Contact::Linked) => self.extend_grace(now),
            (Contact::Lost, Contact::Linked) => self.record_of_host(id, "linked", String::new(), now),
            (Contact::Linked | Contact::Awaited, Contact::Lost) => {
                self.record_of_host(id, "unreachable", "its jobs keep their resources".into(), now);
            }
            _ => {}
        }
        for (run, rank) in self.ranks_on(id) {
            self.update(run, now, |run| {
                if let Some(attempt) = run.jobs[rank].attempts.last_mut() {
                    attempt.silent_since = (contact == Contact::Lost).then_some(attempt.silent_since.unwrap_or(now));
                }
            });
        }
        self.needs_pass = true;
    }

    pub(crate) fn ranks_on(&self, host: HostId) -> Vec<(RunId, usize)> {
        let attempts = self.hosts.get(&host).into_iter().flat_map(|host| host.tenants.keys());
        attempts.filter_map(|attempt| self.placed.get(attempt).copied()).collect()
    }

    fn observe(&mut self, id: HostId, Observation { attempt, progress, .. }: Observation, now: Timestamp) {
        let Some(host) = self.hosts.get_mut(&id) else { return };
        // Looked up among the host's own tenants, so that no host speaks for another.
        let is_known = host.tenants.get(&attempt).is_some_and(|tenant| tenant.run.is_some());
        let may_be_adopted = host.record.owes_recollection || host.record.spared.contains(&attempt);
        if let Progress::Finished(outcome) = &progress {
            host.undelivered.extend((outcome.has_outputs || outcome.log_size > 0).then_some(attempt));
            self.changes.messages.push((id, Down::Stored { attempt }));
            self.needs_pass |= host.tenants.remove(&attempt).is_some();
            self.index.touch(id);
        }
        match self.placed.get(&attempt).filter(|_| is_known) {
            Some(&(run, rank)) => {
                if let (Progress::Running { .. }, Some(image)) = (&progress, self.runs[&run].spec.image.clone()) {
                    self.note_image(id, &image);
                }
                self.update(run, now, |run| run.advance(rank, progress, now));
            }
            // It has not run, and nobody is left to let it.
            None if progress == Progress::Prepared && !may_be_adopted => {
                self.changes.messages.push((id, Down::Desired { attempt, goal: Goal::Stop { abort: true } }))
            }
            None => {}
        }
    }
}
