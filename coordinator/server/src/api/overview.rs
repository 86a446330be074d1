//! The routes that look across projects, a page at a time.

use std::{collections::BTreeSet, sync::Arc};

use axum::{Json, extract::State};
use berth_protocol::{
    api::{MAX_PAGE, Problem, Status},
    overview::{
        Census, DEFAULT_PAGE, FoundRuns, HistoryQuery, HostPage, HostQuery, LimitQuery, QueueView, RunSearch,
        ServiceLoad, UsePoint,
    },
    time::Timestamp,
};

use super::{
    access::{Caller, no_such_project},
    error::ApiError,
    input::{Query, no_such_run},
    runs::Answer,
};
use crate::{
    Server,
    store::search::{Cursor, Search},
};

const MAX_SPECS: usize = 100;

fn page_size(limit: Option<u32>) -> usize {
    limit.unwrap_or(DEFAULT_PAGE).clamp(1, MAX_PAGE) as usize
}

/// Get a page of hosts, with their topology and what their GPUs are doing
#[utoipa::path(get, operation_id = "page_hosts", path = "/api/v1/cluster/hosts", params(HostQuery),
    responses((status = OK, body = HostPage), (status = "default", body = Problem)))]
pub async fn hosts(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(query): Query<HostQuery>,
) -> Answer<HostPage> {
    let limit = page_size(query.limit);
    let mut page =
        server.engine.ask(move |cluster| cluster.host_page(&caller.user, &query, limit, Timestamp::now())).await?;
    page.hosts.iter_mut().for_each(|detail| detail.samples = server.samples.of_gpus(detail.host.id));
    Ok(Json(page))
}

/// Count the hosts, and what is held of them
#[utoipa::path(get, operation_id = "get_census", path = "/api/v1/cluster/census", responses((status = OK, body = Census), (status = "default", body = Problem)))]
pub async fn census(State(server): State<Arc<Server>>, caller: Caller) -> Answer<Census> {
    Ok(Json(server.engine.ask(move |cluster| cluster.census(&caller.user)).await?))
}

/// Get the use of GPUs and CPUs over time, oldest first
#[utoipa::path(get, operation_id = "get_history", path = "/api/v1/cluster/history", params(HistoryQuery),
    responses((status = OK, body = [UsePoint]), (status = "default", body = Problem)))]
pub async fn history(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(query): Query<HistoryQuery>,
) -> Answer<Vec<UsePoint>> {
    let mut seen: BTreeSet<_> = server.history.fleets(query.span);
    let seen = server.engine.ask(move |cluster| {
        seen.retain(|fleet| cluster.sees_fleet(&caller.user, fleet));
        seen
    });
    Ok(Json(server.history.points(query.span, &seen.await?, Timestamp::now())))
}

/// Get the head of the queue, with why each run waits
#[utoipa::path(get, operation_id = "get_queue", path = "/api/v1/cluster/queue", params(LimitQuery),
    responses((status = OK, body = QueueView), (status = "default", body = Problem)))]
pub async fn queue(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(query): Query<LimitQuery>,
) -> Answer<QueueView> {
    let limit = page_size(query.limit);
    Ok(Json(server.engine.ask(move |cluster| cluster.queue_seen_by(&caller.user, limit, Timestamp::now())).await?))
}

/// List the services that have not ended, with their traffic
#[utoipa::path(get, operation_id = "list_services", path = "/api/v1/cluster/services", params(LimitQuery),
    responses((status = OK, body = [ServiceLoad]), (status = "default", body = Problem)))]
pub async fn services(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(query): Query<LimitQuery>,
) -> Answer<Vec<ServiceLoad>> {
    let limit = page_size(query.limit);
    Ok(Json(server.engine.ask(move |cluster| cluster.services_seen_by(&caller.user, limit, Timestamp::now())).await?))
}

fn statuses(list: &str) -> Result<Vec<String>, ApiError> {
    let known = Status::ALL.map(|status| status.to_string());
    match list.split(',').find(|word| !known.iter().any(|status| status == word)) {
        Some(word) => {
            Err(ApiError::bad_request(format!("{word:.40?} is no status"))
                .hint(format!("they are {}", known.join(", "))))
        }
        None => Ok(known.into_iter().filter(|status| list.split(',').any(|word| word == status)).collect()),
    }
}

/// Search the runs of all the caller's projects
#[utoipa::path(get, operation_id = "search_runs", path = "/api/v1/cluster/runs", params(RunSearch),
    responses((status = OK, body = FoundRuns), (status = "default", body = Problem)))]
pub async fn runs(
    State(server): State<Arc<Server>>,
    caller: Caller,
    Query(query): Query<RunSearch>,
) -> Answer<FoundRuns> {
    if let Some(project) = query.project.as_ref().filter(|project| !caller.sees(project)) {
        return Err(no_such_project(project));
    }
    let bad_cursor = || {
        ApiError::bad_request("`after` or `before` is not from a page with this `sort`")
            .hint("start from the first page")
    };
    let most = if query.with_specs { MAX_SPECS } else { usize::MAX };
    let (is_backwards, limit) = (query.before.is_some(), page_size(query.limit).min(most));
    let seen = async |id| anyhow::Ok(server.store.run(id).await?.filter(|run| caller.sees(&run.project)));
    let from = match (query.before.or(query.after), query.after_run) {
        (Some(text), _) => Some(Cursor::parse(&text, query.sort).ok_or_else(bad_cursor)?),
        (None, Some(id)) => Some(Cursor::at(&seen(id).await?.ok_or_else(|| no_such_run(&id.to_string()))?, query.sort)),
        (None, None) => None,
    };
    let is_first = from.is_none();
    let search = Search {
        statuses: query.status.as_deref().map(statuses).transpose()?,
        user: query.user,
        projects: query.project.map(|project| vec![project]).or_else(|| caller.projects()),
        name_part: query.search.filter(|part| !part.is_empty()),
        order: query.sort,
        is_ascending: query.ascending != is_backwards,
        from,
    };
    let mut found = match query.id {
        Some(id) => seen(id).await?.into_iter().collect(),
        None => server.store.search(&search, limit + 1).await?,
    };
    let has_more = !found.split_off(found.len().min(limit)).is_empty();
    let (has_next, has_previous) = if is_backwards { (true, has_more) } else { (has_more, !is_first) };
    if is_backwards {
        found.reverse();
    }
    let (cursor, now) = (|run| Cursor::at(run, query.sort).to_string(), Timestamp::now());
    let mut runs: Vec<_> = found.iter().map(|run| run.view_at(now)).collect();
    for (view, run) in runs.iter_mut().zip(&found).filter(|_| query.with_specs) {
        view.spec = server.store.spec(run).await?;
        caller.redact(view);
    }
    Ok(Json(FoundRuns {
        next: found.last().filter(|_| has_next).map(cursor),
        previous: found.first().filter(|_| has_previous).map(cursor),
        runs,
    }))
}
