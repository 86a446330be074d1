//! The routes that dstack's CLI and Python API call. Each is carried out through Berth's own API, as its caller.
//!
//! `model` translates between the two worlds, with no I/O. `routes` makes the calls.

mod archive;
mod call;
mod error;
mod ids;
mod model;
mod repo;
mod routes;
mod staging;

use std::{path::PathBuf, sync::Arc};

use axum::{
    Router,
    routing::{any, get, post},
};
use berth_api_client::Api;

use crate::{
    routes::{apply, events, fleets, logs, metrics, offers, projects, refused, runs, secrets, uploads, volumes},
    staging::Staging,
};

pub struct Settings {
    /// For what is uploaded ahead of its run. It is emptied at each start.
    pub scratch: PathBuf,
    /// The keys of the Git servers that were reached by SSH.
    pub known_hosts: PathBuf,
    /// Where those who are not admins may have a repo fetched from.
    pub git_hosts: Vec<String>,
}

struct Shared {
    api: Api,
    staging: Arc<Staging>,
    fetcher: repo::Fetcher,
}

/// All under `/api/` is dstack's, but for Berth's own versions.
pub fn claims(path: &str) -> bool {
    let is_version =
        |rest: &str| rest.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    path.strip_prefix("/api/").is_some_and(|rest| !is_version(rest))
}

/// `api` is the router of Berth's own API.
pub fn router(api: Router, settings: Settings) -> Router {
    let project = Router::new()
        .route("/runs/get_plan", post(apply::plan))
        .route("/runs/apply", post(apply::apply))
        .route("/runs/get", post(runs::get))
        .route("/runs/stop", post(runs::stop))
        .route("/runs/delete", post(runs::delete))
        .route("/logs/poll", post(logs::poll))
        .route("/metrics/job/{run}", get(metrics::of_job))
        .route("/gpus/list", post(offers::gpus))
        .route("/repos/init", post(uploads::init_repo))
        .route("/repos/get", post(uploads::get_repo))
        .route("/repos/upload_code", post(uploads::code))
        .route("/fleets/list", post(fleets::list))
        .route("/fleets/get", post(fleets::get))
        .route("/fleets/{change}", any(refused::fleets))
        .route("/gateways/{any}", any(refused::gateways))
        .route("/volumes/list", post(volumes::list))
        .route("/volumes/get", post(volumes::get))
        .route("/volumes/delete", post(volumes::delete))
        .route("/volumes/create", any(refused::volumes))
        .route("/secrets/list", post(secrets::list))
        .route("/secrets/get", post(secrets::get))
        .route("/secrets/create_or_update", post(secrets::set))
        .route("/secrets/delete", post(secrets::delete));
    let shared = Shared {
        api: Api::new(api),
        staging: Staging::open(settings.scratch),
        fetcher: repo::Fetcher::new(settings.known_hosts, settings.git_hosts),
    };
    Router::new()
        .route("/api/projects/list", post(projects::list))
        .route("/api/projects/{project}/get", post(projects::get))
        .route("/api/runs/list", post(runs::list))
        .route("/api/events/list", post(events::list))
        .route("/api/files/upload_archive", post(uploads::archive))
        .route("/api/users/get_my_user", any(refused::attach))
        .nest("/api/project/{project}", project)
        .fallback(refused::unknown)
        .with_state(Arc::new(shared))
}
