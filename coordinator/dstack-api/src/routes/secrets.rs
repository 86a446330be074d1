//! Secrets. No route of Berth's gives a value, so none here does.

use axum::Json;
use berth_api_client::segment;
use berth_protocol::{
    api::{SecretValue, SecretView},
    secret::Secret,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    call::{Body, Call},
    error::{Answer, Error},
    ids::Uuid,
};

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
}

#[derive(Deserialize)]
pub struct Setting {
    name: String,
    value: Secret,
}

#[derive(Deserialize)]
pub struct Deletion {
    secrets_names: Vec<String>,
}

fn show(call: &Call, secret: &SecretView) -> Value {
    json!({"id": Uuid::within(call.project(), "secret", &secret.name), "name": secret.name, "value": null})
}

pub async fn list(call: Call) -> Answer {
    let secrets: Vec<SecretView> = call.api.get(&call.path("secrets")).await?;
    Ok(Json(secrets.iter().map(|secret| show(&call, secret)).collect()))
}

pub async fn get(call: Call, Body(Named { name }): Body<Named>) -> Answer {
    let secrets: Vec<SecretView> = call.api.get(&call.path("secrets")).await?;
    let found = secrets.iter().find(|secret| secret.name == name).ok_or_else(|| Error::missing("secret", &name))?;
    Ok(Json(show(&call, found)))
}

pub async fn set(call: Call, Body(Setting { name, value }): Body<Setting>) -> Answer {
    let secret = call.api.put(&call.path(&format!("secrets/{}", segment(&name))), &SecretValue { value }).await?;
    Ok(Json(show(&call, &secret)))
}

pub async fn delete(call: Call, Body(Deletion { secrets_names }): Body<Deletion>) -> Answer {
    super::check_count(&secrets_names)?;
    for name in secrets_names {
        call.api.delete::<SecretView>(&call.path(&format!("secrets/{}", segment(&name)))).await?;
    }
    Ok(Json(Value::Null))
}
