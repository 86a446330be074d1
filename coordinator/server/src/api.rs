//! The HTTP API: its routes.

mod access;
mod admission;
mod cluster;
mod error;
mod events;
mod files;
mod fleets;
mod input;
mod metrics;
mod openapi;
mod output;
mod overview;
mod policies;
mod projects;
mod renting;
mod runs;
mod secrets;
mod services;
mod sessions;
mod submissions;
mod tokens;
mod users;
mod visits;
mod volumes;

use std::sync::Arc;

use axum::{
    Json, Router,
    http::StatusCode,
    routing::{delete, get, post, put},
};
use sha2::{Digest, Sha256};

pub use self::{error::ApiError, fleets::new_token, sessions::Tickets};
use crate::Server;

pub fn router(server: Arc<Server>) -> Router {
    let project = Router::new()
        .route("/plans", post(submissions::plan))
        .route("/offers", post(renting::offers))
        .route("/max-cost", put(renting::cap))
        .route("/runs", get(runs::list).post(submissions::submit))
        .route("/runs/{run}/rerun", post(submissions::rerun))
        .route("/", put(projects::change).delete(projects::delete))
        .route("/members/{name}", put(projects::set_member).delete(projects::remove_member))
        .route("/runs/{run}", get(runs::get).delete(runs::delete))
        .route("/runs/{run}/update", post(services::update))
        .route("/runs/{run}/rollback", post(services::roll_back))
        .route("/runs/{run}/stop", post(runs::stop))
        .route("/runs/{run}/wait", get(runs::wait))
        .route("/runs/{run}/why", get(runs::why))
        .route("/runs/{run}/logs", get(output::logs))
        .route("/runs/{run}/feed", get(output::feed))
        .route("/runs/{run}/link", get(visits::link))
        .route("/runs/{run}/outputs", get(files::outputs))
        .route("/runs/{run}/metrics", get(metrics::of_run))
        .route("/blobs", post(files::store))
        .route("/blobs/missing", post(files::missing))
        .route("/secrets", get(secrets::list))
        .route("/secrets/{name}", put(secrets::set).delete(secrets::delete))
        .route("/volumes", get(volumes::list).post(volumes::create))
        .route("/volumes/{name}", delete(volumes::delete));
    let unknown = |status, code, message| {
        move || async move { ApiError::new(status, code, message).hint("GET /api/v1/openapi.json lists the routes") }
    };
    Router::new()
        .route("/healthz", get(cluster::health))
        .route("/api/v1/openapi.json", get(|| async { Json(openapi::document()) }))
        .route("/metrics", get(metrics::prometheus))
        .route("/api/v1/hosts/{name}/clear", post(fleets::clear))
        .route("/api/v1/hosts/{name}/stop-unknown", post(fleets::stop_unknown))
        .route("/api/v1/server", get(cluster::server))
        .route("/api/v1/hosts", get(cluster::hosts))
        .route("/api/v1/hosts/{name}", delete(fleets::remove))
        .route("/api/v1/hosts/{name}/drain", post(fleets::drain))
        .route("/api/v1/hosts/{name}/resume", post(fleets::resume))
        .route("/api/v1/fleets", get(fleets::list).post(fleets::put))
        .route("/api/v1/fleets/{name}", delete(fleets::delete))
        .route("/api/v1/fleets/{name}/tokens", post(fleets::token))
        .route("/api/v1/fleets/{name}/hosts", post(fleets::enrol))
        .route("/api/v1/fleets/{name}/policy", post(policies::change))
        .route("/api/v1/backends", get(renting::backends))
        .route("/api/v1/backends/{name}/sweep", post(renting::sweep))
        .route("/api/v1/policies", get(policies::list))
        .route("/api/v1/users", get(users::list).post(users::create))
        .route("/api/v1/users/{name}", put(users::change).delete(users::delete))
        .route("/api/v1/users/{name}/tokens", get(tokens::list).post(tokens::create))
        .route("/api/v1/users/{name}/tokens/{token}", delete(tokens::revoke))
        .route("/api/v1/login", get(tokens::sign_on_page).post(tokens::sign_on))
        .route("/api/v1/projects", get(projects::list).post(projects::create))
        .route("/api/v1/events", get(events::list))
        .route("/api/v1/server/rotate-key", post(secrets::rotate_key))
        .route("/api/v1/gateways", get(services::gateways).post(services::put_gateway))
        .route("/api/v1/gateways/{name}", delete(services::delete_gateway))
        .route("/api/v1/usage", get(projects::usage))
        .route("/api/v1/revision", get(cluster::revision))
        .route("/api/v1/cluster/hosts", get(overview::hosts))
        .route("/api/v1/cluster/census", get(overview::census))
        .route("/api/v1/cluster/history", get(overview::history))
        .route("/api/v1/cluster/queue", get(overview::queue))
        .route("/api/v1/cluster/services", get(overview::services))
        .route("/api/v1/cluster/runs", get(overview::runs))
        .route("/api/v1/tickets", post(sessions::ticket))
        .route("/api/v1/sessions", post(sessions::open).delete(sessions::close))
        .nest("/api/v1/projects/{project}", project)
        .fallback(unknown(StatusCode::NOT_FOUND, "no_such_route", "there is no such route"))
        .method_not_allowed_fallback(unknown(
            StatusCode::METHOD_NOT_ALLOWED,
            "wrong_method",
            "the route does not take that method",
        ))
        .layer(axum::middleware::from_fn_with_state(server.clone(), access::take_seat))
        .with_state(server)
}

/// Tokens are random and long, so a plain hash is enough, and comparing hashes gives nothing away.
pub fn hash_token(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}
