//! Fleets, and what an admin does to their hosts: enrol, drain and remove.

use berth_protocol::{
    api::{HostView, LOCAL_FLEET},
    attempt::Outcome,
    event::Topic,
    fleet::{Enrolment, FleetSpec, FleetView, Hop},
    id::HostId,
    message::Down,
    renting::Renting,
    time::Timestamp,
};
use serde::{Deserialize, Serialize};

use crate::{
    admission::Token,
    cluster::Cluster,
    host::{Contact, Host, HostRecord},
    refusals::Refusal,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fleet {
    pub(crate) spec: FleetSpec,
    pub(crate) created_at: Timestamp,
    pub(crate) tokens: Vec<Token>,
    /// How many machines it is to have once, until it has had them.
    pub(crate) target: Option<u32>,
}

impl Fleet {
    pub(crate) fn named(name: &str, created_at: Timestamp) -> Self {
        Self {
            spec: FleetSpec { name: name.into(), ..FleetSpec::default() },
            created_at,
            tokens: Vec::new(),
            target: None,
        }
    }
}

pub(crate) fn refuse<T>(message: String, hint: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::Fleet { message, hint: hint.into() })
}

fn missing(kind: &str, name: &str) -> Refusal {
    Refusal::Missing { message: format!("there is no {kind} named {name:?}"), hint: "`berth fleet` lists them".into() }
}

impl Cluster {
    pub fn hosts(&self) -> Vec<HostView> {
        self.hosts_seen_by(berth_protocol::account::ADMIN, Timestamp(0))
    }

    pub fn has_host(&self, id: HostId) -> bool {
        self.hosts.contains_key(&id)
    }

    /// Of the hosts that the coordinator must reach by SSH.
    pub fn routes(&self) -> Vec<(HostId, Vec<Hop>)> {
        let records = self.hosts.values().map(|host| &host.record);
        records.filter(|host| !host.route.is_empty()).map(|host| (host.id, host.route.clone())).collect()
    }

    pub(crate) fn hosts_of(&self, fleet: &str) -> impl Iterator<Item = &Host> {
        self.hosts.values().filter(move |host| host.record.fleet == fleet)
    }

    pub(crate) fn fleet(&self, name: &str) -> Result<&Fleet, Refusal> {
        self.fleets.get(name).ok_or_else(|| missing("fleet", name))
    }

    fn view_fleet(&self, Fleet { spec, created_at, .. }: &Fleet, now: Timestamp) -> FleetView {
        FleetView {
            name: spec.name.clone(),
            created_at: *created_at,
            placement: spec.placement,
            blocks: spec.blocks,
            network: spec.network,
            env: spec.env.keys().cloned().collect(),
            renting: spec.renting.clone(),
            spending: self.spending_of_fleet(&spec.name, now),
            problem: self.market.shortfalls.get(&spec.name).cloned(),
            hosts: self.hosts_of(&spec.name).count(),
            volumes: self.hosts_of(&spec.name).flat_map(|host| self.volumes_on(host.record.id)).collect(),
        }
    }

    pub fn fleets_seen_by(&self, viewer: &str, now: Timestamp) -> Vec<FleetView> {
        let view = |fleet| {
            let mut view = self.view_fleet(fleet, now);
            // They are any project's, and matter only to one who deletes the fleet.
            view.volumes.retain(|_| self.people.global_role(viewer).is_some());
            view
        };
        self.fleets.values().filter(|fleet| self.sees_fleet(viewer, &fleet.spec.name)).map(view).collect()
    }

    /// Jobs that are running keep what they have.
    pub fn put_fleet(&mut self, spec: FleetSpec, now: Timestamp) -> Result<FleetView, Refusal> {
        let mut fleet = self.fleets.get(&spec.name).cloned().unwrap_or_else(|| Fleet::named(&spec.name, now));
        let nodes = |spec: &FleetSpec| spec.renting.as_ref().map(|renting| renting.nodes);
        if nodes(&spec) != nodes(&fleet.spec) {
            fleet.target = nodes(&spec).and_then(|nodes| nodes.target.filter(|target| *target > nodes.min));
        }
        fleet.spec = spec;
        if let Some(Renting { nodes, terms, .. }) = fleet.spec.renting.as_ref().filter(|_| !self.market.serves(&fleet))
            && nodes.max != Some(0)
            && (nodes.min > 0 || fleet.target.is_some() || !terms.allows_own_hosts())
        {
            return Err(match &terms.backends[..] {
                [] => Refusal::Fleet {
                    message: "the fleet asks for machines, and there is no backend to rent them from".into(),
                    hint: "add one to `backends` in server.yml, or list your own hosts in `ssh_config`".into(),
                },
                names => self.missing_backend(&names.join(" or ")),
            });
        }
        self.keep_fleet(fleet.clone());
        self.cap_fleet(&fleet.spec.name, fleet.spec.renting.as_ref().and_then(|renting| renting.max_cost), now);
        Ok(self.view_fleet(&fleet, now))
    }

    pub(crate) fn keep_fleet(&mut self, fleet: Fleet) {
        let name = fleet.spec.name.clone();
        self.hosts.values_mut().filter(|host| host.record.fleet == name).for_each(|host| {
            host.follow(Some(&fleet));
            self.index.rebuild(host.record.id);
        });
        self.changes.fleets.insert(name.clone(), Some(fleet.clone()));
        if self.fleets.insert(name, fleet).is_none() {
            self.apply_policies();
        }
        self.needs_pass = true;
    }

    /// With its hosts and its tokens.
    pub fn delete_fleet(&mut self, name: &str, force: bool, now: Timestamp) -> Result<FleetView, Refusal> {
        let view = self.view_fleet(self.fleet(name)?, now);
        let hosts: Vec<_> = self.hosts_of(name).map(|host| host.record.id).collect();
        hosts.iter().try_for_each(|host| self.check_removable(*host, force))?;
        hosts.into_iter().for_each(|host| self.remove(host, now));
        self.fleets.remove(name);
        self.changes.fleets.insert(name.into(), None);
        self.put_policy(name, None);
        self.drop_purse(Topic::Fleet, name);
        Ok(view)
    }

    pub fn enrol(&mut self, fleet: &str, enrolment: Enrolment, token: Option<Token>) -> Result<HostView, Refusal> {
        let Enrolment { login, internal_ip, blocks, rack, route } = enrolment;
        self.fleet(fleet)?;
        let is_it = |host: &&Host| host.record.login.as_ref().is_some_and(|known| known.name() == login.name());
        let known = self.hosts_of(fleet).find(is_it).map(|host| host.record.id);
        let id = known.unwrap_or_else(|| self.add_host(&login.name(), fleet));
        self.hosts.entry(id).and_modify(|host| host.trouble = None);
        self.amend_host(id, |record| {
            (record.login, record.internal_ip, record.blocks) = (Some(login), internal_ip, blocks);
            record.rack = rack;
            record.invitation = token.or(record.invitation.take());
            record.route = route.unwrap_or(std::mem::take(&mut record.route));
        });
        Ok(self.hosts[&id].view())
    }

    /// The one way to change a host's record.
    pub(crate) fn amend_host(&mut self, id: HostId, change: impl FnOnce(&mut HostRecord)) {
        let Some(host) = self.hosts.get_mut(&id) else { return };
        let before = host.record.clone();
        change(&mut host.record);
        if host.record != before {
            host.follow(self.fleets.get(&before.fleet));
            self.owing.remove(&id);
            self.owing.extend(host.record.holds_up_scheduling().then_some(id));
            self.index.rebuild(id);
            self.changes.hosts.push(host.record.clone());
            self.needs_pass = true;
        }
    }

    /// Shown until the host links.
    pub fn note_trouble(&mut self, id: HostId, cause: String) {
        if let Some(host) = self.hosts.get_mut(&id).filter(|host| host.contact != Contact::Linked) {
            host.trouble = Some(cause);
        }
    }

    pub(crate) fn find_host(&self, name_or_id: &str) -> Result<HostId, Refusal> {
        let named = || self.hosts.values().find(|host| host.record.name == name_or_id).map(|host| host.record.id);
        name_or_id
            .parse()
            .ok()
            .filter(|id| self.has_host(*id))
            .or_else(named)
            .ok_or_else(|| missing("host", name_or_id))
    }

    pub fn drain(&mut self, host: &str, is_draining: bool) -> Result<HostView, Refusal> {
        let id = self.find_host(host)?;
        self.amend_host(id, |record| (record.is_draining, record.is_waived) = (is_draining, is_draining));
        Ok(self.hosts[&id].view())
    }

    /// Only the host knows a quarantine, so it must be there to hear of this. A GPU is named by its UUID or its place.
    pub fn clear_gpus(&mut self, host: &str, names: &[String]) -> Result<HostView, Refusal> {
        let Host { record, contact, .. } = &self.hosts[&self.find_host(host)?];
        if *contact != Contact::Linked {
            return refuse(format!("{} does not answer", record.name), "try again when it is back");
        }
        let all = &record.inventory.gpus;
        let find = |name: &String| {
            let by_place = name.parse().ok().and_then(|place: usize| all.get(place));
            by_place
                .or(all.iter().find(|gpu| gpu.uuid == *name))
                .ok_or_else(|| missing(&format!("GPU on {}", record.name), name))
        };
        let chosen = if names.is_empty() {
            all.iter().collect()
        } else {
            names.iter().map(find).collect::<Result<Vec<_>, _>>()?
        };
        self.changes
            .messages
            .push((record.id, Down::Clear { gpus: chosen.into_iter().map(|gpu| gpu.uuid.clone()).collect() }));
        Ok(self.hosts[&record.id].view())
    }

    pub fn remove_host(&mut self, host: &str, force: bool, now: Timestamp) -> Result<HostView, Refusal> {
        let id = self.find_host(host)?;
        self.check_removable(id, force)?;
        let view = self.hosts[&id].view_at(now);
        // With its backend out of server.yml, nobody would ever say that it is gone.
        if self.missing_backend_of(id).is_some() {
            self.forget_rental(id, "was forgotten, and may still be at its provider", now);
        } else {
            self.remove(id, now);
        }
        Ok(view)
    }

    fn check_removable(&self, id: HostId, force: bool) -> Result<(), Refusal> {
        let Host { record: HostRecord { name, fleet, .. }, tenants, undelivered, contact, .. } = &self.hosts[&id];
        match (tenants.values().next(), self.volumes_on(id).next()) {
            _ if fleet == LOCAL_FLEET && *contact != Contact::Lost => refuse(
                format!("{name} is the coordinator's own machine"),
                "drain it, or set `local_host: false` in server.yml",
            ),
            _ if force => Ok(()),
            _ if let Some(backend) = self.missing_backend_of(id) => refuse(
                format!("{name} cannot be given back, since its backend {backend} is not in server.yml"),
                "put that name back and restart the coordinator, or pass --force to forget the machine",
            ),
            (Some(tenant), _) => refuse(
                format!("{} is running on {name}", tenant.name),
                "drain the host and wait, or pass --force to end its jobs",
            ),
            (_, Some(volume)) => refuse(
                format!("the volume {volume} lives on {name}"),
                "delete it first, or pass --force to leave its data on the host",
            ),
            _ if !undelivered.is_empty() => refuse(
                format!("{name} is still sending logs or outputs"),
                "wait for that, or pass --force to lose them",
            ),
            (None, None) => Ok(()),
        }
    }

    /// Revokes its credential, and gives its attempts up. A rented one is given back, and stays until it is gone.
    fn remove(&mut self, id: HostId, now: Timestamp) {
        if self.market.rented.contains(&id) {
            return self.release(id, "an admin removed it".into(), now);
        }
        let message = format!("{} was removed from its fleet", self.hosts[&id].record.name);
        for (run, rank) in self.ranks_on(id) {
            self.update(run, now, |run| run.write_off(rank, Outcome::interrupted(&message, now), now));
        }
        let Some(record) = self.take_host_out(id) else { return };
        let remains = HostRecord {
            credential: record.credential,
            removed_at: Some(now),
            ..HostRecord::new(id, record.name, &record.fleet)
        };
        self.changes.hosts.push(remains.clone());
        self.insert_host(remains, Contact::Lost);
    }

    pub(crate) fn take_host_out(&mut self, id: HostId) -> Option<HostRecord> {
        self.forget_volumes_on(id);
        self.owing.remove(&id);
        self.local.take_if(|local| *local == id);
        self.index.rebuild(id);
        self.images.retain(|_, holders| !(holders.remove(&id) && holders.is_empty()));
        let Host { record, .. } = self.hosts.remove(&id)?;
        record.credential.as_ref().map(|credential| self.credentials.remove(credential));
        self.host_names.remove(&record.name);
        self.changes.messages.push((id, Down::Removed));
        self.needs_pass = true;
        Some(record)
    }
}
