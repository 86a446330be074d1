//! The routes about backends, their offers, and spending.

use std::sync::Arc;

use axum::{Json, extract::State};
use berth_protocol::{
    api::Problem,
    event::Topic,
    renting::{BackendView, OfferList, OfferQuery, Spending, SpendingCap},
    spec::check_resources,
    time::Timestamp,
};

use super::{
    access::{Admin, Member, Viewer},
    error::ApiError,
    input::{Body, Name},
    runs::Answer,
};
use crate::{
    Server,
    renting::{OFFERS_LIMIT, await_offers},
};

/// List the offers that match, cheapest first
///
/// They come from a cache. A backend that has not filled it yet is waited for 3 s, and then named in `warnings`.
#[utoipa::path(post, operation_id = "list_offers", path = "/api/v1/projects/{project}/offers", params(("project" = String, Path)),
    request_body = OfferQuery, responses((status = OK, body = OfferList), (status = "default", body = Problem)))]
pub async fn offers(
    State(server): State<Arc<Server>>,
    member: Member<Viewer>,
    Body(query): Body<OfferQuery>,
) -> Answer<OfferList> {
    check_resources(&query.resources).map_err(|invalid| ApiError::bad_request(invalid.to_string()))?;
    query.terms.validate().map_err(ApiError::bad_request)?;
    await_offers(&server, OFFERS_LIMIT).await;
    let list = server.engine.ask(move |cluster| {
        let hosts =
            query.with_hosts.then(|| cluster.hosts_on_offer(&member.project, &member.user, &query, Timestamp::now()));
        cluster.offers(&member.project, &query).map(|list| OfferList { hosts: hosts.unwrap_or_default(), ..list })
    });
    Ok(Json(list.await??))
}

/// List the backends, with what is wrong with each
#[utoipa::path(get, operation_id = "list_backends", path = "/api/v1/backends",
    responses((status = OK, body = [BackendView]), (status = "default", body = Problem)))]
pub async fn backends(State(server): State<Arc<Server>>, _: Admin) -> Answer<Vec<BackendView>> {
    await_offers(&server, OFFERS_LIMIT).await;
    Ok(Json(server.engine.ask(|cluster| cluster.backends(Timestamp::now())).await?))
}

/// Delete a backend's orphans
///
/// The answer is how many there are, and comes before they are gone.
#[utoipa::path(post, operation_id = "sweep_backend", path = "/api/v1/backends/{name}/sweep", params(("name" = String, Path)),
    responses((status = OK, body = usize, content_type = "application/json"), (status = "default", body = Problem)))]
pub async fn sweep(State(server): State<Arc<Server>>, Admin(admin): Admin, Name(name): Name) -> Answer<usize> {
    let event = admin.deed(Topic::Backend, &name, "swept");
    Ok(Json(server.engine.act(event, move |cluster| cluster.sweep_orphans(&name)).await?))
}

/// Set the most that a project may ever cost
#[utoipa::path(put, operation_id = "cap_project", path = "/api/v1/projects/{project}/max-cost", params(("project" = String, Path)),
    request_body = SpendingCap, responses((status = OK, body = Spending), (status = "default", body = Problem)))]
pub async fn cap(
    State(server): State<Arc<Server>>,
    member: Member<Viewer>,
    _: Admin,
    Body(cap): Body<SpendingCap>,
) -> Answer<Spending> {
    let message = cap.max_cost.map_or("no `max_cost`".into(), |most| format!("a `max_cost` of {most}"));
    let event = member.deed(Topic::Project, &member.project, "changed").saying(message);
    Ok(Json(
        server
            .engine
            .act(event, move |cluster| cluster.cap_project(&member.project, cap.max_cost, Timestamp::now()))
            .await?,
    ))
}
