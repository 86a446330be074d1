//! The routes about projects, their members and their usage.

use std::sync::Arc;

use axum::{Json, extract::State};
use berth_protocol::{
    account::{AccountSpec, Membership, ProjectChange, ProjectView, UsageView},
    api::{MAX_PAGE, Problem},
    event::Topic,
    time::Timestamp,
};

use super::{
    access::{Admin, Caller, Manager, Member, Viewer},
    error::ApiError,
    input::{Body, Name},
    runs::Answer,
};
use crate::{Server, blocking, store::Which, upkeep};

fn show_quota(spec: &AccountSpec) -> String {
    spec.gpu_quota.map_or("no GPU quota".into(), |gpus| format!("a GPU quota of {gpus}"))
}

/// List the projects in which the caller has a role
#[utoipa::path(get, operation_id = "list_projects", path = "/api/v1/projects",
    responses((status = OK, body = [ProjectView]), (status = "default", body = Problem)))]
pub async fn list(State(server): State<Arc<Server>>, caller: Caller) -> Answer<Vec<ProjectView>> {
    Ok(Json(server.engine.ask(move |cluster| cluster.projects_seen_by(&caller.user, Timestamp::now())).await?))
}

/// Create a project
#[utoipa::path(post, operation_id = "create_project", path = "/api/v1/projects", request_body = AccountSpec,
    responses((status = OK, body = ProjectView), (status = "default", body = Problem)))]
pub async fn create(
    State(server): State<Arc<Server>>,
    Admin(admin): Admin,
    Body(spec): Body<AccountSpec>,
) -> Answer<ProjectView> {
    spec.validate().map_err(ApiError::bad_request)?;
    let event = admin.deed(Topic::Project, &spec.name, "created").within(&spec.name).saying(show_quota(&spec));
    Ok(Json(server.engine.act(event, |cluster| cluster.create_project(spec)).await?))
}

/// Set a project's quota
#[utoipa::path(put, operation_id = "set_project", path = "/api/v1/projects/{project}",
    params(("project" = String, Path)), request_body = ProjectChange,
    responses((status = OK, body = ProjectView), (status = "default", body = Problem)))]
pub async fn change(
    State(server): State<Arc<Server>>,
    member: Member<Viewer>,
    _: Admin,
    Body(change): Body<ProjectChange>,
) -> Answer<ProjectView> {
    let spec = AccountSpec { name: member.project.clone(), gpu_quota: change.gpu_quota };
    spec.validate().map_err(ApiError::bad_request)?;
    let event = member.deed(Topic::Project, &spec.name, "changed").saying(show_quota(&spec));
    Ok(Json(server.engine.act(event, |cluster| cluster.change_project(spec)).await?))
}

/// Delete a project with its runs, logs, uploads and secrets
///
/// It must have no unfinished run and no volume.
#[utoipa::path(delete, operation_id = "delete_project", path = "/api/v1/projects/{project}", params(("project" = String, Path)),
    responses((status = OK, body = ProjectView), (status = "default", body = Problem)))]
pub async fn delete(State(server): State<Arc<Server>>, member: Member<Viewer>, _: Admin) -> Answer<ProjectView> {
    let name = member.project.clone();
    server.engine.ask(move |cluster| cluster.check_project_is_idle(&name)).await??;
    let mut before = i64::MAX;
    while let runs @ [.., last] = &server.store.list(&member.project, None, Which::All, before, MAX_PAGE).await?[..] {
        before = last.sequence;
        for run in runs.iter().filter(|run| run.status().is_finished()) {
            upkeep::delete_run(&server, run, None).await?;
        }
    }
    let (event, shelf) = (member.deed(Topic::Project, &member.project, "deleted"), server.blobs.of(&member.project));
    let view = server.engine.act(event, move |cluster| cluster.delete_project(&member.project)).await?;
    blocking(move || shelf.erase()).await?;
    Ok(Json(view))
}

/// Give a user a role in a project
#[utoipa::path(put, path = "/api/v1/projects/{project}/members/{name}",
    params(("project" = String, Path), ("name" = String, Path)), request_body = Membership,
    responses((status = OK, body = ProjectView), (status = "default", body = Problem)))]
pub async fn set_member(
    State(server): State<Arc<Server>>,
    manager: Member<Manager>,
    Name(user): Name,
    Body(Membership { role }): Body<Membership>,
) -> Answer<ProjectView> {
    let event = manager.deed(Topic::User, &user, "granted").saying(format!("the role {role}"));
    Ok(Json(server.engine.act(event, move |cluster| cluster.set_member(&manager.project, &user, Some(role))).await?))
}

/// Take a user out of a project
///
/// Their runs go on.
#[utoipa::path(delete, path = "/api/v1/projects/{project}/members/{name}",
    params(("project" = String, Path), ("name" = String, Path)),
    responses((status = OK, body = ProjectView), (status = "default", body = Problem)))]
pub async fn remove_member(
    State(server): State<Arc<Server>>,
    manager: Member<Manager>,
    Name(user): Name,
) -> Answer<ProjectView> {
    let event = manager.deed(Topic::User, &user, "removed");
    Ok(Json(server.engine.act(event, move |cluster| cluster.set_member(&manager.project, &user, None)).await?))
}

/// Get the GPU-hours of each user in each of the caller's projects
#[utoipa::path(get, operation_id = "get_usage", operation_id = "usage", path = "/api/v1/usage",
    responses((status = OK, body = [UsageView]), (status = "default", body = Problem)))]
pub async fn usage(State(server): State<Arc<Server>>, caller: Caller) -> Answer<Vec<UsageView>> {
    let mut usage = server.engine.ask(|cluster| cluster.usage(Timestamp::now())).await?;
    usage.retain(|row| caller.sees(&row.project));
    Ok(Json(usage))
}
