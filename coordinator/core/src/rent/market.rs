//! What is known of the backends. Only the coordinator's identity and the purses are stored.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use berth_protocol::{
    api::LOCAL_FLEET,
    asset::{Cause, Handle, Label, Traits},
    id::{HostId, RunId},
    offer::{OWN_BACKENDS, Offer, Terms},
    renting::{BackendView, MAX_OFFERS, OfferList, OfferQuery, Renting},
    time::Timestamp,
};
use serde::{Deserialize, Serialize};

use super::{Purse, Rental, choice};
use crate::{cluster::Cluster, fleets::Fleet, host::Host, refusals::Refusal};

/// So many machines in a row that do not come up speak against the backend, and not against their offers.
const MAX_STRIKES: u32 = 3;

#[derive(Clone, Debug)]
pub struct Backend {
    pub name: String,
    pub kind: String,
    pub traits: Traits,
    pub retry_after: Duration,
}

/// What tells this coordinator's things at a provider from all others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub(crate) own: u64,
    /// Of the coordinators from whose backups this one was restored. Any of them may still be running.
    pub(crate) former: Vec<u64>,
}

impl Mark {
    /// As a restore leaves it. The next start draws a new one.
    pub fn restored(mut self) -> Self {
        self.former.extend(Some(std::mem::take(&mut self.own)).filter(|own| *own != 0));
        self
    }
}

pub struct Stall {
    pub backend: Backend,
    /// Cheapest first. Missing until the provider has answered.
    pub offers: Option<Vec<Offer>>,
    pub offer_trouble: Option<String>,
    pub survey_trouble: Option<String>,
    /// With why the last try to delete each failed.
    pub strays: BTreeMap<Handle, Option<String>>,
    pub orphans: BTreeSet<Handle>,
    /// Machines in a row that did not come up.
    pub strikes: u32,
    /// Until then, something that was ordered may yet turn up.
    pub restless_until: Timestamp,
}

/// Offers that are passed over. Where a field is missing, it is all of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Scope {
    backend: String,
    /// Region, instance type and spot.
    kind: Option<(String, String, bool)>,
    zone: Option<String>,
}

impl Scope {
    /// From the widest to the narrowest.
    fn around(offer: &Offer) -> [Self; 3] {
        let kind = Some((offer.region.clone(), offer.instance_type.clone(), offer.spot));
        [(None, None), (kind.clone(), None), (kind, offer.availability_zone.clone())].map(|(kind, zone)| Self {
            backend: offer.backend.clone(),
            kind,
            zone,
        })
    }
}

#[derive(Default)]
pub struct Market {
    pub mark: Mark,
    pub stalls: BTreeMap<String, Stall>,
    /// The hosts that have a rental.
    pub rented: BTreeSet<HostId>,
    /// Under `fleet/NAME` and `project/NAME`.
    pub purses: BTreeMap<String, Purse>,
    /// Those of them that are spent.
    pub capped: BTreeSet<String>,
    /// The runs whose meters are running.
    pub metered: BTreeSet<RunId>,
    shunned: HashMap<Scope, (Timestamp, String)>,
    /// What queued runs are told in place of the scheduler's reason, and why fleets are short.
    pub notes: HashMap<RunId, String>,
    pub shortfalls: BTreeMap<String, String>,
    /// For each run, how many machines did not come up.
    pub failures: HashMap<RunId, u32>,
    pub opened_at: Timestamp,
    pub last_round: Timestamp,
    pub next_round: Option<Timestamp>,
}

impl Market {
    pub fn shun(&mut self, offer: &Offer, cause: Cause, why: String, now: Timestamp) {
        let Some(stall) = self.stalls.get(&offer.backend) else { return };
        let (excess, [backend, kind, zone]) = (stall.strikes.checked_sub(MAX_STRIKES), Scope::around(offer));
        let scope = match cause {
            Cause::Credentials => backend,
            Cause::NoCapacity => zone,
            _ if excess.is_some() => backend,
            _ => kind,
        };
        let pause = stall.backend.retry_after * (1 << excess.filter(|_| scope.kind.is_none()).unwrap_or(0).min(6));
        self.shunned.retain(|_, (until, _)| *until > now);
        self.shunned.insert(scope, (now.after(pause), why));
    }

    /// Why it is passed over for now.
    pub fn objection(&self, offer: &Offer, now: Timestamp) -> Option<&str> {
        let mut entries = Scope::around(offer).into_iter().filter_map(|scope| self.shunned.get(&scope));
        entries.find(|(until, _)| *until > now).map(|(_, why)| why.as_str())
    }

    /// Whether the fleet may rent from any backend that there is.
    pub fn serves(&self, fleet: &Fleet) -> bool {
        let renting = fleet.spec.renting.as_ref().filter(|renting| renting.nodes.max != Some(0));
        renting.is_some_and(|renting| self.stalls.keys().any(|name| renting.terms.allows_backend(name)))
    }

    pub fn warnings(&self, terms: &Terms) -> impl Iterator<Item = String> {
        self.stalls.iter().filter(|(name, _)| terms.allows_backend(name)).filter_map(|(name, stall)| {
            match (&stall.offers, &stall.offer_trouble) {
                (None, None) => Some(format!("{name} has not given its offers yet")),
                (None, Some(trouble)) => Some(format!("{name} gives no offers: {trouble}")),
                (Some(_), Some(trouble)) => Some(format!("the offers of {name} may be out of date: {trouble}")),
                (Some(_), None) => None,
            }
        })
    }
}

impl Cluster {
    /// At each start.
    pub fn open_market(&mut self, backends: Vec<Backend>, now: Timestamp) {
        if self.market.mark.own == 0 {
            self.market.mark.own = self.random.u64(1..1 << 48);
            self.changes.mark = Some(self.market.mark.clone());
        }
        let stall = |backend: Backend| Stall {
            offers: None,
            offer_trouble: None,
            survey_trouble: None,
            strays: BTreeMap::new(),
            orphans: BTreeSet::new(),
            strikes: 0,
            // The last coordinator's last request may still be on its way.
            restless_until: now.after(backend.traits.settle_time),
            backend,
        };
        self.market.stalls = backends.into_iter().map(|backend| (backend.name.clone(), stall(backend))).collect();
        (self.market.opened_at, self.market.next_round) = (now, Some(now));
        self.note_caps(now);
    }

    /// After a core has been rebuilt from the store.
    pub fn inherit_market(&mut self, earlier: &mut Self, now: Timestamp) {
        self.open_market(Vec::new(), now);
        self.market.stalls = std::mem::take(&mut earlier.market.stalls);
    }

    /// After a failure, the offers that it had stay.
    pub fn take_offers(&mut self, backend: &str, offers: Result<Vec<Offer>, String>) {
        let Some(stall) = self.market.stalls.get_mut(backend) else { return };
        stall.offer_trouble = offers.as_ref().err().cloned();
        if let Ok(mut offers) = offers {
            offers.sort_by_key(choice::order_of_price);
            stall.offers = Some(offers);
        }
    }

    pub fn awaits_offers(&self) -> bool {
        self.market.stalls.values().any(|stall| stall.offers.is_none() && stall.offer_trouble.is_none())
    }

    pub(crate) fn rentals(&self) -> impl Iterator<Item = (&Host, &Rental)> + Clone {
        self.market.rented.iter().filter_map(|id| self.rental(*id))
    }

    pub(crate) fn rental(&self, id: HostId) -> Option<(&Host, &Rental)> {
        self.hosts.get(&id).and_then(|host| Some((host, host.record.rental.as_deref()?)))
    }

    pub(crate) fn amend_rental(&mut self, id: HostId, change: impl FnOnce(&mut Rental)) {
        self.amend_host(id, |record| record.rental.as_deref_mut().map_or((), change));
    }

    pub(crate) fn missing_backend(&self, name: &str) -> Refusal {
        let known: Vec<_> = self.market.stalls.keys().map(String::as_str).collect();
        let hint = match &known[..] {
            _ if OWN_BACKENDS.contains(&name) => "it stands for your own hosts, which `berth fleet` lists".into(),
            [] => "an admin adds one to `backends` in server.yml, and restarts the coordinator".into(),
            _ => format!("server.yml has {}", known.join(", ")),
        };
        Refusal::Missing { message: format!("there is no backend named {name}"), hint }
    }

    /// Of a rented host, if server.yml no longer has it.
    pub(crate) fn missing_backend_of(&self, id: HostId) -> Option<&str> {
        self.rental(id).map(|(_, it)| it.offer.backend.as_str()).filter(|name| !self.market.stalls.contains_key(*name))
    }

    pub fn offers(&self, project: &str, query: &OfferQuery) -> Result<OfferList, Refusal> {
        let has_a_backend = self.market.stalls.keys().any(|name| query.terms.allows_backend(name));
        if !(has_a_backend || query.terms.backends.is_empty() || query.with_hosts && query.terms.allows_own_hosts()) {
            return Err(self.missing_backend(&query.terms.backends.join(" or ")));
        }
        let shared = query
            .fleets
            .iter()
            .filter(|name| *name != LOCAL_FLEET)
            .map(|name| self.fleet(name).map(|it| (it, self.is_shared_with(name, project))));
        let fleets = shared.collect::<Result<Vec<_>, _>>()?;
        let mut offers = Vec::new();
        for stall in self.market.stalls.values() {
            let suits_a_fleet = |offer: &&Offer| {
                let rentings =
                    fleets.iter().filter_map(|(it, is_shared)| it.spec.renting.as_ref().filter(|_| *is_shared));
                query.fleets.is_empty()
                    || rentings.clone().any(|renting| choice::suits_fleet(offer, stall.backend.traits.form, renting))
            };
            let all = stall.offers.iter().flatten();
            let as_a_fleet =
                Renting { resources: query.resources.clone(), terms: query.terms.clone(), ..Renting::default() };
            let is_within = |offer: &&Offer| {
                !query.is_for_a_fleet || choice::is_first_choice(offer, stall.backend.traits.form, &as_a_fleet)
            };
            offers
                .extend(choice::matching(all, &query.resources, &query.terms).filter(suits_a_fleet).filter(is_within));
        }
        offers.sort_by_key(|offer| choice::order_of_price(offer));
        Ok(OfferList {
            hosts: Vec::new(),
            total: offers.len(),
            offers: offers.into_iter().take(query.limit.unwrap_or(MAX_OFFERS).min(MAX_OFFERS)).cloned().collect(),
            warnings: self.market.warnings(&query.terms).collect(),
        })
    }

    pub fn backends(&self, now: Timestamp) -> Vec<BackendView> {
        let label = Label { owner: self.market.mark.own, id: 0 }.to_string();
        let view = |(name, stall): (&String, &Stall)| {
            let whole = self.market.shunned.get(&Scope { backend: name.clone(), kind: None, zone: None });
            let paused = whole
                .filter(|(until, _)| *until > now)
                .map(|(until, why)| format!("nothing is ordered until {until}: {why}"));
            let undeleted = stall
                .strays
                .iter()
                .filter_map(|(it, why)| Some(format!("cannot yet delete {}: {}", it.id, why.as_ref()?)));
            // Bad credentials fail both alike.
            let trouble = stall.offer_trouble.clone().or(stall.survey_trouble.clone());
            let is_bare = stall.offers.as_ref().is_some_and(Vec::is_empty);
            let bare = is_bare.then(|| "it has no offers for the programs' architecture; check its `regions`".into());
            BackendView {
                name: name.clone(),
                kind: stall.backend.kind.clone(),
                offers: stall.offers.as_ref().map(Vec::len),
                machines: self.rentals().filter(|(_, rental)| rental.offer.backend == *name).count(),
                label: label[..label.len() - 32].into(),
                strays: stall.strays.keys().map(|handle| handle.id.clone()).collect(),
                orphans: stall.orphans.iter().map(|handle| handle.id.clone()).collect(),
                problems: trouble.or(bare).into_iter().chain(paused).chain(undeleted).collect(),
            }
        };
        self.market.stalls.iter().map(view).collect()
    }

    /// Makes strays of the orphans that have been seen there.
    pub fn sweep_orphans(&mut self, backend: &str) -> Result<usize, Refusal> {
        let missing = self.missing_backend(backend);
        let stall = self.market.stalls.get_mut(backend).ok_or(missing)?;
        let orphans = std::mem::take(&mut stall.orphans);
        stall.strays.extend(orphans.iter().map(|handle| (handle.clone(), None)));
        self.changes.has_errands = true;
        Ok(orphans.len())
    }
}
