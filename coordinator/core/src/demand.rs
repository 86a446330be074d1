//! What a run needs of a host, and whether a host has it.

use std::sync::Arc;

use berth_protocol::{
    host::Docker,
    id::HostId,
    offer::Terms,
    resources::{Arch, Resources},
    spec::{RunSpec, Runtime},
    units::{mib_of_gb, millis_of_cpus},
};

use crate::{
    gpu::GpuDemand,
    host::{Contact, Host},
    rent::Rental,
    room::{Grant, Room, WHOLE},
    run::Job,
};

const DEFAULT_CPU_MILLIS: u64 = 1000;

/// Runs with equal demands fit in the same places, so the scheduler tries only the first of them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Demand {
    /// Any one will do, and the first is best. Each has a need for every rank.
    pub choices: Vec<Vec<Need>>,
}

impl Demand {
    /// `homes` has, for each rank, the host that it is tied to. `barred` are the fleets that policy keeps it off.
    pub fn of(spec: &RunSpec, homes: &[Option<HostId>], has_cloud_volumes: bool, barred: Arc<[String]>) -> Self {
        let fleets = Fleets { named: spec.fleets.as_slice().into(), barred, site: None };
        let need = |choice, rank| {
            let resources = spec.resources_of(rank, choice);
            let site = Site { terms: spec.terms_for(resources), disk_gb: resources.disk_gb(), has_cloud_volumes };
            let fleets = Fleets { site: (site != Site::default()).then(|| site.into()), ..fleets.clone() };
            Need::of(spec, resources, fleets, homes[rank], homes.len() > 1)
        };
        Self {
            choices: (0..spec.choices().count())
                .map(|choice| (0..homes.len()).map(|rank| need(choice, rank)).collect())
                .collect(),
        }
    }

    pub fn of_jobs(spec: &RunSpec, jobs: &[Job], barred: Arc<[String]>) -> Self {
        let has_cloud_volumes = jobs.iter().any(|job| job.cloud_volumes().next().is_some());
        Self::of(spec, &jobs.iter().map(|job| job.home).collect::<Vec<_>>(), has_cloud_volumes, barred)
    }

    /// The least that its ranks would hold together.
    pub fn gpu_millis(ranks: &[Need]) -> u64 {
        ranks.iter().map(Need::gpu_millis).sum()
    }

    pub fn nodes(&self) -> usize {
        self.choices[0].len()
    }

    /// Without the repeats of ranks that are alike.
    pub fn needs(&self) -> impl Iterator<Item = &Need> {
        self.choices.iter().flat_map(|ranks| ranks.chunk_by(PartialEq::eq).map(|alike| &alike[0]))
    }
}

/// All are mostly empty, which the scheduler can then see without following a pointer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Fleets {
    /// With none, any.
    named: Arc<[String]>,
    barred: Arc<[String]>,
    site: Option<Arc<Site>>,
}

/// Which rented hosts will do.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Site {
    terms: Terms,
    disk_gb: Option<u64>,
    /// They must first be attached, so the scheduler has no host for it.
    has_cloud_volumes: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Need {
    fleets: Fleets,
    home: Option<HostId>,
    has_peers: bool,
    needs_docker: bool,
    arch: Option<Arch>,
    pub cpu_millis: u64,
    pub memory_mib: u64,
    pub gpu: Option<GpuDemand>,
}

/// Why a host is passed over. Later ones are nearer to a start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Never(Lack),
    Draining,
    Unreachable,
    Blocked,
    DockerDown,
    /// It lacks only GPUs that are getting no work.
    Unhealthy,
    Busy(Lack),
    /// There is room, and it is being kept for a run further up the queue.
    Held,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lack {
    Fleet,
    Policy,
    /// It is not where the run wants to be, or is rented for another run.
    Terms,
    Home,
    Peers,
    HostJobs,
    Docker,
    Arch,
    Gpus,
    Memory,
    Cpu,
    /// Of a gang: no fleet has enough hosts that fit.
    Hosts,
}

fn require(holds: bool, lack: Lack) -> Result<(), Lack> {
    if holds { Ok(()) } else { Err(lack) }
}

impl Need {
    fn of(spec: &RunSpec, resources: &Resources, fleets: Fleets, home: Option<HostId>, has_peers: bool) -> Self {
        let default_cpu = DEFAULT_CPU_MILLIS.min(resources.cpu_limit_millis().unwrap_or(u64::MAX));
        Self {
            fleets,
            home,
            has_peers,
            needs_docker: spec.runtime == Runtime::Container,
            arch: resources.cpu.as_ref().and_then(|cpu| cpu.arch),
            cpu_millis: resources.cpu.as_ref().and_then(|cpu| cpu.count.min).map_or(default_cpu, millis_of_cpus),
            memory_mib: resources.memory.and_then(|memory| memory.min).map_or(0, mib_of_gb),
            gpu: resources.gpu.as_ref().map(GpuDemand::of),
        }
    }

    pub fn gpu_millis(&self) -> u64 {
        self.gpu.as_ref().map_or(0, |gpu| gpu.least() as u64 * u64::from(gpu.share))
    }

    pub fn home(&self) -> Option<HostId> {
        self.home
    }

    /// On a host that is cut into blocks, it takes the fewest that will do, with all that they have.
    pub fn fit(&self, room: &Room, host: &Host) -> Result<Grant, Lack> {
        let Some(blocks) = host.blocks else { return self.fit_exactly(room, host) };
        let (whole, mut lack) = (&host.whole, Lack::Cpu);
        let suits = |card: &usize| {
            room.cards[*card] == WHOLE && self.gpu.as_ref().is_none_or(|wanted| wanted.accepts(&host.models[*card]))
        };
        for taken in 1..=blocks {
            let share = |amount: u64| amount / u64::from(blocks) * u64::from(taken);
            let mut cards: Vec<_> =
                (0..room.cards.len()).filter(suits).take(room.cards.len() / blocks as usize * taken as usize).collect();
            let free = (0..room.cards.len()).map(|card| if cards.contains(&card) { WHOLE } else { 0 }).collect();
            let slice = Room { cpu_millis: share(whole.cpu_millis), memory_mib: share(whole.memory_mib), cards: free };
            match self.fit_exactly(&slice, host) {
                Err(short_of) => lack = short_of,
                Ok(_) if slice.cpu_millis > room.cpu_millis || slice.memory_mib > room.memory_mib => {
                    return Err(Lack::Cpu);
                }
                Ok(_) => {
                    cards.truncate(self.gpu.as_ref().and_then(|gpu| gpu.count.max).unwrap_or(usize::MAX));
                    return Ok(Grant {
                        cpu_millis: slice.cpu_millis,
                        memory_mib: slice.memory_mib,
                        cards,
                        share: WHOLE,
                    });
                }
            }
        }
        Err(lack)
    }

    /// False if the grant is down to the lower bound of its range, or is made of blocks.
    pub fn give_up_a_card(&self, grant: &mut Grant, host: &Host) -> bool {
        let least = self.gpu.as_ref().map_or(0, |gpu| gpu.least());
        host.blocks.is_none() && grant.cards.len() > least && grant.cards.pop().is_some()
    }

    fn fit_exactly(&self, room: &Room, host: &Host) -> Result<Grant, Lack> {
        let cards = self
            .gpu
            .as_ref()
            .map_or(Some(Vec::new()), |gpu| gpu.choose(&room.cards, &host.models))
            .ok_or(Lack::Gpus)?;
        if self.memory_mib > room.memory_mib {
            return Err(Lack::Memory);
        }
        if self.cpu_millis > room.cpu_millis {
            return Err(Lack::Cpu);
        }
        Ok(Grant {
            cpu_millis: self.cpu_millis,
            memory_mib: self.memory_mib,
            cards,
            share: self.gpu.as_ref().map_or(WHOLE, |gpu| gpu.share),
        })
    }

    /// Whether the host could take it once its jobs have ended.
    pub fn could_use(&self, host: &Host) -> Result<(), Obstacle> {
        self.may_have(host).map_err(Obstacle::Never)?;
        self.could_use_build(host)
    }

    /// Likewise, whoever the host is for.
    pub fn could_use_build(&self, host: &Host) -> Result<(), Obstacle> {
        self.fit_build(host).map_err(Obstacle::Never)?;
        match host.contact {
            _ if host.record.is_draining => Err(Obstacle::Draining),
            Contact::Lost | Contact::Awaited => Err(Obstacle::Unreachable),
            _ if host.record.inventory.blocked.is_some() => Err(Obstacle::Blocked),
            _ if self.needs_docker && !matches!(host.record.inventory.docker, Docker::Ready { .. }) => {
                Err(Obstacle::DockerDown)
            }
            Contact::Linked => self.fit(&host.healthy, host).map(drop).map_err(|_| Obstacle::Unhealthy),
        }
    }

    /// Whether it would fit with nothing else on the host.
    pub fn fit_ever(&self, host: &Host) -> Result<(), Lack> {
        self.may_have(host)?;
        self.fit_build(host)
    }

    fn may_have(&self, host: &Host) -> Result<(), Lack> {
        require(host.has_reported() && self.names(&host.record.fleet), Lack::Fleet)?;
        require(!self.fleets.barred.contains(&host.record.fleet), Lack::Policy)?;
        let is_tied = || self.fleets.site.as_ref().is_some_and(|site| site.has_cloud_volumes);
        let suits = match &host.record.rental {
            Some(rental) => rental.is_shared() && !is_tied() && self.allows_rental(host, rental),
            None => self.allows_own_hosts(),
        };
        require(suits, Lack::Terms)?;
        require(self.home.is_none_or(|home| home == host.record.id), Lack::Home)
    }

    pub fn allows_own_hosts(&self) -> bool {
        self.fleets.site.as_ref().is_none_or(|site| site.terms.allows_own_hosts() && !site.has_cloud_volumes)
    }

    pub fn allows_rental(&self, host: &Host, rental: &Rental) -> bool {
        let site = self.fleets.site.as_ref();
        let has_a_policy = site.is_some_and(|site| site.terms.spot_policy.is_some());
        (!rental.offer.spot || has_a_policy || host.is_spot_by_default)
            && site.is_none_or(|site| site.terms.allows(&rental.offer) && Some(rental.disk()) >= site.disk_gb)
    }

    /// By what the host has alone.
    pub fn fit_build(&self, host: &Host) -> Result<(), Lack> {
        let inventory = &host.record.inventory;
        require(self.arch.is_none() || self.arch == inventory.arch, Lack::Arch)?;
        self.fit(&host.whole, host)?;
        require(!self.needs_docker || !matches!(inventory.docker, Docker::Absent { .. }), Lack::Docker)?;
        require(self.needs_docker || inventory.host_jobs, Lack::HostJobs)?;
        require(!self.has_peers || host.address.is_some(), Lack::Peers)
    }

    pub fn names(&self, fleet: &str) -> bool {
        self.fleets.named.is_empty() || self.fleets.named.iter().any(|name| name == fleet)
    }

    pub fn may_use(&self, fleet: &str) -> bool {
        self.names(fleet) && self.fleets.barred.iter().all(|name| name != fleet)
    }
}
