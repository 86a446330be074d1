//! The fleets that a project may use.

use axum::Json;
use berth_protocol::{
    account::Role,
    api::{HostView, LOCAL_FLEET},
    event::{Entry, EventQuery},
    fleet::FleetView,
    policy::Policy,
    time::Timestamp,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    call::{Body, Call},
    error::{Answer, Error, Result},
    ids::Uuid,
    model::machines,
};

#[derive(Deserialize)]
pub struct Wanted {
    name: Option<String>,
    id: Option<Uuid>,
}

async fn first_event(call: &Call) -> Result<Timestamp> {
    let first = EventQuery { after: Some(0), limit: Some(1), ..EventQuery::default() };
    let events: Vec<Entry> = call.api.query("/events", &first).await?;
    Ok(events.first().map_or_else(Timestamp::now, |event| event.at))
}

async fn all(call: &Call) -> Result<Vec<Value>> {
    call.require(Role::Viewer)?;
    let mut fleets = call.api.fleets().await?;
    let (hosts, policies): (Vec<HostView>, Vec<Policy>) =
        (call.api.get("/hosts").await?, call.api.get("/policies").await?);
    // Nobody made that one, so it is as old as anything.
    if let Some(local) = fleets.iter_mut().find(|fleet| fleet.name == LOCAL_FLEET) {
        local.created_at = first_event(call).await?;
    }
    fleets.retain(|fleet| {
        policies.iter().all(|policy| policy.fleet != fleet.name || policy.is_shared_with(call.project()))
    });
    let show = |fleet: &FleetView| {
        machines::fleet(
            fleet,
            &hosts.iter().filter(|host| host.fleet == fleet.name).collect::<Vec<_>>(),
            call.project(),
        )
    };
    Ok(fleets.iter().map(show).collect())
}

pub async fn list(call: Call) -> Answer {
    Ok(Json(all(&call).await?.into()))
}

pub async fn get(call: Call, Body(Wanted { name, id }): Body<Wanted>) -> Answer {
    let id = id.unwrap_or_else(|| machines::fleet_id(name.as_deref().unwrap_or_default()));
    let found = all(&call).await?.into_iter().find(|fleet| fleet["id"] == json!(id));
    found.map(Json).ok_or_else(|| Error::missing("fleet", &name.unwrap_or_else(|| id.to_string())))
}
