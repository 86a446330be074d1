//! Volumes that a provider keeps.

use std::time::Duration;

use berth_protocol::{
    asset::{Cause, Condition, Fault, Form, Handle, Kind, Label},
    event::{Entry, Topic},
    id::VolumeId,
    time::Timestamp,
    units::show_duration,
    volume::{CloudVolume, Storage, VolumeMount, VolumeStatus},
};
use serde::{Deserialize, Serialize};

use super::{
    Agenda, Rental, Survey,
    choice::Whereabouts,
    delivery::{Delivery, Sighting},
    shortfall::Shortfall,
};
use crate::{
    cluster::Cluster,
    host::Host,
    refusals::Refusal,
    run::Job,
    volumes::{Volume, refuse},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    owner: u64,
    region: String,
    zone: Option<String>,
    pub(super) delivery: Delivery,
    /// Never `Deleting`, which the volume itself says.
    pub status: VolumeStatus,
    pub problem: Option<String>,
    idle_since: Option<Timestamp>,
}

impl Lease {
    pub fn id(&self) -> Option<String> {
        self.delivery.handle().map(|handle| handle.id.clone())
    }

    /// Its provider has nothing for it, and no request is on its way.
    fn is_void(&self) -> bool {
        self.delivery == Delivery::Due
    }
}

#[derive(Debug)]
pub struct VolumeCommission {
    pub label: Label,
    pub name: String,
    pub region: String,
    pub cloud: CloudVolume,
}

impl Cluster {
    pub(super) fn lease(&self, id: VolumeId) -> Option<(&CloudVolume, &Lease)> {
        self.volumes.get(&id).and_then(|volume| volume.storage.cloud().zip(volume.lease.as_ref()))
    }

    fn leases_of(&self, backend: &str) -> Vec<VolumeId> {
        self.volumes.keys().copied().filter(|id| self.lease(*id).is_some_and(|(it, _)| it.backend == backend)).collect()
    }

    fn amend_lease(&mut self, id: VolumeId, change: impl FnOnce(&mut Lease)) {
        let Some(mut volume) = self.volumes.get(&id).cloned() else { return };
        if let Some(lease) = &mut volume.lease {
            change(lease);
        }
        if volume != self.volumes[&id] {
            self.put_volume(id, Some(volume));
        }
    }

    pub(super) fn handle_of_volume(&self, id: VolumeId) -> Option<&Handle> {
        self.lease(id)?.1.delivery.handle()
    }

    /// The machine that has it, or is about to. Containers share a volume as their provider lets them.
    pub(crate) fn holder_of(&self, id: VolumeId) -> Option<(&Host, &Rental)> {
        self.rentals().find(|(_, rental)| rental.form == Form::Machine && rental.volumes.contains_key(&id))
    }

    pub(crate) fn is_exclusive(&self, mount: &VolumeMount) -> bool {
        let stall = mount.storage.cloud().and_then(|cloud| self.market.stalls.get(&cloud.backend));
        stall.is_some_and(|stall| stall.backend.traits.form == Form::Machine)
    }

    pub(crate) fn new_lease(&mut self, cloud: &CloudVolume, now: Timestamp) -> Result<Lease, Refusal> {
        let name = &cloud.backend;
        let stall = self.market.stalls.get(name).ok_or_else(|| self.missing_backend(name))?;
        if !stall.backend.traits.has_volumes {
            return refuse(format!("{name} has no volumes"), "use a bucket, or an NFS export");
        }
        let mut regions: Vec<_> = stall.offers.iter().flatten().map(|offer| offer.region.as_str()).collect();
        regions.sort_unstable();
        regions.dedup();
        let region = match (&cloud.region, &regions[..]) {
            (Some(region), known) if known.contains(&region.as_str()) => region.clone(),
            (None, [only]) => (*only).into(),
            (_, []) => {
                return refuse(
                    format!("{name} has given no offers, so its regions are not known"),
                    "`berth backend` says why",
                );
            }
            _ => {
                return refuse(
                    format!("the volume needs a `region` of {name}"),
                    format!("it has {}", regions.join(", ")),
                );
            }
        };
        let handle = cloud.volume_id.clone().map(|id| Handle { kind: Kind::Volume, region: region.clone(), id });
        let is_taken = |id: &VolumeId| handle.is_some() && self.handle_of_volume(*id) == handle.as_ref();
        if self.leases_of(name).iter().any(is_taken) {
            return refuse("another volume has that `volume_id`".into(), "`berth volume` lists them");
        }
        self.changes.has_errands = true;
        Ok(Lease {
            owner: self.market.mark.own,
            region,
            zone: cloud.availability_zone.clone(),
            delivery: handle.map_or(Delivery::Due, |handle| Delivery::Made { handle, at: now, is_seen: true }),
            status: VolumeStatus::Creating,
            problem: None,
            idle_since: None,
        })
    }

    /// Where a run's volumes let its machines be.
    pub(super) fn whereabouts_of_volumes(&self, jobs: &[Job]) -> Result<Whereabouts, Shortfall> {
        let mut place = Whereabouts::default();
        for mount in jobs.iter().flat_map(|job| &job.volumes).filter(|mount| mount.storage.cloud().is_some()) {
            let ready = self.lease(mount.id).filter(|(_, lease)| lease.status == VolumeStatus::Ready);
            let (cloud, lease) = ready.ok_or_else(|| Shortfall::Volume(mount.name.clone(), None))?;
            let wanted = [Some(&cloud.backend), Some(&lease.region), lease.zone.as_ref()];
            for (known, wanted) in [&mut place.backend, &mut place.region, &mut place.zone].into_iter().zip(wanted) {
                if wanted.is_some_and(|wanted| known.get_or_insert_with(|| wanted.clone()) != wanted) {
                    return Err(Shortfall::NoOffer);
                }
            }
        }
        Ok(place)
    }

    /// As a rented machine sees it. A container's provider does the mounting.
    pub(crate) fn mount_on(&self, host: &Host, mount: &VolumeMount) -> Option<VolumeMount> {
        let Some(cloud) = mount.storage.cloud() else { return Some(mount.clone()) };
        let path = host.record.rental.as_ref()?.volumes.get(&mount.id)?.clone()?;
        Some(VolumeMount {
            storage: Storage::Device { path },
            is_attached: true,
            is_berths: cloud.volume_id.is_none(),
            ..mount.clone()
        })
    }

    pub(super) fn add_volumes_to(&self, agenda: &mut Agenda, backend: &str) {
        for id in self.leases_of(backend) {
            let (Some((_, lease)), is_deleted) = (self.lease(id), self.volumes[&id].is_deleted) else { continue };
            agenda.is_unsettled |= lease.status == VolumeStatus::Creating || is_deleted;
            match &lease.delivery {
                Delivery::Due if lease.status == VolumeStatus::Creating && !is_deleted => agenda.due_volumes.push(id),
                Delivery::Sent => agenda.sent_volumes.push(id),
                Delivery::Made { handle, .. } => {
                    agenda.known.push(handle.clone());
                    agenda.deletions.extend((is_deleted && self.holder_of(id).is_none()).then(|| handle.clone()));
                }
                _ => {}
            }
        }
    }

    /// Must be committed before the request goes out.
    pub fn begin_volume_order(&mut self, id: VolumeId) -> Option<VolumeCommission> {
        let (cloud, lease) = self.lease(id).filter(|(_, it)| it.is_void() && it.status == VolumeStatus::Creating)?;
        let (label, name) = (Label { owner: lease.owner, id: id.0 }, self.volumes[&id].name.clone());
        let commission = VolumeCommission { label, name, region: lease.region.clone(), cloud: cloud.clone() };
        self.amend_lease(id, |lease| lease.delivery = Delivery::Sent);
        Some(commission)
    }

    pub fn take_volume_answer(&mut self, id: VolumeId, answer: Result<Handle, Fault>, now: Timestamp) {
        let Some((cloud, _)) = self.lease(id).filter(|(_, lease)| lease.delivery == Delivery::Sent) else { return };
        self.expect_news(&cloud.backend.clone(), now);
        self.amend_lease(id, |lease| match answer {
            Ok(handle) => lease.delivery = Delivery::Made { handle, at: now, is_seen: false },
            Err(Fault { cause: Cause::Unsure, .. }) => lease.delivery = Delivery::Doubtful { since: now },
            Err(fault) => {
                (lease.delivery, lease.status, lease.problem) =
                    (Delivery::Due, VolumeStatus::Failed, Some(fault.message))
            }
        });
    }

    pub(super) fn note_volume_trouble(&mut self, backend: &str, handle: &Handle, problem: Option<String>) {
        let found = self.leases_of(backend).into_iter().find(|id| self.handle_of_volume(*id) == Some(handle));
        found.into_iter().for_each(|id| self.amend_lease(id, |lease| lease.problem.clone_from(&problem)));
    }

    pub(super) fn see_volumes(&mut self, backend: &str, survey: &Survey, settle_time: Duration, now: Timestamp) {
        for id in self.leases_of(backend) {
            let (Some((_, lease)), is_deleted) = (self.lease(id), self.volumes[&id].is_deleted) else { continue };
            let was_doubtful = matches!(lease.delivery, Delivery::Doubtful { .. });
            self.changes.has_errands |= was_doubtful;
            match self.volumes[&id]
                .lease
                .as_ref()
                .map(|it| it.delivery.sighting(Kind::Volume, Label { owner: it.owner, id: id.0 }, survey, settle_time))
            {
                Some(Sighting::Gone) if is_deleted => self.put_volume(id, None),
                // Nothing came of its order, so another makes no second one.
                Some(Sighting::Gone) if was_doubtful => self.amend_lease(id, |lease| lease.delivery = Delivery::Due),
                // It keeps its handle, so that it is not swept should it turn up again.
                Some(Sighting::Gone) => self.amend_lease(id, |lease| {
                    (lease.status, lease.problem) =
                        (VolumeStatus::Failed, Some(format!("{backend} has no such volume")))
                }),
                Some(Sighting::Seen(asset)) => self.amend_lease(id, |lease| {
                    lease.delivery.see(asset, now);
                    lease.zone = asset.zone.clone().or(lease.zone.take());
                    match &asset.state {
                        _ if is_deleted => {}
                        Condition::Ready => (lease.status, lease.problem) = (VolumeStatus::Ready, None),
                        Condition::Halted(fault) => {
                            (lease.status, lease.problem) = (VolumeStatus::Failed, Some(fault.message.clone()))
                        }
                        _ => {}
                    }
                }),
                _ => {}
            }
        }
    }

    /// Gives the record that must stay until its provider has deleted it. One that was there before Berth is only forgotten.
    pub(crate) fn end_lease(&mut self, volume: Volume) -> Option<Volume> {
        self.changes.has_errands = true;
        let is_berths = volume.storage.cloud()?.volume_id.is_none() && !volume.lease.as_ref()?.is_void();
        is_berths.then_some(Volume { is_deleted: true, ..volume })
    }

    pub(super) fn tend_leases(&mut self, now: Timestamp) {
        for id in self.volumes.keys().copied().collect::<Vec<_>>() {
            let (Some((cloud, lease)), volume) = (self.lease(id), &self.volumes[&id]) else { continue };
            let (name, project) = (volume.name.clone(), volume.project.clone());
            if volume.is_deleted && lease.is_void() {
                self.put_volume(id, None);
            } else if volume.is_deleted {
                let holder = self.holder_of(id).map(|(host, _)| host.record.id);
                holder
                    .into_iter()
                    .for_each(|host| self.release_if_idle(host, format!("the volume {name} was deleted"), now));
            } else if let Some(limit) = cloud.auto_cleanup_duration.map(Duration::from_secs) {
                let is_used = lease.status == VolumeStatus::Creating || self.users_of(id).next().is_some();
                let since = (!is_used).then(|| lease.idle_since.unwrap_or(now));
                self.amend_lease(id, |lease| lease.idle_since = since);
                if since.is_some_and(|since| now >= since.after(limit)) && self.delete_volume(&project, &name).is_ok() {
                    let message = format!("no run has used it for {}", show_duration(limit));
                    self.record(Entry::new(Topic::Volume, &name, "deleted", now).within(&project).saying(message));
                }
            }
        }
    }
}
