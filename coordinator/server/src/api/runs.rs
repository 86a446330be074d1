//! The routes that show, stop and delete runs.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use berth_core::Run;
use berth_protocol::{
    api::{Explanation, ListQuery, MAX_PAGE, Problem, RunPage, RunView, StopRequest, WaitQuery},
    event::Topic,
    id::RunId,
};

use tokio::time::Instant;

use super::{
    access::{Caller, ManagedRun, Member, NamedRun, Viewer},
    error::ApiError,
    input::{Body, Query, no_such_run, wait_limit},
};
use crate::{Server, postmortem, store::Which};

pub type Answer<T> = Result<Json<T>, ApiError>;

#[derive(utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "only describes the path")]
pub struct RunPath {
    /// The first project is `main`.
    project: String,
    /// An id, or a name, which means the newest run of that name.
    run: String,
}

pub async fn stored(server: &Server, id: RunId) -> Result<Run, ApiError> {
    server.store.run(id).await?.ok_or_else(|| no_such_run(&id.to_string()))
}

/// The engine has no view of a run that had finished.
pub async fn view_or_stored(server: &Server, id: RunId, view: Option<RunView>) -> Answer<RunView> {
    Ok(Json(if let Some(view) = view { view } else { stored(server, id).await?.view() }))
}

/// List runs, newest first
#[utoipa::path(get, operation_id = "list_runs", path = "/api/v1/projects/{project}/runs", params(("project" = String, Path), ListQuery),
    responses((status = OK, body = RunPage), (status = "default", body = Problem)))]
pub async fn list(
    State(server): State<Arc<Server>>,
    member: Member<Viewer>,
    Query(query): Query<ListQuery>,
) -> Answer<RunPage> {
    let limit = query.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
    let parent = if let Some(id) = query.of { Some(stored(&server, id).await?.sequence) } else { None };
    let which = query.status.map_or(if query.all { Which::All } else { Which::Unfinished }, Which::Only);
    let mut runs =
        server.store.list(&member.project, parent, which, query.before.unwrap_or(i64::MAX), limit + 1).await?;
    let has_more = !runs.split_off(runs.len().min(limit as usize)).is_empty();
    let next = runs.last().filter(|_| has_more).map(|run| run.sequence);
    Ok(Json(RunPage {
        runs: runs.iter().map(|run| run.view_at(berth_protocol::time::Timestamp::now())).collect(),
        next,
    }))
}

/// Get a run, with its spec
#[utoipa::path(get, operation_id = "get_run", path = "/api/v1/projects/{project}/runs/{run}", params(RunPath),
    responses((status = OK, body = RunView), (status = "default", body = Problem)))]
pub async fn get(State(server): State<Arc<Server>>, caller: Caller, NamedRun(run): NamedRun) -> Answer<RunView> {
    let mut view = RunView { spec: server.store.spec(&run).await?, ..postmortem::view(&server, &run).await };
    view.warnings.extend(server.store.notice_trouble(&run).await?);
    caller.redact(&mut view);
    Ok(Json(view))
}

/// Delete a finished run with its logs and outputs
#[utoipa::path(delete, operation_id = "delete_run", path = "/api/v1/projects/{project}/runs/{run}", params(RunPath),
    responses((status = OK, body = RunView), (status = "default", body = Problem)))]
pub async fn delete(State(server): State<Arc<Server>>, ManagedRun { run, member }: ManagedRun) -> Answer<RunView> {
    if !run.status().is_finished() {
        let error = ApiError::new(StatusCode::CONFLICT, "not_finished", format!("{} is {}", run.name, run.status()));
        return Err(error.hint(format!("end it first with `berth stop {}`", run.name)));
    }
    crate::upkeep::delete_run(&server, &run, Some(member.deed(Topic::Run, &run.name, "deleted"))).await?;
    Ok(Json(run.view()))
}

/// Stop a run
///
/// Answers once the stop is on disk. The run is `stopping` until its job is gone.
#[utoipa::path(post, operation_id = "stop_run", path = "/api/v1/projects/{project}/runs/{run}/stop", params(RunPath), request_body = StopRequest,
    responses((status = OK, body = RunView), (status = "default", body = Problem)))]
pub async fn stop(
    State(server): State<Arc<Server>>,
    ManagedRun { run, member }: ManagedRun,
    Body(request): Body<StopRequest>,
) -> Answer<RunView> {
    if let Some(items) = &request.items {
        let size = server
            .store
            .spec(&run)
            .await?
            .filter(|_| run.parent.is_none())
            .and_then(|spec| Some(spec.array.as_ref()?.size()));
        let problem = match size {
            None => Some("is not an array, so it has no items".into()),
            Some(size) if items.last().is_none_or(|last| last >= size) => {
                Some(format!("has the items 0 to {}", size - 1))
            }
            Some(_) if run.item(0).is_none() && !run.status().is_finished() => {
                Some("is waiting for its `after`, and can only be stopped whole".into())
            }
            Some(_) => None,
        };
        problem.map_or(Ok(()), |problem: String| Err(ApiError::bad_request(format!("{} {problem}", run.name))))?;
    }
    let event = member.deed(Topic::Run, &run.name, if request.abort { "abort-asked" } else { "stop-asked" });
    let items = request.items.as_ref().map(|items| format!("for the items {items}")).unwrap_or_default();
    let view = server.engine.stop(run.id, request, event.of_run(run.id).saying(items)).await?;
    view_or_stored(&server, run.id, view).await
}

/// Wait for a run to finish
///
/// At the timeout, answers with the run as it is.
#[utoipa::path(get, operation_id = "await_run", path = "/api/v1/projects/{project}/runs/{run}/wait", params(RunPath, WaitQuery),
    responses((status = OK, body = RunView), (status = "default", body = Problem)))]
pub async fn wait(
    State(server): State<Arc<Server>>,
    NamedRun(run): NamedRun,
    Query(query): Query<WaitQuery>,
) -> Answer<RunView> {
    let (mut watch, deadline) = (server.engine.watch_run(run.id), Instant::now() + wait_limit(query.timeout));
    loop {
        let run = stored(&server, run.id).await?;
        if run.status().is_finished() || tokio::time::timeout_at(deadline, watch.changes.changed()).await.is_err() {
            return Ok(Json(postmortem::view(&server, &run).await));
        }
    }
}

/// Explain why a run waits, or how it ended
#[utoipa::path(get, operation_id = "explain_run", path = "/api/v1/projects/{project}/runs/{run}/why", params(RunPath),
    responses((status = OK, body = Explanation), (status = "default", body = Problem)))]
pub async fn why(State(server): State<Arc<Server>>, NamedRun(Run { id, .. }): NamedRun) -> Answer<Explanation> {
    let live = server.engine.ask(move |cluster| cluster.explain(id, berth_protocol::time::Timestamp::now())).await?;
    if let Some(live) = live {
        return Ok(Json(live));
    }
    let run = stored(&server, id).await?;
    let mut explanation = Explanation { last_lines: postmortem::view(&server, &run).await.last_lines, ..run.explain() };
    if !server.store.has_logs(&run).await? {
        explanation.hint = Some("its logs have been removed, after `keep_logs`".into());
    }
    Ok(Json(explanation))
}
