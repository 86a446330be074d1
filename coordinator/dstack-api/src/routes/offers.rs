//! What a run could have: the hosts that there are, and then what can be rented.

use axum::Json;
use berth_protocol::{
    renting::{OfferList, OfferQuery},
    spec::RunSpec,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    call::{Body, Call},
    error::{Answer, Result},
    model::{gpus, machines::Machine, spec_in},
};

#[derive(Deserialize)]
pub struct GpuQuery {
    run_spec: Value,
    group_by: Option<Vec<gpus::By>>,
}

/// With how many there are in all. `limit` is for those that can be rented.
pub async fn matching(call: &Call, spec: &RunSpec, limit: Option<usize>) -> Result<(Vec<Machine>, usize)> {
    let resources = spec.groups.first().map_or(&spec.resources, |group| &group.resources).clone();
    let query = OfferQuery {
        resources,
        terms: spec.terms.clone(),
        fleets: spec.fleets.clone(),
        with_hosts: true,
        limit,
        ..OfferQuery::default()
    };
    let list: OfferList = call.api.post(&call.path("offers"), &query).await?;
    let machines = list.hosts.iter().map(Machine::from).chain(list.offers.iter().map(Machine::from));
    Ok((machines.collect(), list.hosts.len() + list.total))
}

pub async fn gpus(call: Call, Body(query): Body<GpuQuery>) -> Answer {
    let (machines, _) = matching(&call, &spec_in::read(&query.run_spec)?.spec, None).await?;
    Ok(Json(json!({"gpus": gpus::groups(&machines, &query.group_by.unwrap_or_default())})))
}
