//! Projects, which `dstack project add` asks for to check its token.

use axum::Json;
use berth_protocol::account::{ADMIN, ProjectView, Role};
use serde_json::{Value, json};

use crate::{
    call::Call,
    error::{Answer, Error},
    ids::Uuid,
};

pub fn user_id(name: &str) -> Uuid {
    Uuid::named(&["user", name])
}

fn user(name: &str, is_admin: bool) -> Value {
    json!({
        "id": user_id(name), "username": name, "global_role": if is_admin { "admin" } else { "user" }, "active": true,
        "permissions": {"can_create_projects": is_admin},
    })
}

fn show(project: &ProjectView) -> Value {
    let member = |(name, role): (&String, &Role)| {
        json!({
            "user": user(name, *role == Role::Admin), "project_role": (*role).max(Role::User),
            "permissions": {"can_manage_ssh_fleets": false, "can_manage_secrets": *role >= Role::Manager},
        })
    };
    json!({
        "project_id": Uuid::of_project(&project.name), "project_name": project.name, "owner": user(ADMIN, true),
        "backends": [], "members": project.members.iter().map(member).collect::<Value>(),
    })
}

pub async fn list(call: Call) -> Answer {
    Ok(Json(call.api.get::<Vec<ProjectView>>("/projects").await?.iter().map(show).collect()))
}

pub async fn get(call: Call) -> Answer {
    let projects: Vec<ProjectView> = call.api.get("/projects").await?;
    let hidden =
        || Error::no_access(format!("there is no project named {:?} in which you have a role", call.project()));
    projects.iter().find(|project| project.name == call.project()).map(show).map(Json).ok_or_else(hidden)
}
