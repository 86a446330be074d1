//! Refuses a run that could never start, and says what would have to change.

use std::collections::BTreeMap;

use berth_protocol::{host::Inventory, spec::RunSpec, units::show_count};

use crate::{
    cluster::Cluster,
    demand::{Demand, Lack, Need},
    explain::{docker_trouble, size},
    host::{Host, HostRecord},
    matching,
    queue::Request,
};

#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    NameTaken { name: String },
    QueueFull { limit: usize },
    NeverFits { message: String, hint: String },
    Volume { message: String, hint: String },
    Fleet { message: String, hint: String },
    Missing { message: String, hint: String },
    OverQuota { message: String, hint: String },
    Service { message: String, hint: String },
    Account { message: String, hint: String },
    Forbidden { message: String, hint: String },
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::NameTaken { name } => write!(f, "a run named {name} has not finished"),
            Self::QueueFull { limit } => write!(f, "{limit} runs are unfinished, which is the limit"),
            Self::NeverFits { message, .. }
            | Self::Volume { message, .. }
            | Self::Fleet { message, .. }
            | Self::Missing { message, .. }
            | Self::OverQuota { message, .. }
            | Self::Account { message, .. }
            | Self::Forbidden { message, .. }
            | Self::Service { message, .. } => f.write_str(message),
        }
    }
}

impl Cluster {
    /// Whether some fleet would hold every rank, with nothing else running.
    pub(crate) fn could_ever_place(&self, demand: &Demand) -> bool {
        let hosts: Vec<_> = self.hosts.values().collect();
        let islands: std::collections::BTreeSet<_> = hosts.iter().map(|host| host.island()).collect();
        let on_island = |ranks, island| {
            matching::assign(ranks, |need| {
                (0..hosts.len())
                    .filter(|index| hosts[*index].island() == island && need.fit_ever(hosts[*index]).is_ok())
                    .collect()
            })
        };
        demand.choices.iter().any(|ranks| islands.iter().any(|island| on_island(ranks, *island).is_some()))
    }

    /// On the hosts that there are, once their jobs have ended.
    pub(crate) fn could_be_placed(&self, demand: &Demand) -> bool {
        let fits = |host: &Host| demand.needs().any(|need| need.fit_ever(host).is_ok());
        match demand.nodes() {
            1 => demand.needs().any(|need| self.index.samples(&self.hosts, need).into_iter().any(fits)),
            _ => self.could_ever_place(demand),
        }
    }

    pub(crate) fn check_quota(&self, request: &Request) -> Result<(), Refusal> {
        let least = request
            .demand
            .choices
            .iter()
            .map(|ranks| Demand::gpu_millis(ranks))
            .min()
            .filter(|_| !request.is_preemptible)
            .unwrap_or(0);
        let Some(allowance) = self.accounts.allowances(&request.owner).find(|it| it.quota < least) else {
            return Ok(());
        };
        let (noun, gpus) = (allowance.kind.noun(), |millis| millis as f64 / 1000.0);
        Err(Refusal::OverQuota {
            message: format!(
                "the {noun} {} has a quota of {} for GPUs, and the run needs {}",
                allowance.name,
                gpus(allowance.quota),
                gpus(least)
            ),
            hint: format!("make it `preemptible`, which lets it borrow, or have an admin run `berth {noun} set`"),
        })
    }

    /// A fleet that is empty or can grow refuses nothing, since any host may yet join it.
    pub(crate) fn check_ever_fits(&self, spec: &RunSpec, demand: &Demand) -> Result<(), Refusal> {
        let fits = |host: &Host| demand.needs().any(|need| need.fit_ever(host).is_ok());

        let may_use = |fleet: &str| demand.choices[0][0].may_use(fleet);
        let is_open = |(name, fleet): (&String, _)| {
            may_use(name) && (self.market.serves(fleet) || !self.hosts_of(name).any(Host::has_reported))
        };
        if self.could_be_placed(demand) || self.fleets.iter().any(is_open) {
            return Ok(());
        }
        let hosts = || self.hosts.values().filter(|host| host.has_reported() && may_use(&host.record.fleet));
        // Each need must be met somewhere, and one that is not says more than a count of hosts.
        let is_unmet = |need: &&Need| hosts().all(|host| need.fit_ever(host).is_err());
        let unmet: Vec<_> = demand.needs().filter(is_unmet).collect();
        let lacks = hosts()
            .flat_map(|host| unmet.iter().filter_map(move |need| Some((need.fit_ever(host).err()?, &host.record))));
        let lacks: Vec<_> = lacks.collect();
        if hosts().any(fits) && (lacks.is_empty() || spec.groups.is_empty())
            || lacks.iter().any(|(lack, _)| *lack == Lack::Peers)
        {
            let mut counts = BTreeMap::<_, usize>::new();
            hosts().for_each(|host| *counts.entry(&host.record.fleet).or_default() += usize::from(fits(host)));
            let (fleet, count) =
                counts.into_iter().max_by_key(|(_, count)| *count).map_or(("", 0), |(fleet, count)| (fleet, count));
            return Err(Refusal::NeverFits {
                message: format!(
                    "no fleet could ever fit {}: the best, {fleet}, has {} that could take a node",
                    spec.show_resources(),
                    show_count(count, "host")
                ),
                hint: "each node needs a host of its own, all in one fleet that does not have `placement: any`; `berth fleet` shows a host that is outside its `network`".into(),
            });
        }
        refuse_by_nearest(spec, lacks)
    }
}

fn refuse_by_nearest(spec: &RunSpec, lacks: Vec<(Lack, &HostRecord)>) -> Result<(), Refusal> {
    if let Some((_, host)) = lacks.iter().find(|(lack, _)| *lack == Lack::HostJobs) {
        return Err(Refusal::NeverFits {
            message: format!("this is a host job, and {} does not allow those", host.name),
            hint:
                "give the run an image, or set `host_jobs: true` in the fleet's file (`berth-shim --allow-host-jobs`)"
                    .into(),
        });
    }
    if let Some((_, host)) = lacks.iter().find(|(lack, _)| *lack == Lack::Docker) {
        return Err(Refusal::NeverFits {
            message: format!("the run needs Docker, and {} has none: {}", host.name, docker_trouble(&host.inventory)),
            hint: "a host job (no image, `runtime: host`) needs no Docker".into(),
        });
    }
    let largest = lacks.into_iter().max_by_key(|(lack, host)| {
        let Inventory { cpus, memory_mib, gpus, .. } = &host.inventory;
        let measure = match lack {
            Lack::Cpu => u64::from(*cpus),
            Lack::Memory => *memory_mib,
            _ => gpus.len() as u64,
        };
        (*lack, measure)
    });
    let Some((lack, host)) = largest else { return Ok(()) };
    if lack == Lack::Home {
        return Err(Refusal::NeverFits {
            message: "the run's volumes are not in its `fleets`".into(),
            hint: "`berth volume` shows where each lives".into(),
        });
    }
    let key = match lack {
        Lack::Gpus => "gpu",
        Lack::Memory => "memory",
        _ => "cpu",
    };
    let arch =
        host.inventory.arch.filter(|_| lack == Lack::Arch).map(|arch| format!(" is {arch} and")).unwrap_or_default();
    let (wanted, name, size) = (spec.show_resources(), &host.name, size(&host.inventory));
    Err(Refusal::NeverFits {
        message: format!("no host could ever fit {wanted}: the largest, {name},{arch} has {size}"),
        hint: format!("change `resources.{key}` (`--{key}`), or add a larger host; `berth fleet` lists the hosts"),
    })
}
