//! The dashboard: pages that are rendered here, and kept current by a little JavaScript.
//!
//! It knows nothing but the API, which it calls as whoever is looking. It therefore decides no permission: a control
//! is hidden where it would be refused, and the API refuses it either way.

mod assets;
mod chart;
mod export;
mod guard;
mod log;
mod page;
mod pages;
mod sign_in;
mod tiles;
mod timeline;
mod viewer;
mod widgets;

use axum::{
    Router,
    routing::{get, post},
};
use berth_api_client::Api;

use crate::pages::{events, host, hosts, members, offers, overview, run, runs, services, tokens, usage, volumes};

/// An extension of each request: whether its connection has TLS.
#[derive(Clone, Copy)]
pub struct OverTls(pub bool);

/// `api` has the routes under `/api/v1`.
pub fn router(api: Router) -> Router {
    Router::new()
        .route("/", get(overview::show))
        .route("/runs", get(runs::show))
        .route("/runs.csv", get(runs::export))
        .route("/runs/{project}/{run}", get(run::show))
        .route("/runs/{project}/{run}/stop", post(run::stop))
        .route("/runs/{project}/{run}/rerun", post(run::rerun))
        .route("/runs/{project}/{run}/feed", get(log::feed))
        .route("/runs/{project}/{run}/log", get(log::download))
        .route("/runs/{project}/{run}/search", get(log::search))
        .route("/fleets", get(hosts::show))
        .route("/hosts/{name}", get(host::show).post(host::act))
        .route("/services", get(services::show))
        .route("/volumes", get(volumes::show))
        .route("/offers", get(offers::show))
        .route("/usage", get(usage::show))
        .route("/usage.csv", get(usage::export))
        .route("/events", get(events::show))
        .route("/members", get(members::show).post(members::change))
        .route("/tokens", get(tokens::show).post(tokens::create))
        .route("/tokens/revoke", post(tokens::revoke))
        .route("/sign-in", get(sign_in::show).post(sign_in::submit))
        .route("/sign-out", post(sign_in::leave))
        .route("/changes", get(page::await_change))
        .route("/assets/{name}", get(assets::serve))
        .fallback(page::missing)
        .method_not_allowed_fallback(page::missing)
        .layer(axum::middleware::map_response(guard::protect))
        .with_state(Api::new(api))
}
