//! Gateways, and the routes that they and the coordinator's own proxy follow.

use berth_protocol::{
    api::Status,
    gateway::{GatewaySpec, GatewayStatus, GatewayView},
    id::{HostId, RunId},
    secret::Secret,
    serving::{Direct, Endpoint, Route},
    spec::{GatewayChoice, Service},
};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::Cluster,
    host::Contact,
    refusals::Refusal,
    run::{Run, show_names},
    service::Serving,
    versions::refuse,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gateway {
    /// The key of its own certificate is sealed, and only the server can open it.
    pub spec: GatewaySpec,
    pub host: HostId,
}

/// Requests are let in as the version that works says, so a rollout that is blocked changes nothing.
fn in_force<'a>(run: &'a Run, serving: &'a Serving) -> Option<&'a Service> {
    serving.fallback().map_or(&run.spec, |previous| &previous.spec).service.as_ref()
}

impl Cluster {
    pub fn gateways(&self) -> impl Iterator<Item = &Gateway> {
        self.gateways.values()
    }

    pub(crate) fn gateway_for(&self, choice: &GatewayChoice) -> Result<Option<&Gateway>, Refusal> {
        let (found, what) = match choice {
            GatewayChoice::Off => return Ok(None),
            GatewayChoice::Named(name) => (self.gateways.get(name), format!("gateway named {name:?}")),
            _ => (self.gateways().find(|gateway| gateway.spec.default), "default gateway".into()),
        };
        if found.is_none() && *choice != GatewayChoice::Auto {
            return refuse(
                format!("there is no {what}"),
                "`berth gateway` lists them, and `gateway: false` does without",
            );
        }
        Ok(found)
    }

    fn gateway_of(&self, run: &Run) -> Option<&Gateway> {
        self.gateway_for(&in_force(run, run.serving.as_ref()?)?.gateway).ok()?
    }

    pub(crate) fn is_gateway_away(&self, service: RunId) -> bool {
        let host = self.runs.get(&service).and_then(|run| self.hosts.get(&self.gateway_of(run)?.host));
        host.is_some_and(|host| host.contact != Contact::Linked)
    }

    /// Its URL, and the name of its model.
    pub(crate) fn address_of(&self, run: &Run, serving: &Serving) -> (String, Option<String>) {
        let Some(service) = in_force(run, serving) else { return Default::default() };
        let url = match self.gateway_for(&service.gateway) {
            Ok(Some(Gateway { spec, .. })) => {
                spec.origin(&spec.host_name(&run.project, &run.name), service.access.https) + "/"
            }
            _ => format!("/proxy/services/{}/{}/", run.project, run.name),
        };
        (url, service.access.model.as_ref().map(|model| model.name.clone()))
    }

    /// Makes it, or changes it.
    pub fn put_gateway(&mut self, mut spec: GatewaySpec) -> Result<(), Refusal> {
        let known = self.gateways.get(&spec.name).map(|gateway| gateway.host).filter(|host| self.has_host(*host));
        let records = || self.hosts.values().map(|host| &host.record);
        let host = match &spec.host {
            Some(name) => records().find(|record| record.name == *name).map(|record| record.id),
            None => known.or(self.hosts.keys().next().copied().filter(|_| self.hosts.len() == 1)),
        };
        let Some(host) = host else {
            let names = show_names(records().map(|record| record.name.as_str()));
            return refuse(
                format!("the gateway needs a `host` among those that there are: {names}"),
                "`berth fleet` lists them",
            );
        };
        let others = || self.gateways().filter(|other| other.spec.name != spec.name);
        if let Some(other) = others().find(|other| other.host == host) {
            return refuse(format!("that host has the gateway {} already", other.spec.name), "choose another `host`");
        }
        spec.default |= !others().any(|other| other.spec.default);
        let displaced = others().find(|other| other.spec.default && spec.default).cloned();
        let displaced = displaced.map(|other| Gateway { spec: GatewaySpec { default: false, ..other.spec }, ..other });
        for gateway in displaced.into_iter().chain([Gateway { spec, host }]) {
            self.set_gateway(gateway.spec.name.clone(), Some(gateway));
        }
        Ok(())
    }

    /// Services that had it by default go back to the coordinator's proxy.
    pub fn delete_gateway(&mut self, name: &str) -> Result<(), Refusal> {
        if !self.gateways.contains_key(name) {
            let message = format!("there is no gateway named {name:?}");
            return Err(Refusal::Missing { message, hint: "`berth gateway` lists them".into() });
        }
        let insists =
            |run: &&Run| run.spec.service.as_ref().is_some_and(|service| service.gateway != GatewayChoice::Auto);
        let users = show_names(self.services_at(name).filter(insists).map(|run| run.name.as_str()));
        if !users.is_empty() {
            return refuse(format!("{name} is the `gateway` of {users}"), "stop those, or apply them with another");
        }
        self.set_gateway(name.into(), None);
        Ok(())
    }

    fn set_gateway(&mut self, name: String, gateway: Option<Gateway>) {
        self.gateways.remove(&name);
        self.gateways.extend(gateway.clone().map(|gateway| (name.clone(), gateway)));
        self.changes.gateways.insert(name, gateway);
        self.changes.has_new_routes = true;
        self.untended.extend(self.services.keys());
    }

    fn services_at(&self, gateway: &str) -> impl Iterator<Item = &Run> {
        let services = self.services.keys().filter_map(|id| self.runs.get(id));
        services.filter(move |run| self.gateway_of(run).is_some_and(|own| own.spec.name == gateway))
    }

    pub fn gateway_views(&self) -> Vec<GatewayView> {
        let view = |Gateway { spec, host }: &Gateway| {
            let host = self.hosts.get(host);
            let report = host
                .and_then(|host| host.record.inventory.gateway.clone())
                .filter(|report| report.edition == spec.edition());
            let status = match &report {
                _ if host.is_none_or(|host| host.contact != Contact::Linked) => GatewayStatus::Unreachable,
                Some(report) if report.is_listening => GatewayStatus::Running,
                Some(_) => GatewayStatus::Failed,
                None => GatewayStatus::Starting,
            };
            let report = report.unwrap_or_default();
            GatewayView {
                name: spec.name.clone(),
                host: host.map_or("(removed)".into(), |host| host.record.name.clone()),
                domain: spec.domain.clone(),
                default: spec.default,
                status,
                services: self.services_at(&spec.name).map(|run| format!("{}/{}", run.project, run.name)).collect(),
                problems: report.problems,
                certificates: report.certificates,
            }
        };
        self.gateways().map(view).collect()
    }

    /// The server adds the tickets.
    pub fn service_routes(&self) -> Vec<Route> {
        self.services.keys().filter_map(|id| self.route(self.runs.get(id)?)).collect()
    }

    fn route(&self, run: &Run) -> Option<Route> {
        let serving = run.serving.as_deref().filter(|serving| serving.ending.is_none())?;
        let replicas = serving.members.iter().filter_map(|member| self.runs.get(&run.id.item(member.view.number)));
        let (heard, silent): (Vec<_>, Vec<_>) =
            replicas.filter(|run| run.passes_probes()).partition(|run| run.status() == Status::Running);
        let endpoint = |(_, attempt): (usize, &crate::Attempt)| {
            let hatch = self.hosts.get(&attempt.host).and_then(|host| host.address.zip(host.record.inventory.hatch));
            let direct = hatch.map(|(ip, hatch)| Direct {
                address: (ip, hatch.port).into(),
                pin: hatch.pin,
                ticket: Secret(String::new()),
            });
            Endpoint { attempt: attempt.id, host: attempt.host, direct }
        };
        Some(Route {
            run: run.id,
            project: run.project.clone(),
            name: run.name.clone(),
            created_at: run.submitted_at,
            gateway: self.gateway_of(run).map(|gateway| gateway.spec.name.clone()),
            access: in_force(run, serving)?.access.clone(),
            // A gateway may still reach those that the coordinator cannot, which is better than none.
            replicas: if heard.is_empty() { silent } else { heard }
                .into_iter()
                .flat_map(Run::live)
                .map(endpoint)
                .collect(),
        })
    }
}
