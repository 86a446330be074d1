//! What goes into the record of events, in the same commit as what it tells of.

use berth_protocol::{
    api::Event,
    event::{Entry, Topic},
    host::Inventory,
    id::HostId,
    time::Timestamp,
};

use crate::{changes::Changes, cluster::Cluster, run::Run};

impl Changes {
    /// In the order of their times. Those of runs are made only here, which keeps that work out of scheduling.
    pub fn events(&self) -> Vec<Entry> {
        let mut entries = self.deeds.clone();
        for (run, count) in self.runs.iter().zip(&self.fresh_history) {
            if self.submitted.contains(&run.id) && run.parent.is_none() {
                let entry = Entry::new(Topic::Run, &run.name, "submitted", run.submitted_at)
                    .within(&run.project)
                    .of_run(run.id);
                entries.push(Entry { user: Some(run.user.clone()), ..entry.saying(run.spec.show_resources()) });
            }
            let fresh = &run.history[run.history.len().saturating_sub(*count)..];
            entries.extend(fresh.iter().map(|event| entry_of(run, event)));
        }
        entries.sort_by_key(|entry| entry.at);
        entries
    }
}

fn entry_of(run: &Run, Event { at, status, message, user }: &Event) -> Entry {
    let action = if user.is_some() { "entered".into() } else { status.to_string() };
    let reason = run.reason().filter(|_| status.is_finished()).map(|reason| format!(" ({reason})")).unwrap_or_default();
    let entry = Entry::new(Topic::Run, &run.name, &action, *at).within(&run.project).of_run(run.id);
    Entry { user: user.clone(), ..entry.saying(format!("{message}{reason}")) }
}

impl Cluster {
    pub fn record(&mut self, entry: Entry) {
        self.changes.deeds.push(entry);
    }

    pub(crate) fn record_of_host(&mut self, host: HostId, action: &str, message: String, now: Timestamp) {
        if let Some(host) = self.hosts.get(&host) {
            self.record(Entry::new(Topic::Host, &host.record.name, action, now).saying(message));
        }
    }

    pub(crate) fn take_inventory(&mut self, host: HostId, inventory: Inventory, now: Timestamp) {
        let inventory = match self.rental(host) {
            Some((_, rental)) => rental.corrected(host, inventory),
            None => inventory,
        };
        if inventory.is_doomed {
            self.doom(host, now);
        }
        let Some(before) = self.hosts.get(&host).map(|host| &host.record.inventory) else { return };
        let mut news = Vec::new();
        for gpu in &inventory.gpus {
            if gpu.healthy != before.gpus.iter().all(|old| old.uuid != gpu.uuid || old.healthy) {
                let cause = gpu.problem.as_ref().map(|problem| format!(": {problem}")).unwrap_or_default();
                news.push((if gpu.healthy { "gpu-healthy" } else { "gpu-unhealthy" }, format!("{}{cause}", gpu.uuid)));
            }
        }
        match (&before.blocked, &inventory.blocked) {
            (None, Some(cause)) => news.push(("blocked", cause.clone())),
            (Some(_), None) => news.push(("unblocked", String::new())),
            _ => {}
        }
        news.into_iter().for_each(|(action, message)| self.record_of_host(host, action, message, now));
        self.amend_host(host, |record| record.inventory = inventory);
    }
}
