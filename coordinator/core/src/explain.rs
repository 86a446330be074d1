//! Puts the scheduler's decisions into words: why a run waits, or ended as it did.

use std::collections::BTreeMap;

use berth_protocol::{
    api::{Explanation, HostVerdict, Status},
    attempt::Reason,
    host::{Docker, Inventory},
    id::RunId,
    offer::{Offer, show_dollars},
    time::Timestamp,
    units::{show_count, show_cpus, show_mib},
};

use crate::{
    accounts::Owner,
    cluster::Cluster,
    demand::{Demand, Lack, Need, Obstacle},
    gpu::sold_mib,
    host::Host,
    queue::{Request, Ticket, Wait},
    run::{Run, State, show_names},
};

/// When a line's reason changes, only so many of its runs are told: each costs a write.
const MAX_TOLD: usize = 32;
const MAX_VERDICTS: usize = 50;

pub(crate) fn show_order(offers: &[Offer]) -> String {
    let price = show_dollars(offers.iter().map(|offer| f64::from(offer.price)).sum());
    match offers {
        [] => "starts on a machine that is rented already".into(),
        [only] => format!("rents {only}, at {price} an hour"),
        [first, ..] => {
            format!("rents {} machines of {} in {}, at {price} an hour", offers.len(), first.backend, first.place())
        }
    }
}

/// Holds no figure that changes as other runs come and go, since each change is stored.
fn wait(nearest: Option<Obstacle>) -> String {
    let text = match nearest {
        None | Some(Obstacle::Never(Lack::Fleet)) => "waiting for a host to join",
        Some(Obstacle::Never(Lack::Policy)) => "waiting for a fleet whose policy allows it",
        Some(Obstacle::Never(Lack::Terms)) => "waiting for a host of the kind and in the place that it names",
        Some(Obstacle::Never(Lack::Home)) => "waiting for a host that has been removed, with the run's volumes",
        Some(Obstacle::Never(Lack::HostJobs)) => "waiting for a host that allows host jobs",
        Some(Obstacle::Never(Lack::Hosts | Lack::Peers)) => "waiting for a fleet with enough hosts that fit",
        Some(Obstacle::Draining) => "waiting for a drained host to be resumed",
        Some(Obstacle::Never(Lack::Docker)) => "waiting for a host with Docker",
        Some(Obstacle::Never(_)) => "waiting for a host that is large enough",
        Some(Obstacle::Unreachable) => "waiting for an unreachable host to come back",
        Some(Obstacle::Blocked) => "waiting for a blocked host to recover",
        Some(Obstacle::Unhealthy) => "waiting for GPUs that are out of service",
        Some(Obstacle::DockerDown) => "waiting for Docker to come back",
        Some(Obstacle::Busy(Lack::Gpus)) => "waiting for free GPUs",
        Some(Obstacle::Busy(Lack::Memory)) => "waiting for free memory",
        Some(Obstacle::Busy(_)) => "waiting for free CPUs",
        Some(Obstacle::Held) => "waiting behind a run that has reserved the room",
    };
    text.into()
}

/// Such as `64 CPUs, 512GB of memory and 8 GPUs (8 × NVIDIA H100, 80GB)`.
pub(crate) fn size(inventory: &Inventory) -> String {
    let mut models = BTreeMap::<_, usize>::new();
    inventory.gpus.iter().for_each(|gpu| *models.entry((&gpu.name, sold_mib(gpu.memory_mib))).or_default() += 1);
    let models: Vec<_> =
        models.iter().map(|((name, mib), count)| format!("{count} × {name}, {}", show_mib(*mib))).collect();
    let gpus = match inventory.gpus.len() {
        0 => "no GPU".into(),
        count => format!("{} ({})", show_count(count, "GPU"), models.join("; ")),
    };
    format!("{}, {} of memory and {gpus}", show_cpus(u64::from(inventory.cpus) * 1000), show_mib(inventory.memory_mib))
}

pub(crate) fn docker_trouble(inventory: &Inventory) -> &str {
    match &inventory.docker {
        Docker::Lost { reason } | Docker::Absent { reason } => reason,
        Docker::Ready { .. } => "",
    }
}

/// `holder` has reserved the host, and `tenants` are on it.
fn verdict(host: &Host, holder: Option<&str>, tenants: &[&str], (obstacle, need): (Obstacle, &Need)) -> String {
    let (inventory, free) = (&host.record.inventory, &host.free);
    let amount = match obstacle {
        Obstacle::Never(Lack::Docker) | Obstacle::DockerDown => {
            return format!("no Docker: {}", docker_trouble(inventory));
        }
        Obstacle::Never(Lack::Fleet) if host.has_reported() => return "is not in the run's `fleets`".into(),
        Obstacle::Never(Lack::Fleet) => return "is still being set up".into(),
        Obstacle::Never(Lack::Policy) => return "does not allow it, as `berth fleet policy` shows".into(),
        Obstacle::Never(Lack::Terms) if host.record.rental.as_ref().is_some_and(|rental| !rental.is_shared()) => {
            return "is rented for one run, or is being given back".into();
        }
        Obstacle::Never(Lack::Terms) => return "is not of the kind or in the place that the run names".into(),
        Obstacle::Never(Lack::Home) => return "does not have the run's volumes or folder".into(),
        Obstacle::Never(Lack::HostJobs) => return "does not allow host jobs".into(),
        Obstacle::Never(Lack::Peers) => return "takes no multi-node run".into(),
        Obstacle::Draining => return "is drained".into(),
        Obstacle::Blocked => return format!("takes no work: {}", inventory.blocked.as_deref().unwrap_or_default()),
        Obstacle::Unhealthy => {
            let mut problems: Vec<_> = inventory.gpus.iter().filter_map(|gpu| gpu.problem.as_deref()).collect();
            let count = show_count(problems.len(), "GPU");
            problems.dedup();
            return format!("has {count} out of service: {}", show_names(problems.into_iter()));
        }
        Obstacle::Never(Lack::Arch) => return "has another CPU architecture".into(),
        Obstacle::Never(_) => return format!("could never fit it: has {}", size(inventory)),
        Obstacle::Unreachable => return "does not answer".into(),
        Obstacle::Held => {
            return format!("has room, which is kept for {}", holder.unwrap_or("another run"));
        }
        Obstacle::Busy(Lack::Gpus) => {
            let usable = |room: &crate::room::Room| {
                need.gpu.as_ref().map_or(0, |wanted| wanted.usable(&room.cards, &host.models).len())
            };
            let unhealthy = usable(&host.whole) - usable(&host.healthy);
            let unhealthy = if unhealthy > 0 { format!(" and {unhealthy} unhealthy") } else { String::new() };
            format!("{} free{unhealthy}", show_count(usable(free), "suitable GPU"))
        }
        Obstacle::Busy(Lack::Memory) => format!("{} of memory free", show_mib(free.memory_mib)),
        Obstacle::Busy(_) => format!("{} free", show_cpus(free.cpu_millis)),
    };
    let (holders, more) = tenants
        .split_at_checked(8)
        .map_or((tenants, ""), |(first, rest)| (first, if rest.is_empty() { "" } else { " and others" }));
    if holders.is_empty() {
        format!("has {amount}")
    } else {
        format!("has {amount}; in use by {}{more}", holders.join(", "))
    }
}

impl Run {
    /// For a run that is not in the queue. [`Cluster::explain`] has more to say of one that is.
    pub fn explain(&self) -> Explanation {
        let (reason, name) = (self.reason(), &self.name);
        let hint = match (self.status(), reason) {
            (status, _)
                if let Some(serving) =
                    self.serving.as_ref().filter(|_| !matches!(status, Status::Stopping | Status::Stopped)) =>
            {
                serving.hint(name)
            }
            (Status::Unreachable, _) => Some("check the host and its shim; `berth fleet` shows its state".into()),
            (Status::Stopping, _) => Some(format!("`berth stop -x {name}` skips the grace period")),
            _ if self.family.as_ref().is_some_and(|family| family.counts.failed > 0) => Some(format!(
                "`berth ps -a --of {name}` lists its items, and `berth rerun {name}` runs again those that did not succeed"
            )),
            (Status::Failed, Some(Reason::OutOfMemory)) => Some("raise `resources.memory` (`--memory`)".into()),
            (Status::Failed, Some(Reason::GpuFailed)) => {
                Some("`retry` runs such a job again on other GPUs; `berth fleet` shows the card".into())
            }
            (Status::Failed, Some(Reason::LowUtilization)) => {
                Some(format!("`berth metrics {name}` shows what it used"))
            }
            (Status::Failed, Some(Reason::MaxCost)) => Some("raise that `max_cost`, and submit it again".into()),
            (Status::Failed, Some(Reason::MaxDuration)) => Some("raise `max_duration`".into()),
            (Status::Failed, Some(Reason::Interrupted)) => Some("`retry` runs an interrupted job again".into()),
            (Status::Failed, Some(Reason::Exited)) => {
                let job = self.failed_job().map(|(rank, _)| format!(" --job {rank}")).unwrap_or_default();
                Some(format!("`berth logs {name}{job} --tail 50` shows its last lines"))
            }
            _ => None,
        };
        let (status, message) = (self.status(), self.message());
        Explanation {
            name: name.clone(),
            status,
            reason,
            message,
            position: None,
            expected_start: None,
            hosts: Vec::new(),
            last_lines: Vec::new(),
            hint,
        }
    }
}

impl Cluster {
    pub(crate) fn obstacle(&self, need: &Need, host: &Host) -> Option<Obstacle> {
        let fits = need.could_use(host).and_then(|()| need.fit(&host.free, host).map_err(Obstacle::Busy));
        fits.err().or(self.holds.get(&host.record.id).filter(|hold| !hold.needs.contains(need)).map(|_| Obstacle::Held))
    }

    pub(crate) fn show_wait(&self, request: &Request, cause: Wait) -> String {
        match cause {
            Wait::Room if !self.owing.is_empty() => {
                "waiting for hosts to report after a restore, as `berth fleet` shows".into()
            }
            Wait::Room
                if let Some(cap) = self.cap_in_the_way(&request.owner.project, &request.demand)
                    && !self.could_be_placed(&request.demand) =>
            {
                format!("waiting for more money: {cap}")
            }
            Wait::Room
                if self.growing_fleets().any(|(fleet, _)| request.demand.choices[0][0].may_use(&fleet.spec.name))
                    && !self.could_be_placed(&request.demand) =>
            {
                "waiting for a host to join or be rented".into()
            }
            Wait::Room if self.hosts.is_empty() && !self.market.stalls.is_empty() => {
                "waiting for a host to join, or for a fleet with `nodes` that may rent one".into()
            }
            Wait::Room => wait(self.nearest_obstacle(&request.demand)),
            Wait::Victims => "waiting for the runs that it has preempted to stop".into(),
            Wait::Quota => {
                let tightest = self
                    .accounts
                    .allowances(&request.owner)
                    .min_by_key(|it| self.left_of(it, RunId(0), request, Timestamp(u64::MAX)));
                tightest
                    .map(|it| format!("waiting for room in the GPU quota of the {} {}", it.kind.noun(), it.name))
                    .unwrap_or_default()
            }
        }
    }

    fn set_message(&mut self, id: RunId, text: &str) {
        let text = self.market.notes.get(&id).map_or(text, String::as_str);
        if let Some(Run { state: State::Queued { message, .. }, .. }) = self.runs.get_mut(&id)
            && message != text
        {
            text.clone_into(message);
            self.changed.insert(id);
            let root = self.runs[&id].root();
            self.untended.extend(self.services.contains_key(&root).then_some(root));
        }
    }

    pub(crate) fn is_a_claimant(&self, run: RunId) -> bool {
        self.holds.values().any(|hold| hold.claimants.contains(&run))
    }

    pub(crate) fn tell_run(&mut self, id: RunId, cause: Wait) {
        self.set_message(id, &self.show_wait(&self.runs[&id].request(), cause));
    }

    /// Works the reason out again only if the line has new runs, or the hosts have changed in more than their jobs.
    pub(crate) fn tell(&mut self, number: u64, cause: Wait) {
        let Some(line) = self.queue.lines.get_mut(&number) else { return };
        let is_the_same = line.told.replace((cause, self.index.edition)) == line.told;
        if is_the_same && line.untold.is_empty() {
            return;
        }
        let first = line.tickets.iter().take(if is_the_same { 0 } else { MAX_TOLD }).copied();
        let (tickets, request): (Vec<_>, _) =
            (first.chain(std::mem::take(&mut line.untold)).collect(), line.request.clone());
        let text = self.show_wait(&request, cause);
        for ticket in tickets {
            if self.is_a_claimant(ticket.run) {
                self.queue.lines.get_mut(&number).map(|line| line.untold.insert(ticket));
            } else {
                self.set_message(ticket.run, &text);
            }
        }
    }

    pub fn explain(&self, id: RunId, now: Timestamp) -> Option<Explanation> {
        let run = self.run(id)?;
        // What holds an array up is what holds up its item in the queue.
        let is_queued = |run: &&Run| matches!(run.state, State::Queued { .. });
        let items = self.runs.range(id.item(0)..).map(|(_, item)| item).take_while(|item| item.root() == id);
        let Some(queued) = std::iter::once(run).chain(items).find(is_queued) else { return Some(run.explain()) };
        let (request, hold) = (queued.request(), self.holds.values().find(|hold| hold.holder.run == queued.id));
        let cause = match hold {
            _ if self.is_a_claimant(queued.id) => Wait::Victims,
            _ if !request.is_preemptible
                && request
                    .demand
                    .choices
                    .iter()
                    .all(|ranks| Demand::gpu_millis(ranks) > self.budget(queued.id, &request, now)) =>
            {
                Wait::Quota
            }
            _ => Wait::Room,
        };
        let reserved = self
            .holds
            .iter()
            .filter(|(_, hold)| hold.holder.run == queued.id)
            .map(|(host, _)| self.hosts[host].record.name.as_str());
        let reserved = hold.map(|_| format!(", with room reserved on {}", show_names(reserved))).unwrap_or_default();
        let quota =
            (cause == Wait::Quota).then(|| self.show_quota(queued.id, &request, now)).flatten().unwrap_or_default();
        if run.serving.is_some() {
            return Some(Explanation { hosts: self.verdicts(&request), ..run.explain() });
        }
        let items = if queued.id == id { String::new() } else { format!("{}; the next is ", run.message()) };
        Some(Explanation {
            message: format!(
                "{items}{}{reserved}{quota}",
                self.market.notes.get(&queued.id).cloned().unwrap_or_else(|| self.show_wait(&request, cause))
            ),
            position: Some(self.position(Ticket::of(queued), &request.owner, now)),
            expected_start: hold.and_then(|hold| hold.until),
            hosts: self.verdicts(&request),
            ..run.explain()
        })
    }

    /// Goes on from the words that name the quota.
    fn show_quota(&self, run: RunId, request: &Request, now: Timestamp) -> Option<String> {
        let allowance =
            self.accounts.allowances(&request.owner).min_by_key(|it| self.left_of(it, run, request, now))?;
        let (needed, gpus) = (request.demand.choices.iter().map(|ranks| Demand::gpu_millis(ranks)).min()?, |millis| {
            millis as f64 / 1000.0
        });
        let counts = |other: &&Run| {
            other.gpu_millis() > 0
                && !other.spec.preemptible
                && [&other.project, &other.user][allowance.kind as usize] == allowance.name
        };
        let cause = match allowance.quota.checked_sub(needed) {
            None => "so it cannot start unless that is raised".into(),
            Some(spare) if spare < allowance.firmly_held => format!(
                "and {} is held by {}",
                gpus(allowance.firmly_held),
                show_names(self.runs().filter(counts).map(|other| other.name_for(&request.owner.project)))
            ),
            Some(_) => "and the rest is kept for a run ahead in the queue".into(),
        };
        Some(format!(", which is {}; it needs {}, {cause}", gpus(allowance.quota), gpus(needed)))
    }

    /// One for the hosts of each kind that have the same obstacle, told of the emptiest.
    fn verdicts(&self, Request { demand, owner: Owner { project, .. }, .. }: &Request) -> Vec<HostVerdict> {
        let name = |run: Option<&RunId>| run.and_then(|run| self.runs.get(run)).map(|run| run.name_for(project));
        let mut verdicts = Vec::new();
        for (_, kind) in self.index.kinds() {
            let mut groups = BTreeMap::<_, Vec<&Host>>::new();
            let mut hosts = kind.hosts().map(|id| &self.hosts[&id]).peekable();
            // A kind is of one fleet.
            if !hosts.peek().is_some_and(|host| self.is_shared_with(&host.record.fleet, project)) {
                continue;
            }
            let judge = |host| {
                demand
                    .needs()
                    .map(|need| Some((self.obstacle(need, host)?, need)))
                    .collect::<Option<Vec<_>>>()?
                    .into_iter()
                    .max()
            };
            // Those with the same room come together, and fare alike unless one is held or is the run's home.
            let mut last = None;
            for host in hosts {
                let is_ordinary =
                    !self.holds.contains_key(&host.record.id) && demand.needs().all(|need| need.home().is_none());
                let why = last
                    .filter(|(room, _)| is_ordinary && *room == &host.free)
                    .map_or_else(|| judge(host), |(_, why)| why);
                last = is_ordinary.then_some((&host.free, why));
                why.into_iter().for_each(|why| groups.entry(why).or_default().push(host));
            }
            verdicts.extend(groups.into_iter().map(|(why, hosts)| {
                let hold = self.holds.get(&hosts[0].record.id);
                let holder = name(hold.map(|hold| hold.claimants.first().unwrap_or(&hold.holder.run)));
                let mut tenants: Vec<_> = hosts[0]
                    .tenants
                    .values()
                    .map(|tenant| name(tenant.run.as_ref()).unwrap_or("a run that the coordinator does not know"))
                    .collect();
                tenants.dedup();
                let host = show_names(hosts.iter().map(|host| host.record.name.as_str()));
                (std::cmp::Reverse(why.0), HostVerdict { host, verdict: verdict(hosts[0], holder, &tenants, why) })
            }));
        }
        verdicts.sort_by_key(|(nearness, _)| *nearness);
        verdicts.into_iter().take(MAX_VERDICTS).map(|(_, verdict)| verdict).collect()
    }
}
