//! The route that gives the record of events.

use std::sync::Arc;

use axum::{Json, extract::State};
use berth_protocol::{
    api::{MAX_PAGE, Problem},
    event::{Entry, EventQuery},
};
use tokio::time::{Instant, timeout_at};

use super::{
    access::{Caller, no_such_project},
    input::{Query, wait_limit},
    runs::Answer,
};
use crate::Server;

/// List events, oldest first
///
/// Of the caller's projects. Those of hosts, fleets and users need a role in every project.
#[utoipa::path(get, operation_id = "list_events", path = "/api/v1/events", params(EventQuery),
    responses((status = OK, body = [Entry]), (status = "default", body = Problem)))]
pub async fn list(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(query): Query<EventQuery>,
) -> Answer<Vec<Entry>> {
    if let Some(project) = query.project.as_ref().filter(|project| !caller.sees(project)) {
        return Err(no_such_project(project));
    }
    let (mut news, deadline) = (server.engine.revision(), Instant::now() + wait_limit(Some(query.wait)));
    loop {
        // As they are after each wait.
        let people = server.engine.people();
        let projects = people.holder(&caller.proof).map_or(Some(Vec::new()), |_| people.projects_of(&caller.user));
        let limit = query.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
        let events = server.store.events(projects.as_deref(), &query, limit).await?;
        if !events.is_empty() || Instant::now() >= deadline || timeout_at(deadline, news.changed()).await.is_err() {
            return Ok(Json(events));
        }
    }
}
