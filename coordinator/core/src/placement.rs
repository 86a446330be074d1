//! Chooses the hosts and the cards for a run that can start now.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use berth_protocol::{
    id::{HostId, RunId},
    time::Timestamp,
};

use crate::{
    cluster::Cluster,
    demand::{Demand, Need},
    host::Host,
    index::Score,
    matching,
    queue::Request,
    room::{Grant, WHOLE},
    topology,
};

/// Of the hosts that have a run's image, so many are compared with the best host.
const IMAGE_HOLDERS: usize = 16;

pub struct Placement {
    pub host: HostId,
    pub grant: Grant,
    /// Which of the run's choices of resources it is.
    pub choice: usize,
    /// The run whose reservation it is placed around.
    pub passed: Option<RunId>,
}

/// One run at the head of its line.
pub struct Applicant<'a> {
    pub request: &'a Request,
    pub image: Option<&'a str>,
    /// The most thousandths of a GPU that its quotas leave it.
    pub budget: u64,
    pub now: Timestamp,
}

/// Docker takes a bare name to mean its `latest`.
pub fn image_key(image: &str) -> &str {
    image.strip_suffix(":latest").unwrap_or(image)
}

impl Cluster {
    fn has_image(&self, applicant: &Applicant, host: HostId) -> bool {
        applicant
            .image
            .and_then(|image| self.images.get(image_key(image)))
            .is_some_and(|holders| holders.contains(&host))
    }

    /// What the host would give now.
    pub(crate) fn offer(
        &self,
        applicant: &Applicant,
        need: &Need,
        host: &Host,
        choice: usize,
    ) -> Option<(Score, Placement)> {
        (need.gpu_millis() <= host.free.gpu_millis()
            && need.fit(&host.free, host).is_ok()
            && need.could_use(host).is_ok())
        .then_some(())?;
        let (score, mut grant) = self.index.offer(need, host)?;
        let hold = self.holds.get(&host.record.id);
        while let Some(hold) = hold.filter(|hold| !hold.admits(host, applicant.request, &grant, applicant.now)) {
            // Two claimants with ranges would otherwise each wait for the other.
            (hold.is_clearing() && need.give_up_a_card(&mut grant, host)).then_some(())?;
        }
        let passed = hold.filter(|hold| !hold.is_clearing()).map(|hold| hold.holder.run);
        Some((score, Placement { host: host.record.id, grant, choice, passed }))
    }

    /// All ranks or none. `best` is the index's host for a run of one node.
    pub(crate) fn seat(&self, applicant: &Applicant, choice: usize, best: Option<HostId>) -> Option<Vec<Placement>> {
        let ranks = &applicant.request.demand.choices[choice];
        let mut placements = match &ranks[..] {
            _ if Demand::gpu_millis(ranks) > applicant.budget => return None,
            [need] => vec![self.seat_one(applicant, need, choice, best)?],
            _ => self.seat_gang(applicant, ranks, choice)?,
        };
        // A range of GPUs gives up what its quota cannot cover.
        let mut spare = applicant.budget - Demand::gpu_millis(ranks);
        for (Placement { host, grant, .. }, need) in placements.iter_mut().zip(ranks) {
            let least = need.gpu.as_ref().map_or(0, |gpu| gpu.least());
            let extra = grant
                .cards
                .len()
                .saturating_sub(least)
                .min(usize::try_from(spare / u64::from(WHOLE)).unwrap_or(usize::MAX));
            spare -= extra as u64 * u64::from(WHOLE);
            grant.cards.truncate(least + extra);
            // Around a reservation, the cards stay those that were found not to delay it.
            if !self.holds.contains_key(host) {
                link_up(grant, &self.hosts[host]);
            }
        }
        Some(placements)
    }

    /// An image that is already there decides between hosts that would waste the same.
    fn seat_one(&self, applicant: &Applicant, need: &Need, choice: usize, best: Option<HostId>) -> Option<Placement> {
        let holders = applicant
            .image
            .filter(|_| best.is_some_and(|best| !self.has_image(applicant, best)))
            .and_then(|image| self.images.get(image_key(image)));
        let rivals = holders.into_iter().flatten().take(IMAGE_HOLDERS).chain(self.holds.keys()).copied();
        let offers = best
            .into_iter()
            .chain(rivals)
            .filter_map(|host| self.offer(applicant, need, self.hosts.get(&host)?, choice));
        let rank = |(score, placement): &(Score, Placement)| {
            (score.cards, score.waste, !self.has_image(applicant, placement.host), score.free)
        };
        offers.min_by_key(rank).map(|(_, placement)| placement)
    }

    /// In the smallest rack that holds it all, or else in as few of the largest as it can.
    fn seat_gang(&self, applicant: &Applicant, ranks: &[Need], choice: usize) -> Option<Vec<Placement>> {
        let mut fitting = BTreeMap::<&Need, Vec<&Host>>::new();
        for alike in ranks.chunk_by(PartialEq::eq) {
            let hosts = self.index.scan(&alike[0], &self.hosts).into_iter().map(|id| &self.hosts[&id]);
            let is_open = |host: &&Host| {
                !self.holds.contains_key(&host.record.id) || self.offer(applicant, &alike[0], host, choice).is_some()
            };
            fitting.insert(
                &alike[0],
                Some(hosts.filter(is_open).collect::<Vec<_>>()).filter(|hosts| hosts.len() >= alike.len())?,
            );
        }
        let all: BTreeMap<_, _> = fitting.values().flatten().map(|host| (host.record.id, *host)).collect();
        let (ids, mut racks) = (all.keys().copied().collect::<Vec<_>>(), BTreeMap::<_, usize>::new());
        all.values().for_each(|host| *racks.entry((host.island(), host.rack())).or_default() += 1);

        let within = |island, rack: Option<&String>| {
            matching::assign(ranks, |need| {
                let mut hosts: Vec<_> = fitting[need]
                    .iter()
                    .filter(|host| host.island() == island && (rack.is_none() || host.rack() == rack))
                    .collect();
                hosts.sort_by_key(|host| {
                    (
                        host.rack().is_none(),
                        Reverse(racks[&(island, host.rack())]),
                        host.rack(),
                        !self.has_image(applicant, host.record.id),
                    )
                });
                hosts.iter().filter_map(|host| ids.binary_search(&host.record.id).ok()).collect()
            })
        };
        let large_enough: BTreeSet<_> = racks
            .iter()
            .filter(|((_, rack), size)| rack.is_some() && **size >= ranks.len())
            .map(|(place, size)| (*size, *place))
            .collect();
        let free_gpus = |seats: &Vec<usize>| seats.iter().map(|index| all[&ids[*index]].free.gpu_millis()).sum::<u64>();
        let seats = large_enough.into_iter().find_map(|(_, (island, rack))| within(island, rack)).or_else(|| {
            let islands: BTreeSet<_> = racks.keys().map(|(island, _)| *island).collect();
            islands.into_iter().filter_map(|island| within(island, None)).min_by_key(free_gpus)
        })?;
        seats
            .into_iter()
            .zip(ranks)
            .map(|(index, need)| Some(self.offer(applicant, need, all[&ids[index]], choice)?.1))
            .collect()
    }
}

/// Swaps whole cards of one model for the best linked of their like.
fn link_up(grant: &mut Grant, host: &Host) {
    let (links, Some(model)) = (&host.record.inventory.gpu_links, grant.cards.first().map(|card| &host.models[*card]))
    else {
        return;
    };
    let alike: Vec<_> =
        (0..host.models.len()).filter(|card| host.free.cards[*card] == WHOLE && host.models[*card] == *model).collect();
    if !links.is_empty() && grant.cards.iter().all(|card| alike.contains(card)) {
        grant.cards = topology::best_linked(&alike, grant.cards.len(), links);
    }
}
