//! Shows, stops and deletes runs.

use std::collections::BTreeSet;

use axum::Json;
use berth_api_client::{run_path, segment};
use berth_protocol::{
    api::{HostView, ListQuery, MAX_PAGE, RunPage, RunView, Status, StopRequest},
    overview::{FoundRuns, HostPage, HostQuery, RunSearch},
};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    call::{Body, Call},
    error::{Answer, Error, Result, unless_missing},
    ids::Uuid,
    model::run::{Detail, Family},
};

/// dstack's own.
const PAGE: u32 = 100;

#[derive(Deserialize)]
pub struct Wanted {
    run_name: Option<String>,
    id: Option<Uuid>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Listing {
    project_name: Option<String>,
    repo_id: Option<String>,
    username: Option<String>,
    only_active: bool,
    include_jobs: Option<bool>,
    job_submissions_limit: Option<usize>,
    prev_submitted_at: Option<String>,
    prev_run_id: Option<Uuid>,
    limit: Option<u32>,
    ascending: bool,
}

#[derive(Deserialize)]
pub struct Names {
    runs_names: Vec<String>,
    #[serde(default)]
    abort: bool,
}

/// A service's replicas that have not ended, oldest first, or with none its last one.
pub async fn family(call: &Call, run: RunView) -> Result<Family> {
    let Some(service) = &run.service else { return Ok(Family { run, replicas: Vec::new() }) };
    let has_ended = service.replicas.is_empty() && run.status.is_finished();
    let query = ListQuery { of: Some(run.id), all: has_ended, limit: has_ended.then_some(1), ..ListQuery::default() };
    let RunPage { runs: mut replicas, .. } =
        call.api.query(&format!("/projects/{}/runs", segment(&run.project)), &query).await?;
    replicas.sort_by_key(|replica| (replica.status == Status::Stopping, run.id.index_of(replica.id)));
    Ok(Family { run, replicas })
}

async fn hosts_of(call: &Call, families: &[Family]) -> Result<Vec<HostView>> {
    let names: Vec<_> = families.iter().flat_map(Family::host_names).collect::<BTreeSet<_>>().into_iter().collect();
    let mut hosts = Vec::new();
    // So many fit in a URL.
    for names in names.chunks(200) {
        let query = HostQuery { name: Some(names.join(",")), limit: Some(MAX_PAGE), ..HostQuery::default() };
        hosts.extend(call.api.query::<HostPage>("/cluster/hosts", &query).await?.hosts.into_iter().map(|it| it.host));
    }
    Ok(hosts)
}

/// `run` has its spec.
pub async fn show(call: &Call, run: RunView) -> Result<Value> {
    let families = [family(call, run).await?];
    Ok(families[0].show(Detail::FULL, &hosts_of(call, &families).await?))
}

pub async fn find(call: &Call, name_or_id: impl std::fmt::Display) -> Result<RunView> {
    let path = run_path(call.project(), name_or_id);
    Ok(call.api.get(&path).await?)
}

pub async fn get(call: Call, Body(Wanted { run_name, id }): Body<Wanted>) -> Answer {
    let run = find(&call, id.map(|id| id.run().to_string()).or(run_name).unwrap_or_default()).await?;
    show(&call, run).await.map(Json)
}

pub async fn list(call: Call, Body(listing): Body<Listing>) -> Answer {
    if listing.repo_id.is_some() {
        return Err(Error::unsupported("repo_id"));
    }
    if listing.prev_submitted_at.is_some() && listing.prev_run_id.is_none() {
        return Err(Error::new("`prev_submitted_at` needs `prev_run_id` beside it"));
    }
    let unfinished = Status::ALL.iter().filter(|status| !status.is_finished()).map(ToString::to_string);
    let limit = listing.limit.unwrap_or(PAGE).min(PAGE);
    let search = RunSearch {
        status: listing.only_active.then(|| unfinished.collect::<Vec<_>>().join(",")),
        user: listing.username,
        project: listing.project_name,
        ascending: listing.ascending,
        after_run: listing.prev_run_id.map(Uuid::run),
        limit: Some(limit),
        with_specs: true,
        ..RunSearch::default()
    };
    let mut families = Vec::new();
    for run in call.api.query::<FoundRuns>("/cluster/runs", &search).await?.runs.into_iter().take(limit as usize) {
        families.push(family(&call, run).await?);
    }
    let tries = listing.job_submissions_limit.unwrap_or(usize::MAX).min(Detail::FULL.tries);
    let (detail, hosts) =
        (Detail { has_jobs: listing.include_jobs != Some(false), tries }, hosts_of(&call, &families).await?);
    Ok(Json(families.iter().map(|family| family.show(detail, &hosts)).collect()))
}

pub async fn stop(call: Call, Body(Names { runs_names, abort }): Body<Names>) -> Answer {
    super::check_count(&runs_names)?;
    for name in runs_names {
        let path = run_path(call.project(), name) + "/stop";
        unless_missing(call.api.post::<RunView>(&path, &StopRequest { abort, items: None }).await)?;
    }
    Ok(Json(Value::Null))
}

pub async fn delete(call: Call, Body(Names { runs_names, .. }): Body<Names>) -> Answer {
    super::check_count(&runs_names)?;
    for name in runs_names {
        unless_missing(call.api.delete::<RunView>(&run_path(call.project(), name)).await)?;
    }
    Ok(Json(Value::Null))
}
