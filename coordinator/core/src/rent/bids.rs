//! The ways in which one run could get its hosts: which that are there it would keep, and what it would rent.

use berth_protocol::{
    asset::Form,
    fleet::Placement,
    id::{HostId, VolumeId},
    offer::Offer,
    renting::{CreationPolicy, MAX_FLEET_NODES, Renting},
    spec::RunSpec,
    time::Timestamp,
};

use super::{
    Rental,
    choice::{Shelf, Whereabouts, Wish, total},
    shortfall::{Shortfall, container_misfit},
};
use crate::{
    cluster::Cluster,
    demand::{Demand, Need},
    fleets::Fleet,
    host::Host,
    refusals::Refusal,
    run::Job,
};

pub struct Applicant<'a> {
    pub spec: &'a RunSpec,
    pub jobs: &'a [Job],
    pub demand: &'a Demand,
}

pub struct Bid {
    pub fleet: String,
    pub choice: usize,
    /// By rank: a host that is there.
    pub seats: Vec<Option<HostId>>,
    /// For the other ranks, in order.
    pub offers: Vec<Offer>,
    /// That of the hosts which the new ones are to reach.
    pub group: Option<HostId>,
    pub is_networked: bool,
}

impl Job {
    pub(crate) fn cloud_volumes(&self) -> impl Iterator<Item = VolumeId> {
        self.volumes.iter().filter(|mount| mount.storage.cloud().is_some()).map(|mount| mount.id)
    }
}

impl Cluster {
    pub(crate) fn growing_fleets(&self) -> impl Iterator<Item = (&Fleet, &Renting)> {
        let fleets = self.fleets.values().filter(|fleet| self.market.serves(fleet));
        fleets.filter_map(|fleet| Some((fleet, fleet.spec.renting.as_ref()?)))
    }

    pub(crate) fn rentals_of(&self, fleet: &str) -> impl Iterator<Item = (&Host, &Rental)> + Clone {
        self.rentals().filter(move |(host, _)| host.record.fleet == fleet)
    }

    /// A machine that is being given back counts until it is gone.
    pub(super) fn vacancies(&self, fleet: &str, renting: &Renting) -> usize {
        (renting.nodes.max.unwrap_or(u32::MAX).min(MAX_FLEET_NODES) as usize)
            .saturating_sub(self.rentals_of(fleet).count())
    }

    /// In a fleet with `placement: cluster`, the host beside which all others are rented.
    pub(super) fn cluster_anchor<'a>(&'a self, fleet: &'a Fleet) -> Option<&'a Rental> {
        let mut staying = self.rentals_of(&fleet.spec.name).map(|(_, rental)| rental).filter(|it| it.is_staying());
        staying
            .find(|it| it.group.is_some() && it.form == Form::Machine)
            .filter(|_| fleet.spec.placement == Some(Placement::Cluster))
    }

    /// Of the backends that `allows`: ways to give each wish a machine, or why there is none.
    pub(super) fn shop(
        &self,
        (fleet, renting): (&Fleet, &Renting),
        wishes: &[Wish],
        place: &Whereabouts,
        allows: impl Fn(Form) -> bool,
        now: Timestamp,
    ) -> Result<Vec<Vec<Offer>>, Shortfall> {
        let (mut ways, mut shortfall) = (Vec::new(), Shortfall::NoOffer);
        for stall in self.market.stalls.values().filter(|stall| allows(stall.backend.traits.form)) {
            let (offers, form) = (stall.offers.as_deref().unwrap_or_default(), stall.backend.traits.form);
            let shelf = Shelf { offers, form, fleet, renting };
            let open = shelf.combinations(wishes, place, |it| it.available && self.market.objection(it, now).is_none());
            if open.is_empty()
                && shortfall == Shortfall::NoOffer
                && let Some(offers) = shelf.combinations(wishes, place, |_| true).first()
            {
                let cause = offers.iter().find_map(|offer| self.market.objection(offer, now));
                shortfall =
                    Shortfall::NoCapacity(cause.map_or_else(|| format!("{} is sold out", offers[0]), Into::into));
            }
            ways.extend(open);
        }
        ways.sort_by_key(|offers| total(offers));
        match ways.first() {
            None => Err(shortfall),
            Some(_) if self.vacancies(&fleet.spec.name, renting) < wishes.len() => {
                Err(Shortfall::Full(fleet.spec.name.clone()))
            }
            Some(_) => Ok(ways),
        }
    }

    /// Best first, and never empty.
    pub(super) fn bids(&self, applicant: &Applicant, now: Timestamp) -> Result<Vec<Bid>, Shortfall> {
        let (mut bids, mut shortfall) = (Vec::new(), Shortfall::None);
        if applicant.demand.needs().any(|need| need.home().is_some()) {
            return Err(shortfall);
        }
        let place = self.whereabouts_of_volumes(applicant.jobs)?;
        let may_use = |(fleet, _): &(&Fleet, _)| applicant.demand.choices[0][0].may_use(&fleet.spec.name);
        for (fleet, renting) in self.growing_fleets().filter(may_use) {
            for choice in 0..applicant.demand.choices.len() {
                for anchor in self.anchors(applicant, fleet, choice) {
                    match self.bids_beside(applicant, (fleet, renting), choice, anchor, &place, now) {
                        Ok(more) => bids.extend(more),
                        Err(cause) => shortfall = shortfall.max(cause),
                    }
                }
            }
        }
        let rank_of_choice = |bid: &Bid| if applicant.spec.takes_cheapest { 0 } else { bid.choice };
        bids.sort_by_key(|bid| (!bid.offers.is_empty(), rank_of_choice(bid), total(&bid.offers), bid.offers.len()));
        if bids.is_empty() { Err(shortfall) } else { Ok(bids) }
    }

    fn can_seat(&self, need: &Need, host: &Host, rental: &Rental) -> bool {
        rental.is_shared()
            && rental.is_in_service
            && need.allows_rental(host, rental)
            && need.could_use_build(host).is_ok()
            && need.fit(&host.free, host).is_ok()
    }

    /// The hosts in whose group a gang could be. `None` stands for a new group, or for no group at all.
    fn anchors<'a>(&'a self, applicant: &Applicant, fleet: &'a Fleet, choice: usize) -> Vec<Option<&'a Rental>> {
        if let Some(anchor) = self.cluster_anchor(fleet) {
            return vec![Some(anchor)];
        }
        let mut anchors = vec![None];
        let ranks = &applicant.demand.choices[choice];
        for (host, rental) in self.rentals_of(&fleet.spec.name).filter(|_| ranks.len() > 1) {
            let is_new = !anchors.iter().any(|known: &Option<&Rental>| known.and_then(|it| it.group) == rental.group);
            if is_new && ranks.iter().any(|need| self.can_seat(need, host, rental)) {
                anchors.push(Some(rental));
            }
        }
        anchors
    }

    fn bids_beside(
        &self,
        Applicant { spec, jobs, demand }: &Applicant,
        (fleet, renting): (&Fleet, &Renting),
        choice: usize,
        anchor: Option<&Rental>,
        place: &Whereabouts,
        now: Timestamp,
    ) -> Result<Vec<Bid>, Shortfall> {
        let (ranks, name, group) = (&demand.choices[choice], &fleet.spec.name, anchor.and_then(|it| it.group));
        let is_tied = jobs.iter().any(|job| job.cloud_volumes().next().is_some());
        let mut seats = vec![None; ranks.len()];
        let is_open = |(host, rental): (&Host, &Rental), rank: usize, seats: &[Option<HostId>]| {
            host.record.fleet == *name
                && (ranks.len() == 1 || group.is_some() && rental.group == group)
                && place.has(&rental.offer)
                && !seats.contains(&Some(host.record.id))
                && self.can_seat(&ranks[rank], host, rental)
        };
        // A machine keeps a volume until it is gone, so the rank must go where its volume is.
        for (rank, job) in jobs.iter().enumerate() {
            for (volume, holder) in job.cloud_volumes().filter_map(|id| Some((id, self.holder_of(id)?))) {
                let id = holder.0.record.id;
                if seats[rank] != Some(id) && (seats[rank].is_some() || !is_open(holder, rank, &seats)) {
                    return Err(Shortfall::Volume(self.volumes[&volume].name.clone(), Some(id)));
                }
                seats[rank] = Some(id);
            }
        }
        // The scheduler has looked at the hosts for any other run.
        for rank in (0..ranks.len()).filter(|_| is_tied || ranks.len() > 1) {
            let free = || self.rentals().find(|it| is_open(*it, rank, &seats)).map(|(host, _)| host.record.id);
            seats[rank] = seats[rank].or_else(free);
        }
        let wish = |rank| {
            let resources = spec.resources_of(rank, choice);
            Wish { resources, terms: spec.terms_for(resources), need: Some(&ranks[rank]) }
        };
        let wishes: Vec<_> = (0..ranks.len()).filter(|rank| seats[*rank].is_none()).map(wish).collect();
        let is_networked = ranks.len() > 1 || fleet.spec.placement == Some(Placement::Cluster);
        let place = match anchor.map(|it| (&it.offer, Whereabouts::beside(&it.offer))) {
            Some((offer, _)) if !place.has(offer) => return Err(Shortfall::NoOffer),
            Some((_, beside)) => beside,
            None => Whereabouts { is_networked, ..place.clone() },
        };
        let ways = match &wishes[..] {
            [] => vec![Vec::new()],
            _ if spec.creation_policy == CreationPolicy::Reuse => return Err(Shortfall::None),
            _ => {
                self.shop((fleet, renting), &wishes, &place, |form| container_misfit(spec, jobs, form).is_none(), now)?
            }
        };
        let bid = |offers| Bid { fleet: name.clone(), choice, seats: seats.clone(), offers, group, is_networked };
        Ok(ways.into_iter().map(bid).collect())
    }

    /// For a plan: the offers that would be tried first, or what the run would wait for.
    pub(crate) fn quote(
        &self,
        spec: &RunSpec,
        jobs: &[Job],
        demand: &Demand,
        now: Timestamp,
    ) -> Result<Vec<Vec<Offer>>, Option<String>> {
        let applicant = Applicant { spec, jobs, demand };
        let bids = self.bids(&applicant, now).map_err(|shortfall| self.show_shortfall(&shortfall, Some(&applicant)))?;
        Ok(bids.into_iter().map(|bid| bid.offers).collect())
    }

    /// Refuses a run that only a rented host would do for, where none can be rented.
    pub(crate) fn check_rentable(&self, spec: &RunSpec, demand: &Demand) -> Result<(), Refusal> {
        if demand.choices.iter().any(|ranks| ranks.iter().all(Need::allows_own_hosts)) {
            return Ok(());
        }
        let terms: Vec<_> =
            (0..demand.choices.len()).map(|choice| spec.terms_for(spec.resources_of(0, choice))).collect();
        let mut backends =
            self.market.stalls.keys().filter(|name| terms.iter().any(|it| it.allows_backend(name))).peekable();
        if backends.peek().is_none() && !terms[0].backends.is_empty() {
            return Err(self.missing_backend(&terms[0].backends.join(" or ")));
        }
        let rents = |name: &String| {
            self.growing_fleets()
                .any(|(fleet, it)| it.terms.allows_backend(name) && demand.choices[0][0].names(&fleet.spec.name))
        };
        if backends.any(rents) {
            return Ok(());
        }
        Err(Refusal::NeverFits {
            message: "the run names a backend, a region, an instance type or a provider's volume, and no fleet of its rents such machines".into(),
            hint: "an admin applies a file with `type: fleet` and `nodes: 0..4`, with `backends` in server.yml".into(),
        })
    }
}
