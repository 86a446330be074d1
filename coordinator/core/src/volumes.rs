//! Named volumes: where each lives, and who uses it.
//!
//! Use is counted from the unfinished runs, which are stored, so no count can drift or be lost.

use berth_protocol::{
    id::{HostId, VolumeId},
    message::Down,
    spec::RunSpec,
    time::Timestamp,
    volume::{Storage, VolumeMount, VolumeSpec, VolumeStatus, VolumeView},
};
use serde::{Deserialize, Serialize};

use crate::{cluster::Cluster, refusals::Refusal, rent::Lease, run::Run};

/// A rank's named volumes, and the host that they tie it to.
type Mounts = (Vec<VolumeMount>, Option<HostId>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub id: VolumeId,
    pub(crate) project: String,
    pub(crate) name: String,
    pub(crate) storage: Storage,
    pub(crate) host: Option<HostId>,
    /// Of one that a provider keeps.
    pub(crate) lease: Option<Lease>,
    pub(crate) created_at: Timestamp,
    /// Kept only until its host has erased it, or its provider says that it is gone.
    pub(crate) is_deleted: bool,
}

pub(crate) fn refuse<T>(message: String, hint: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::Volume { message, hint: hint.into() })
}

impl Cluster {
    fn live_volumes(&self) -> impl Iterator<Item = &Volume> {
        self.volumes.values().filter(|volume| !volume.is_deleted)
    }

    fn volume(&self, project: &str, name: &str) -> Option<&Volume> {
        self.live_volumes().find(|volume| volume.project == project && volume.name == name)
    }

    pub(crate) fn users_of(&self, id: VolumeId) -> impl Iterator<Item = &Run> {
        let mounts_it = move |run: &&Run| run.jobs.iter().flat_map(|job| &job.volumes).any(|mount| mount.id == id);
        self.runs.values().filter(|run| !run.status().is_finished()).filter(mounts_it)
    }

    fn view_volume(&self, volume: &Volume) -> VolumeView {
        let mounts_it = |mounts: &[VolumeMount]| mounts.iter().any(|mount| mount.id == volume.id);
        let (users, lease): (Vec<_>, _) = (self.users_of(volume.id).collect(), volume.lease.as_ref());
        let host = volume.host.and_then(|host| self.hosts.get(&host)).or(self.holder_of(volume.id).map(|it| it.0));
        VolumeView {
            status: if volume.is_deleted {
                VolumeStatus::Deleting
            } else {
                lease.map_or(VolumeStatus::Ready, |it| it.status)
            },
            problem: lease.and_then(|lease| lease.problem.clone()),
            volume_id: lease.and_then(Lease::id),
            id: volume.id,
            name: volume.name.clone(),
            storage: volume.storage.clone(),
            host: host.map(|host| host.record.name.clone()),
            created_at: volume.created_at,
            mounts: users
                .iter()
                .map(|run| run.live().filter(|(rank, _)| mounts_it(&run.jobs[*rank].volumes)).count())
                .sum(),
            runs: users.iter().map(|run| run.name.clone()).collect(),
        }
    }

    pub fn volumes(&self, project: &str) -> Vec<VolumeView> {
        let mut views: Vec<_> = self
            .volumes
            .values()
            .filter(|volume| volume.project == project && (!volume.is_deleted || volume.lease.is_some()))
            .map(|volume| self.view_volume(volume))
            .collect();
        views.sort_by(|a, b| a.name.cmp(&b.name));
        views
    }

    /// The same request again changes nothing.
    pub fn create_volume(&mut self, project: &str, spec: VolumeSpec, now: Timestamp) -> Result<VolumeView, Refusal> {
        let VolumeSpec { name, storage, host: wanted } = spec;
        if let Some(view) = self.volume(project, &name).map(|existing| self.view_volume(existing)) {
            if view.storage == storage && (wanted.is_none() || wanted == view.host) {
                return Ok(view);
            }
            return refuse(
                format!("the volume {name} exists, as a {}", view.storage),
                "a volume cannot change; choose another name, or delete it first",
            );
        }
        let named = self
            .hosts
            .values()
            .filter(|host| wanted.is_some() || host.record.rental.is_none())
            .filter(|host| wanted.as_ref().is_none_or(|name| *name == host.record.name));
        let hosts: Vec<_> = named.filter(|host| self.is_shared_with(&host.record.fleet, project)).collect();
        let host = match (&storage, &hosts[..]) {
            (Storage::Nfs { .. } | Storage::Cloud(_), _) => None,
            (_, [only]) => Some(only.record.id),
            _ => {
                return refuse(
                    format!("the volume {name} needs one host to live on, and {} match", hosts.len()),
                    "set `host` to a name from `berth fleet`",
                );
            }
        };
        let shares_the_device = |other: &&Volume| {
            matches!(storage, Storage::Device { .. }) && (&other.storage, other.host) == (&storage, host)
        };
        if self.live_volumes().any(|other| shares_the_device(&other)) {
            return refuse(format!("another volume has that {storage}"), "`berth volume` lists them");
        }
        let lease = storage.cloud().map(|cloud| self.new_lease(cloud, now)).transpose()?;
        let id = VolumeId(self.random.u128(..));
        let volume =
            Volume { id, project: project.into(), name, storage, host, lease, created_at: now, is_deleted: false };
        let view = self.view_volume(&volume);
        self.put_volume(id, Some(volume));
        Ok(view)
    }

    /// A folder is erased, as is what Berth has made at a provider. What is on a device or an NFS server stays there.
    pub fn delete_volume(&mut self, project: &str, name: &str) -> Result<VolumeView, Refusal> {
        let Some(volume) = self.volume(project, name).cloned() else { return missing(name) };
        let view = self.view_volume(&volume);
        if let Some(run) = view.runs.first() {
            return refuse(
                format!("the volume {name} is in use by {run}"),
                "wait for the runs that `berth volume` lists, or stop them",
            );
        }
        let (id, host) = (volume.id, volume.host);
        let is_folder = volume.storage == Storage::Folder;
        let remains = if is_folder { Some(Volume { is_deleted: true, ..volume }) } else { self.end_lease(volume) };
        self.put_volume(id, remains);
        host.into_iter().for_each(|host| self.ask_to_erase(host));
        Ok(view)
    }

    pub(crate) fn put_volume(&mut self, id: VolumeId, volume: Option<Volume>) {
        self.volumes.remove(&id);
        self.volumes.extend(volume.clone().map(|volume| (id, volume)));
        self.changes.volumes.insert(id, volume);
    }

    pub(crate) fn ask_to_erase(&mut self, host: HostId) {
        let doomed = self.volumes.values().filter(|volume| volume.is_deleted && volume.host == Some(host));
        self.changes.messages.extend(doomed.map(|volume| (host, Down::EraseVolume { volume: volume.id })));
    }

    pub(crate) fn forget_volume(&mut self, host: HostId, id: VolumeId) {
        if self.volumes.get(&id).is_some_and(|volume| volume.is_deleted && volume.host == Some(host)) {
            self.put_volume(id, None);
        }
    }

    pub(crate) fn volumes_on(&self, host: HostId) -> impl Iterator<Item = String> {
        self.live_volumes().filter(move |volume| volume.host == Some(host)).map(|volume| volume.name.clone())
    }

    /// For a host that is gone. What is on its disks stays there.
    pub(crate) fn forget_volumes_on(&mut self, host: HostId) {
        let gone: Vec<_> =
            self.volumes.values().filter(|volume| volume.host == Some(host)).map(|volume| volume.id).collect();
        gone.into_iter().for_each(|id| self.put_volume(id, None));
    }

    /// By rank.
    pub(crate) fn find_volumes(&self, project: &str, spec: &RunSpec) -> Result<Vec<Mounts>, Refusal> {
        let ranks = (0..spec.node_count())
            .map(|rank| self.volumes_of_rank(project, spec, rank))
            .collect::<Result<Vec<_>, _>>()?;
        let (mut homes, mut disks) = (std::collections::BTreeSet::new(), std::collections::BTreeMap::new());
        let is_shared = |(rank, (mounts, _)): (usize, &Mounts)| {
            mounts.iter().any(|mount| self.is_exclusive(mount) && *disks.entry(mount.id).or_insert(rank) != rank)
        };
        if ranks.iter().enumerate().any(is_shared)
            || !ranks.iter().filter_map(|(_, home)| *home).all(|home| homes.insert(home))
        {
            return refuse(
                "the run's nodes each need a host of their own, and their volumes live on one".into(),
                "use NFS, or one volume for each node, such as `data-${{ dstack.node_rank }}`",
            );
        }
        Ok(ranks)
    }

    fn volumes_of_rank(&self, project: &str, spec: &RunSpec, rank: usize) -> Result<Mounts, Refusal> {
        let (mut mounts, mut home) = (Vec::new(), None);
        for wanted in &spec.named_volumes {
            let names: Vec<_> = wanted.names.iter().map(|name| spec.fill_for(rank, &[], name)).collect();
            let Some(volume) = names.iter().find_map(|name| self.volume(project, name)) else {
                return missing(&names.join(" or "));
            };
            if home.zip(volume.host).is_some_and(|(home, host)| home != host) {
                return refuse("the run's volumes live on different hosts".into(), "use volumes of one host, or NFS");
            }
            if let Some(Lease { status: VolumeStatus::Failed, problem, .. }) = &volume.lease {
                let cause = problem.as_deref().unwrap_or_default();
                return refuse(
                    format!("the volume {} has failed: {cause}", volume.name),
                    "delete it, and apply its file again",
                );
            }
            home = home.or(volume.host);
            let (name, storage) = (volume.name.clone(), volume.storage.clone());
            mounts.push(VolumeMount {
                id: volume.id,
                name,
                storage,
                path: spec.fill_for(rank, &[], &wanted.path),
                read_only: wanted.read_only || volume.storage.cloud().is_some_and(|cloud| cloud.read_only),
                is_attached: false,
                is_berths: false,
            });
        }
        Ok((mounts, home))
    }
}

fn missing<T>(name: &str) -> Result<T, Refusal> {
    refuse(
        format!("there is no volume named {name}"),
        "`berth volume create NAME` makes one; a path of the host must start with `/`",
    )
}
