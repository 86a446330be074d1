//! The services, with their replicas, traffic and rollouts.

use std::time::Duration;

use berth_protocol::{
    api::RunView,
    gateway::GatewayView,
    overview::{LimitQuery, ServiceLoad},
    serving::{ReplicaView, Rollout},
    time::Timestamp,
};
use maud::{Markup, html};

use crate::{
    chart::{Chart, Series},
    page::Shown,
    viewer::Viewer,
    widgets::{Tone, empty, facts, host_link, number, prose, run_link, run_url, status, table, text},
};

const SHOWN: u32 = 200;
const REPLICAS_SHOWN: usize = 50;
const MINUTE: Duration = Duration::from_secs(60);

fn traffic(load: &ServiceLoad, now: Timestamp) -> Markup {
    let mut points: Vec<_> = (0..)
        .zip(load.requests.iter().rev())
        .map(|(age, count)| (now.before(MINUTE * age), f64::from(*count)))
        .collect();
    points.reverse();
    let (from, series) = (points.first().map_or(now, |(at, _)| *at), vec![Series { label: "last", points }]);
    Chart { title: "Requests a minute", from, to: now, top: 1.0, longest_step: MINUTE, show: number, series }.render()
}

fn details(run: &RunView, load: Option<&ServiceLoad>) -> Markup {
    let Some(service) = &run.service else { return html! {} };
    let rollout = match service.rollout {
        Rollout::Complete => Tone::Good.badge("complete"),
        Rollout::InProgress => Tone::Waiting.badge("in progress"),
        Rollout::Blocked => Tone::Bad.badge("blocked"),
    };
    let row = |replica: &ReplicaView| {
        let name = html! { a.name href=(run_url(&run.project, run.id.item(replica.number))) { (run.name) "[" (replica.number) "]" } };
        let state = if replica.ready { Tone::Good.badge("ready") } else { status(replica.status) };
        (replica.number.to_string(), [name, text(replica.version), state, prose(&replica.message)])
    };
    let url =
        run.url.as_ref().filter(|url| ["/proxy/", "http://", "https://"].iter().any(|start| url.starts_with(start)));
    html! {
        (facts([
            ("Replicas ready", Some(html! { (service.ready) " of " (service.wanted) })),
            ("Rollout", Some(html! { "version " (service.version) " " (rollout) })),
            ("Requests a second", load.map(|load| text(number(load.rps)))),
            ("In flight", load.map(|load| text(load.in_flight))),
            ("Model", service.model.as_ref().map(text)),
            ("Address", url.map(|url| html! { @if load.is_some_and(|load| load.needs_token) { (url) " " span.tag { "needs a token" } } @else { a href=(url) target="_blank" rel="noopener noreferrer" { (url) } } })),
        ]))
        @if let Some(load) = load { (traffic(load, Timestamp::now())) }
        @if !service.replicas.is_empty() { (table(["Replica", "Version", "State", "Details"], service.replicas.iter().take(REPLICAS_SHOWN).map(row))) }
        @if service.replicas.len() > REPLICAS_SHOWN { p.faint { (prose(&format!("`berth ps --of {}` lists all {}.", run.name, service.replicas.len()))) } }
    }
}

async fn all(viewer: &Viewer) -> Shown<Vec<ServiceLoad>> {
    Ok(viewer.api.query("/cluster/services", &LimitQuery { limit: Some(SHOWN) }).await?)
}

pub async fn of_run(viewer: &Viewer, run: &RunView) -> Shown<Markup> {
    Ok(details(run, all(viewer).await?.iter().find(|load| load.run.id == run.id)))
}

pub async fn show(viewer: Viewer) -> Shown {
    let (services, gateways): (_, Vec<GatewayView>) = (all(&viewer).await?, viewer.api.get("/gateways").await?);
    let gateway = |it: &GatewayView| {
        (
            it.name.clone(),
            [text(&it.name), text(&it.domain), host_link(&it.host), text(it.status), prose(&it.problems.join("; "))],
        )
    };
    let body = html! {
        h1 { "Services" }
        @if services.is_empty() { (empty("No service is running. `berth apply -f FILE`, with `type: service`, starts one.")) }
        @for load @ ServiceLoad { run, .. } in &services {
            section.card data-key=(run.id.to_string()) {
                h2 { (run_link(run)) " " (status(run.status)) span.faint { " " (run.project) " · " (run.user) } }
                p.faint { (prose(&run.message)) }
                (details(run, Some(load)))
            }
        }
        @if services.len() == SHOWN as usize { p.faint { "These are the first " (SHOWN) ". Runs has them all." } }
        @if !gateways.is_empty() { section #gateways { h2 { "Gateways" } (table(["Gateway", "Domain", "Host", "Status", "Problems"], gateways.iter().map(gateway))) } }
    };
    viewer.page("/services", "Services", body)
}
