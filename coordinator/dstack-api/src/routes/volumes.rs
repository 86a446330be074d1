//! Named volumes.

use axum::Json;
use berth_api_client::segment;
use berth_protocol::volume::VolumeView;
use serde::Deserialize;
use serde_json::Value;

use super::secrets::Named;
use crate::{
    call::{Body, Call},
    error::{Answer, Error, unless_missing},
    model::machines,
};

#[derive(Deserialize)]
pub struct Deletion {
    names: Vec<String>,
}

pub async fn list(call: Call) -> Answer {
    let volumes: Vec<VolumeView> = call.api.get(&call.path("volumes")).await?;
    Ok(Json(volumes.iter().map(|volume| machines::volume(volume, call.project())).collect()))
}

pub async fn get(call: Call, Body(Named { name }): Body<Named>) -> Answer {
    let volumes: Vec<VolumeView> = call.api.get(&call.path("volumes")).await?;
    let found = volumes.iter().find(|volume| volume.name == name).ok_or_else(|| Error::missing("volume", &name))?;
    Ok(Json(machines::volume(found, call.project())))
}

pub async fn delete(call: Call, Body(Deletion { names }): Body<Deletion>) -> Answer {
    super::check_count(&names)?;
    for name in names {
        unless_missing(call.api.delete::<VolumeView>(&call.path(&format!("volumes/{}", segment(&name)))).await)?;
    }
    Ok(Json(Value::Null))
}
