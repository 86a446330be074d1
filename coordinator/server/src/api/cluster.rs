//! The routes about the coordinator itself and its hosts.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State, http::StatusCode};
use berth_protocol::api::{HostView, Problem, Revision, RevisionQuery, ServerInfo};

use super::{
    access::Caller,
    error::ApiError,
    input::{Query, wait_limit},
};
use crate::{Server, engine::Failure};

const HEALTH_LIMIT: Duration = Duration::from_secs(5);

/// Whether scheduling works
///
/// Fails when the scheduler does not answer within 5 s, or has just failed to write. Needs no token.
#[utoipa::path(get, path = "/healthz", security(()), responses((status = OK, body = String), (status = SERVICE_UNAVAILABLE, body = Problem)))]
pub async fn health(State(server): State<Arc<Server>>) -> Result<&'static str, ApiError> {
    let health = tokio::time::timeout(HEALTH_LIMIT, server.engine.health()).await.unwrap_or(Err(Failure::Stalled));
    health.map(|()| "ok\n").map_err(|failure| {
        let mut error = ApiError::from(failure);
        error.status = StatusCode::SERVICE_UNAVAILABLE;
        error
    })
}

/// The coordinator's version, and whose the token is
#[utoipa::path(get, operation_id = "get_server", path = "/api/v1/server", responses((status = OK, body = ServerInfo), (status = "default", body = Problem)))]
pub async fn server(State(server): State<Arc<Server>>, caller: Caller) -> Json<ServerInfo> {
    let role = |project: &String| Some((project.clone(), caller.people.role(&caller.user, project)?));
    Json(ServerInfo {
        global_role: caller.people.global_role(&caller.user),
        roles: caller.people.project_names().filter_map(role).collect(),
        version: berth_protocol::VERSION.into(),
        join_url: server.join_url.clone(),
        pin: server.trust.pin,
        has_own_certificate: server.trust.authorities,
        user: caller.user,
        token_name: caller.token.name,
    })
}

/// List the hosts that the caller's projects may use
#[utoipa::path(get, operation_id = "list_hosts", path = "/api/v1/hosts", responses((status = OK, body = [HostView]), (status = "default", body = Problem)))]
pub async fn hosts(State(server): State<Arc<Server>>, caller: Caller) -> Result<Json<Vec<HostView>>, ApiError> {
    Ok(Json(
        server
            .engine
            .ask(move |cluster| cluster.hosts_seen_by(&caller.user, berth_protocol::time::Timestamp::now()))
            .await?,
    ))
}

/// Wait for any run or host to change
#[utoipa::path(get, operation_id = "await_revision", path = "/api/v1/revision", params(RevisionQuery), responses((status = OK, body = Revision), (status = "default", body = Problem)))]
pub async fn revision(
    State(server): State<Arc<Server>>,
    _: Caller,
    Query(query): Query<RevisionQuery>,
) -> Json<Revision> {
    let mut revisions = server.engine.revision();
    let changed = revisions.wait_for(|revision| Some(*revision) != query.seen);
    let _ = tokio::time::timeout(wait_limit(query.timeout), changed).await.is_ok();
    Json(Revision { revision: *revisions.borrow() })
}
