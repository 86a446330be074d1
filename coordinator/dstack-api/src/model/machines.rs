//! Hosts, offers, fleets and volumes, as dstack shows them.

use berth_protocol::{
    api::{HostStatus, HostView},
    fleet::FleetView,
    host::Gpu,
    offer::Offer,
    renting::HostOffer,
    resources::{Allocation, Vendor},
    time::Timestamp,
    volume::{Storage, VolumeStatus, VolumeView},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::spec_out;
use crate::ids::Uuid;

const OWN: &str = "remote";
/// The providers that both have. dstack's list is closed.
const PROVIDERS: [&str; 5] = ["aws", "kubernetes", "lambda", "runpod", "vultr"];

/// One that is named `aws-eu` is taken for `aws`, and one whose name does not tell is shown as `dstack`.
fn backend(name: &str) -> &'static str {
    PROVIDERS.into_iter().find(|kind| name.contains(kind)).unwrap_or("dstack")
}

#[derive(Clone, Serialize)]
pub struct Card {
    pub name: String,
    pub memory_mib: u64,
    pub vendor: Vendor,
}

/// An offer, or a host.
pub struct Machine {
    pub backend: &'static str,
    pub region: String,
    name: String,
    cpus: u64,
    memory_mib: u64,
    disk_mib: u64,
    pub cards: Vec<Card>,
    pub spot: bool,
    pub price: f64,
    pub availability: &'static str,
}

fn card(gpu: &Gpu) -> Card {
    Card { name: gpu.name.trim_start_matches("NVIDIA ").into(), memory_mib: gpu.memory_mib, vendor: gpu.vendor }
}

impl From<&Offer> for Machine {
    fn from(offer: &Offer) -> Self {
        let cards = offer.gpus.iter().flat_map(|cards| {
            let card = Card { name: cards.name.clone(), memory_mib: cards.memory_mib, vendor: cards.vendor };
            std::iter::repeat_n(card, cards.count as usize)
        });
        let backend = backend(&offer.backend);
        Self {
            backend,
            region: if backend == offer.backend {
                offer.region.clone()
            } else {
                format!("{}/{}", offer.backend, offer.region)
            },
            name: offer.instance_type.clone(),
            cpus: offer.cpus.into(),
            memory_mib: offer.memory_mib,
            disk_mib: offer.disk_gb.unwrap_or(0) * 1024,
            cards: cards.collect(),
            spot: offer.spot,
            price: offer.price.into(),
            availability: if offer.available { "available" } else { "not_available" },
        }
    }
}

impl From<&HostView> for Machine {
    fn from(host: &HostView) -> Self {
        let own = || Self {
            backend: OWN,
            region: OWN.into(),
            name: host.name.clone(),
            cpus: host.cpus.into(),
            memory_mib: host.memory_mib,
            disk_mib: 0,
            cards: host.gpus.iter().map(card).collect(),
            spot: false,
            price: 0.0,
            availability: "idle",
        };
        host.rental.as_ref().map_or_else(own, |rental| (&rental.offer).into())
    }
}

impl From<&HostOffer> for Machine {
    fn from(HostOffer { host, has_room }: &HostOffer) -> Self {
        Self { availability: if *has_room { "idle" } else { "busy" }, ..host.into() }
    }
}

impl Machine {
    fn instance_type(&self) -> Value {
        let Self { name, cpus, memory_mib, disk_mib, cards, spot, .. } = self;
        let resources = json!({"cpus": cpus, "memory_mib": memory_mib, "gpus": cards, "spot": spot, "disk": {"size_mib": disk_mib}});
        json!({"name": name, "resources": resources})
    }

    pub fn offer(&self) -> Value {
        let Self { backend, region, price, availability, .. } = self;
        json!({"backend": backend, "instance": self.instance_type(), "region": region, "price": price, "availability": availability})
    }
}

/// The part of a host that a job has. A host that is gone has left only its name.
pub fn provisioning_data(name: &str, host: Option<&HostView>, allocation: &Allocation) -> Value {
    let known = |uuid: &String| host?.gpus.iter().find(|gpu| gpu.uuid == *uuid).map(card);
    let unknown = Card { name: "GPU".into(), memory_mib: 0, vendor: Vendor::default() };
    let whole = host.map(Machine::from);
    let part = Machine {
        backend: whole.as_ref().map_or(OWN, |it| it.backend),
        region: host.and_then(|host| host.rental.as_ref()).and(whole.as_ref()).map_or(name, |it| &it.region).into(),
        name: whole.as_ref().map_or(name, |it| &it.name).into(),
        cpus: allocation.cpu_millis.div_ceil(1000),
        memory_mib: Some(allocation.memory_mib)
            .filter(|mib| *mib > 0)
            .or(host.map(|host| host.memory_mib))
            .unwrap_or(0),
        disk_mib: 0,
        cards: allocation.gpus.iter().map(|uuid| known(uuid).unwrap_or_else(|| unknown.clone())).collect(),
        spot: whole.as_ref().is_some_and(|it| it.spot),
        price: whole.as_ref().map_or(0.0, |it| it.price),
        availability: "busy",
    };
    json!({
        "backend": part.backend, "instance_type": part.instance_type(), "instance_id": name, "region": part.region,
        "price": part.price, "hostname": name, "internal_ip": host.and_then(|host| host.internal_ip),
        "username": "root", "dockerized": true,
    })
}

fn instance(host: &HostView, number: usize, project: &str, since: Timestamp) -> Value {
    let machine = Machine::from(host);
    let status = match host.status {
        HostStatus::Provisioning => "provisioning",
        HostStatus::Terminating => "terminating",
        HostStatus::Ready | HostStatus::Unreachable if host.attempts.is_empty() && !host.draining => "idle",
        _ => "busy",
    };
    let health = match host.status {
        HostStatus::Blocked => "failure",
        _ if host.gpus.iter().any(|gpu| !gpu.healthy) || !host.problems.is_empty() => "warning",
        _ => "healthy",
    };
    json!({
        "id": Uuid::new(host.id.0), "project_name": project, "name": host.name, "instance_num": number,
        "fleet_id": fleet_id(&host.fleet), "fleet_name": host.fleet, "hostname": host.name,
        "backend": machine.backend, "region": machine.region, "price": machine.price, "instance_type": machine.instance_type(),
        "status": status, "unreachable": host.status == HostStatus::Unreachable, "health_status": health,
        "created": host.rental.as_ref().map_or(since, |rental| rental.ordered_at),
    })
}

pub fn fleet_id(name: &str) -> Uuid {
    Uuid::named(&["fleet", name])
}

pub fn fleet(fleet: &FleetView, hosts: &[&HostView], project: &str) -> Value {
    let mut keys = json!({"type": "fleet", "name": fleet.name, "placement": fleet.placement});
    if let Some(blocks) = fleet.blocks {
        keys["blocks"] = json!(blocks);
    }
    match &fleet.renting {
        Some(renting) => {
            let (terms, backends) = (&renting.terms, renting.terms.backends.iter().map(|name| backend(name)));
            keys["nodes"] = json!(renting.nodes);
            keys["resources"] = spec_out::resources(&renting.resources);
            keys["backends"] = (!terms.backends.is_empty()).then(|| backends.collect::<Value>()).into();
            keys["regions"] = json!((!terms.regions.is_empty()).then_some(&terms.regions));
            keys["spot_policy"] = json!(terms.spot_policy);
            keys["max_price"] = json!(terms.max_price.filter(|price| price.millionths() > 0));
            keys["idle_duration"] = renting.idle_duration.into();
        }
        None => keys["ssh_config"] = json!({"hosts": hosts.iter().map(|host| &host.name).collect::<Vec<_>>()}),
    }
    let instances = hosts.iter().enumerate().map(|(number, host)| instance(host, number, project, fleet.created_at));
    json!({
        "id": fleet_id(&fleet.name), "name": fleet.name, "project_name": project, "created_at": fleet.created_at,
        "spec": {"configuration": keys, "profile": {"name": "default"}},
        "status": "active", "status_message": fleet.problem, "instances": instances.collect::<Value>(),
    })
}

/// dstack has no volume of a host. Of its kinds, Kubernetes's alone takes any text as its region, which then says what it is.
pub fn volume(volume: &VolumeView, project: &str) -> Value {
    let (backend, region) = match &volume.storage {
        Storage::Cloud(cloud) => (
            Some(backend(&cloud.backend)).filter(|kind| ["aws", "runpod"].contains(kind)),
            cloud.region.clone().unwrap_or_default(),
        ),
        other => (None, volume.host.as_ref().map_or_else(|| other.to_string(), |host| format!("{other} on {host}"))),
    };
    let status = match volume.status {
        VolumeStatus::Creating => "provisioning",
        VolumeStatus::Ready | VolumeStatus::Deleting => "active",
        VolumeStatus::Failed => "failed",
    };
    let cloud = volume.storage.cloud();
    json!({
        "id": Uuid::within(project, "volume", &volume.name), "name": volume.name, "user": "", "project_name": project,
        "configuration": {
            "type": "volume", "name": volume.name, "backend": backend.unwrap_or("kubernetes"), "region": super::escaped(&region),
            "size": cloud.and_then(|cloud| cloud.size_gb),
        },
        "external": cloud.is_some_and(|cloud| cloud.volume_id.is_some()), "volume_id": volume.volume_id,
        "created_at": volume.created_at, "last_processed_at": volume.created_at,
        "status": status, "status_message": volume.problem.as_deref().map(super::escaped), "deleted": false,
    })
}
