//! A host as the coordinator knows it: what it has, whether it answers, and who holds what on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_protocol::{
    api::{HostStatus, HostView, Tenant},
    asset::Form,
    fleet::{Blocks, FleetSpec, Hop, Login, Placement},
    host::{Docker, Gpu, Inventory},
    id::{AttemptId, HostId, RunId},
    offer::SpotPolicy,
    resources::Allocation,
    time::Timestamp,
};
use serde::{Deserialize, Serialize};

use crate::{
    admission::Token,
    fleets::Fleet,
    gpu::Model,
    rent::Rental,
    room::{Grant, Room, WHOLE},
};

/// The part that is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostRecord {
    pub id: HostId,
    pub(crate) name: String,
    pub(crate) fleet: String,
    /// Empty until its first report.
    pub(crate) inventory: Inventory,
    /// A hash. The coordinator's own machine needs none.
    pub(crate) credential: Option<String>,
    /// Lets a shim become this very host.
    pub(crate) invitation: Option<Token>,
    pub(crate) login: Option<Login>,
    pub(crate) route: Vec<Hop>,
    pub(crate) internal_ip: Option<IpAddr>,
    pub(crate) blocks: Option<Blocks>,
    pub(crate) rack: Option<String>,
    pub(crate) is_draining: bool,
    pub(crate) rental: Option<Box<Rental>>,
    /// The store has been restored, and the host has not yet said what it has run.
    pub(crate) owes_recollection: bool,
    /// An admin has drained it since then, which says to go on without that.
    pub(crate) is_waived: bool,
    /// The attempts that it had then and the backup did not. Their leases are renewed.
    pub(crate) spared: BTreeSet<AttemptId>,
    /// It is then kept only so that its credential is known to be revoked.
    pub(crate) removed_at: Option<Timestamp>,
}

impl HostRecord {
    pub(crate) fn new(id: HostId, name: String, fleet: &str) -> Self {
        Self {
            id,
            name,
            fleet: fleet.into(),
            inventory: Inventory::default(),
            credential: None,
            invitation: None,
            login: None,
            route: Vec::new(),
            internal_ip: None,
            blocks: None,
            rack: None,
            is_draining: false,
            rental: None,
            owes_recollection: false,
            is_waived: false,
            spared: BTreeSet::new(),
            removed_at: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contact {
    Linked,
    /// The coordinator has just started, and does not call the host's runs unreachable yet.
    Awaited,
    Lost,
}

/// An attempt that holds resources on a host.
#[derive(Clone, Debug, Default)]
pub struct Lodger {
    pub name: String,
    pub allocation: Allocation,
    /// Missing if the coordinator has no record of it.
    pub run: Option<RunId>,
    /// When it is sure to be gone.
    pub ends_by: Option<Timestamp>,
    /// It has been told to stop.
    pub is_leaving: bool,
    pub is_preemptible: bool,
    /// A service's replica, whose end is not worth waiting for.
    pub is_lasting: bool,
    /// The run whose reservation it was placed around.
    pub passed: Option<RunId>,
}

#[derive(Clone, Debug)]
pub struct Host {
    pub record: HostRecord,
    pub contact: Contact,
    /// When it last stopped answering, or this coordinator started.
    pub silent_since: Timestamp,
    pub tenants: BTreeMap<AttemptId, Lodger>,
    pub undelivered: BTreeSet<AttemptId>,
    /// Why the last try to link failed.
    pub trouble: Option<String>,
    /// Of a rented one: why the coordinator may be unable to give it back.
    pub doubt: Option<String>,
    // The rest follows from the record and the fleet.
    pub blocks: Option<u32>,
    /// With none, it takes no rank of a gang.
    pub address: Option<IpAddr>,
    /// Its fleet takes spot machines for runs that do not say.
    pub is_spot_by_default: bool,
    pub models: Vec<Model>,
    /// With its unhealthy cards too, since they can be mended.
    pub whole: Room,
    pub healthy: Room,
    pub misfits: Vec<String>,
    /// As of the index's last look at it.
    pub free: Room,
}

impl Host {
    pub fn new(record: HostRecord, contact: Contact) -> Self {
        Self {
            record,
            contact,
            tenants: BTreeMap::new(),
            undelivered: BTreeSet::new(),
            trouble: None,
            doubt: None,
            silent_since: Timestamp(0),
            is_spot_by_default: false,
            blocks: None,
            address: None,
            models: Vec::new(),
            whole: Room::default(),
            healthy: Room::default(),
            free: Room::default(),
            misfits: Vec::new(),
        }
    }

    pub fn has_reported(&self) -> bool {
        self.record.inventory.cpus > 0
    }

    /// Hosts that have the same one reach each other: a fleet's own, or one group of those that it has rented.
    pub fn island(&self) -> (&String, Option<HostId>) {
        (&self.record.fleet, self.record.rental.as_ref().map(|rental| rental.group.unwrap_or(self.record.id)))
    }

    pub fn rack(&self) -> Option<&String> {
        self.record.rack.as_ref().or(self.record.inventory.rack.as_ref())
    }

    pub fn follow(&mut self, fleet: Option<&Fleet>) {
        let (HostRecord { inventory, internal_ip, blocks, rental, .. }, plain) = (&self.record, FleetSpec::default());
        let fleet = fleet.map_or(&plain, |fleet| &fleet.spec);
        self.models = inventory.gpus.iter().map(Model::of).collect();
        let cards =
            |counts: fn(&Gpu) -> bool| inventory.gpus.iter().map(|gpu| if counts(gpu) { WHOLE } else { 0 }).collect();
        self.whole = Room {
            cpu_millis: u64::from(inventory.cpus) * 1000,
            memory_mib: inventory.memory_mib,
            cards: cards(|_| true),
        };
        self.healthy = Room { cards: cards(|gpu| gpu.healthy), ..self.whole };
        let gpus = u32::try_from(inventory.gpus.len()).unwrap_or(u32::MAX);
        let policy = fleet.renting.as_ref().and_then(|renting| renting.terms.spot_policy);
        self.is_spot_by_default = matches!(policy, Some(SpotPolicy::Spot | SpotPolicy::Auto));
        let is_one_jobs = rental.as_ref().is_some_and(|rental| rental.form != Form::Machine);
        self.blocks = blocks.or(fleet.blocks).filter(|_| !is_one_jobs).map(|blocks| match blocks {
            Blocks::Count(count) => count,
            Blocks::Auto if gpus == 0 => inventory.cpus.max(1),
            Blocks::Auto => gpus,
        });
        let mut own = inventory.addresses.iter().map(|address| address.addr());
        let address = internal_ip.or_else(|| own.find(|ip| fleet.network.is_none_or(|network| network.contains(ip))));
        let is_alone = rental.as_ref().is_some_and(|rental| rental.group.is_none());
        self.address = address.filter(|_| fleet.placement != Some(Placement::Any) && !is_alone);

        let uneven = self.blocks.filter(|blocks| gpus % blocks > 0);
        let outside = fleet.network.filter(|_| address.is_none() && self.has_reported());
        self.misfits = [
            uneven.map(|blocks| format!("its {gpus} GPUs do not divide into {blocks} `blocks`, so some get no work")),
            outside.map(|network| format!("it has no address in `network` ({network}), so it takes no multi-node run")),
        ]
        .into_iter()
        .flatten()
        .collect();
    }

    pub fn grant_of(&self, allocation: &Allocation) -> Grant {
        let card = |uuid: &String| self.record.inventory.gpus.iter().position(|gpu| gpu.uuid == *uuid);
        Grant {
            cpu_millis: allocation.cpu_millis,
            memory_mib: allocation.memory_mib,
            cards: allocation.gpus.iter().filter_map(card).collect(),
            share: allocation.gpu_share.unwrap_or(WHOLE),
        }
    }

    pub fn allocation_of(&self, grant: &Grant) -> Allocation {
        let gpus = grant.cards.iter().map(|card| self.record.inventory.gpus[*card].uuid.clone()).collect();
        Allocation {
            cpu_millis: grant.cpu_millis,
            memory_mib: grant.memory_mib,
            gpus,
            gpu_share: Some(grant.share).filter(|share| *share < WHOLE),
        }
    }

    /// What would be free with only those tenants that stay.
    pub fn room_beside(&self, stays: impl Fn(&Lodger) -> bool) -> Room {
        let mut room = self.healthy.clone();
        self.tenants
            .values()
            .filter(|tenant| stays(tenant))
            .for_each(|tenant| room.take(&self.grant_of(&tenant.allocation)));
        room
    }

    pub fn status(&self) -> HostStatus {
        let HostRecord { inventory, is_draining, rental, .. } = &self.record;
        match self.contact {
            _ if rental.as_ref().is_some_and(|rental| rental.ending.is_some()) => HostStatus::Terminating,
            _ if !self.has_reported() => HostStatus::Provisioning,
            Contact::Linked if *is_draining => HostStatus::Draining,
            Contact::Linked if inventory.blocked.is_some() => HostStatus::Blocked,
            Contact::Linked => HostStatus::Ready,
            _ => HostStatus::Unreachable,
        }
    }

    /// Someone should look at it. A machine that is on its way in or out has news, and no trouble.
    pub fn is_troubled(&self) -> bool {
        matches!(self.status(), HostStatus::Blocked | HostStatus::Unreachable)
            || self.healthy.cards.contains(&0)
            || self.doubt.is_some()
            || !self.misfits.is_empty()
            || !self.record.inventory.problems.is_empty()
            || matches!(self.record.inventory.docker, Docker::Lost { .. })
    }

    pub fn view(&self) -> HostView {
        self.view_at(Timestamp(0))
    }

    /// `now` is for its cost.
    pub fn view_at(&self, now: Timestamp) -> HostView {
        let HostRecord { id, name, fleet, inventory, login, is_draining, rental, .. } = self.record.clone();
        let held = || self.tenants.values().map(|tenant| &tenant.allocation);
        HostView {
            id,
            name,
            fleet,
            status: self.status(),
            draining: is_draining,
            version: inventory.version,
            internal_ip: self.address,
            blocks: self.blocks,
            host_jobs: inventory.host_jobs,
            login,
            rental: rental.as_ref().map(|rental| rental.view(now)),
            cpus: inventory.cpus,
            memory_mib: inventory.memory_mib,
            gpus: inventory.gpus,
            docker: inventory.docker,
            host_limits: inventory.host_limits,
            reserved: Allocation {
                cpu_millis: held().map(|held| held.cpu_millis).fold(0, u64::saturating_add),
                memory_mib: held().map(|held| held.memory_mib).fold(0, u64::saturating_add),
                gpus: held().flat_map(|held| held.gpus.clone()).collect::<BTreeSet<_>>().into_iter().collect(),
                gpu_share: None,
            },
            attempts: self
                .tenants
                .iter()
                .map(|(id, tenant)| Tenant {
                    id: *id,
                    run: tenant.name.clone(),
                    run_id: None,
                    project: None,
                    user: None,
                    allocation: tenant.allocation.clone(),
                    known: tenant.run.is_some(),
                })
                .collect(),
            rack: self.rack().cloned(),
            undelivered: self.undelivered.len(),
            problems: self
                .trouble
                .iter()
                .filter(|_| rental.as_ref().is_none_or(|rental| rental.ending.is_none()))
                .chain(rental.iter().flat_map(|rental| &rental.detail))
                .chain(&self.doubt)
                .chain(&self.misfits)
                .cloned()
                .chain(inventory.blocked.map(|cause| format!("it takes no work: {cause}")))
                .chain(self.record.holds_up_scheduling().then(|| {
                    "since the restore nothing is placed until it has reported; draining it goes on without it".into()
                }))
                .chain(inventory.problems)
                .collect(),
        }
    }
}
