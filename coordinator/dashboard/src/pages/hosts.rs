//! The fleets, and their hosts.

use berth_protocol::{
    api::LOCAL_FLEET,
    fleet::FleetView,
    offer::show_dollars,
    overview::{HostPage, HostQuery},
};
use maud::{Markup, html};

use crate::{
    page::Shown,
    tiles,
    viewer::Viewer,
    widgets::{Tone, dash, empty, gauge, plain_choice, prose, table, text},
};

fn row(viewer: &Viewer, fleet: &FleetView) -> (String, [Markup; 5]) {
    let nodes = fleet.renting.as_ref().map(|renting| renting.nodes);
    let size = nodes.map(|nodes| {
        format!("rents {} to {}", nodes.min, nodes.max.map_or("any number".into(), |max| max.to_string()))
    });
    let spending = fleet.spending;
    let cells = [
        html! { a.name href=(viewer.link(&[("fleet", &fleet.name), ("offset", "")])) { (fleet.name) } },
        text(fleet.hosts),
        text(
            size.unwrap_or(
                if fleet.name == LOCAL_FLEET { "the coordinator's machine" } else { "your own hosts" }.into(),
            ),
        ),
        html! {
            @if nodes.is_some() { (gauge(spending.cost, spending.max_cost.map(Into::into), show_dollars)) .faint { (show_dollars(spending.price)) " an hour" } }
            @else { (dash()) }
        },
        html! { @if let Some(problem) = &fleet.problem { (Tone::Warning.badge("short")) " " (prose(problem)) } @else { (dash()) } },
    ];
    (fleet.name.clone(), cells)
}

pub async fn show(viewer: Viewer) -> Shown {
    let query = HostQuery { limit: None, ..viewer.filters()? };
    let fleets = viewer.api.fleets().await?;
    let hosts: HostPage = viewer.api.query("/cluster/hosts", &query).await?;
    let body = html! {
        h1 { "Fleets" }
        @if fleets.is_empty() { (empty("No fleet yet. `berth fleet token FLEET` makes one and lets a host join, and `berth apply -f fleet.yml` sets hosts up or rents them.")) }
        @else { (table(["Fleet", "Hosts", "Kind", "Cost", "Problem"], fleets.iter().map(|fleet| row(&viewer, fleet)))) }
        section #hosts {
            .heading { h2 { "Hosts" } (tiles::legend()) }
            (viewer.filter_form(html! {
                (viewer.text_filter("Search", "search", "part of a name"))
                (viewer.choice_filter("Fleet", "fleet", "all", fleets.iter().map(|fleet| plain_choice(&fleet.name))))
                (viewer.choice_filter("Health", "troubled", "any", [("true".into(), "with trouble".into())]))
            }))
            @if hosts.hosts.is_empty() && !fleets.is_empty() { (empty("No host matches.")) }
            (tiles::hosts(&viewer, &hosts, query.offset))
        }
    };
    viewer.page("/fleets", "Fleets", body)
}
