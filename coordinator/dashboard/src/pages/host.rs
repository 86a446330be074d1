//! One host: its health and the evidence for it, its topology and its jobs.

use axum::{http::StatusCode, response::Redirect};
use berth_api_client::{Refusal, segment};
use berth_protocol::{
    api::{HostView, Tenant},
    event::{Entry, EventQuery, Topic},
    host::{Docker, Gpu},
    offer::show_dollars,
    overview::{HostDetail, HostPage, HostQuery},
    units::{show_cpus, show_mib},
};
use maud::{Markup, html};

use super::{events, overview::troubles};
use crate::{
    page::Shown,
    tiles::{holders, sample, tenant_url},
    viewer::{Deed, Viewer},
    widgets::{Tone, confirm, empty, facts, host_status, host_url, number, or_dash, prose, show_memory, table, text},
};

const EVENTS_SHOWN: u32 = 20;
/// By nvidia-smi's names.
const LINKS: [(u32, &str, &str); 7] = [
    (20, "NV", "NVLink"),
    (6, "BRD", "one board"),
    (5, "PIX", "one PCIe switch"),
    (4, "PXB", "several switches"),
    (3, "PHB", "a host bridge"),
    (2, "NODE", "one NUMA node"),
    (1, "SYS", "across NUMA nodes"),
];

fn tenant_link(tenant: &Tenant) -> Markup {
    html! { @if let Some(url) = tenant_url(tenant) { a.name href=(url) { (tenant.run) } } @else { (tenant.run) } }
}

fn gpu_row(detail: &HostDetail, place: usize, gpu: &Gpu) -> (String, [Markup; 8]) {
    let now = sample(detail, gpu).cloned().unwrap_or_default();
    let cells = [
        text(place),
        html! { (gpu.name) .faint.small { (gpu.uuid) } },
        html! { @if gpu.healthy { (Tone::Good.badge("healthy")) } @else { (Tone::Bad.badge("fault")) } @if let Some(problem) = &gpu.problem { div { (prose(problem)) } } },
        or_dash(now.utilization.map(|percent| format!("{percent:.0}%"))),
        html! { @if let Some(used) = now.memory_mib { (show_memory(used)) " of " } (show_mib(gpu.memory_mib)) },
        or_dash(now.power_watts.map(|watts| format!("{watts:.0} W"))),
        or_dash(now.temperature_celsius.map(|celsius| format!("{celsius:.0} °C"))),
        html! { @for tenant in holders(&detail.host, gpu) { div { (tenant_link(tenant)) } } },
    ];
    (gpu.uuid.clone(), cells)
}

fn topology(HostDetail { host, gpu_links, .. }: &HostDetail) -> Markup {
    let name = |link: u32| LINKS.iter().find(|(least, ..)| link >= *least).map_or("?", |(_, name, _)| name);
    let is_used = |own: &str| {
        gpu_links
            .iter()
            .enumerate()
            .any(|(from, row)| row.iter().enumerate().any(|(to, link)| from != to && name(*link) == own))
    };
    html! {
        .table tabindex="0" { table.matrix {
            tr { td {} @for place in 0..gpu_links.len() { th scope="col" { (place) } } th scope="col" { "NUMA" } th scope="col" { "NVLinks up" } }
            @for (from, (row, gpu)) in gpu_links.iter().zip(&host.gpus).enumerate() {
                tr {
                    th scope="row" { (from) }
                    @for (to, link) in row.iter().enumerate() { @if from == to { td { "·" } } @else { td.close[name(*link) == "NV"] { (name(*link)) } } }
                    td { (or_dash(gpu.numa_node)) } td { (gpu.nvlinks) }
                }
            }
        } }
        p.key { @for (_, name, meaning) in LINKS.iter().filter(|(_, name, _)| is_used(name)) { span { b { (name) } (meaning) } } }
    }
}

fn summary(host: &HostView) -> Markup {
    let docker = match &host.docker {
        Docker::Ready { version } => version,
        Docker::Lost { reason } | Docker::Absent { reason } => reason,
    };
    let rental = host.rental.as_ref();
    facts([
        ("Fleet", Some(html! { a href={ "/fleets?fleet=" (segment(&host.fleet)) } { (host.fleet) } })),
        ("CPUs held", Some(html! { (number(host.reserved.cpu_millis as f64 / 1000.0)) " of " (host.cpus) })),
        ("Memory held", Some(html! { (show_mib(host.reserved.memory_mib)) " of " (show_mib(host.memory_mib)) })),
        ("Address", host.internal_ip.map(text)),
        ("Rack", host.rack.as_ref().map(text)),
        ("Blocks", host.blocks.map(text)),
        ("Docker", Some(text(docker))),
        ("Driver", host.gpus.iter().find_map(|gpu| gpu.driver.as_ref()).map(text)),
        ("Shim", Some(text(&host.version))),
        ("Rented", rental.map(|rental| text(&rental.offer))),
        (
            "Cost",
            rental.map(|rental| text(format!("{}, and {} an hour", show_dollars(rental.cost), rental.offer.price))),
        ),
    ])
}

fn actions(host: &HostView) -> Markup {
    let (url, button) =
        (host_url(&host.name), |verb: &str, label: &str| html! { button.primary name="do" value=(verb) { (label) } });
    html! {
        @if host.gpus.iter().any(|gpu| !gpu.healthy) {
            (confirm("Clear faults", &url, "Give its GPUs work again? A fault that is still there takes its card out again.", button("clear", "Clear them")))
        }
        @if host.draining { form #resume method="post" action=(url) { (button("resume", "Resume")) } }
        @else { (confirm("Drain", &url, "Give it no new job? Those that it has go on.", button("drain", "Drain it"))) }
    }
}

pub async fn show(viewer: Viewer) -> Shown {
    let name = viewer.name("name");
    let page: HostPage =
        viewer.api.query("/cluster/hosts", &HostQuery { name: Some(name.into()), ..HostQuery::default() }).await?;
    let missing = || {
        Refusal::new(
            StatusCode::NOT_FOUND,
            "not_found",
            format!("there is no host named {name:.80?}"),
            "it may have been removed or given back; Fleets lists the hosts",
        )
    };
    let detail = page.hosts.first().ok_or_else(missing)?;
    let query = EventQuery {
        topic: Some(Topic::Host),
        name: Some(name.into()),
        limit: Some(EVENTS_SHOWN),
        ..EventQuery::default()
    };
    let (host, past): (_, Vec<Entry>) = (&detail.host, viewer.api.query("/events", &query).await?);
    let job_row = |tenant: &Tenant| {
        let (held, gpus) = (&tenant.allocation, number(tenant.allocation.gpu_millis() as f64 / 1000.0));
        let name = html! { (tenant_link(tenant)) @if !tenant.known { " " (Tone::Warning.badge("unknown")) } };
        (
            tenant.id.to_string(),
            [
                name,
                or_dash(tenant.user.as_ref()),
                text(gpus),
                text(show_cpus(held.cpu_millis)),
                text(show_mib(held.memory_mib)),
            ],
        )
    };
    let body = html! {
        .heading { h1 { (host.name) " " (host_status(host.status)) } @if viewer.is_admin() { (actions(host)) } @else { span.faint { "Only an admin can drain or resume it." } } }
        #troubles { @for trouble in troubles(host) { p.notice.warning { b { "Trouble: " } (prose(&trouble)) } } }
        (summary(host))
        @if !host.gpus.is_empty() {
            section #gpus {
                h2 { "GPUs" }
                (table(["GPU", "Model", "Health", "Use", "Memory", "Power", "Heat", "Job"], host.gpus.iter().enumerate().map(|(place, gpu)| gpu_row(detail, place, gpu))))
            }
        }
        @if detail.gpu_links.len() > 1 { section #topology { h2 { "Topology" } (topology(detail)) } }
        section #jobs {
            h2 { "Jobs" }
            @if host.attempts.is_empty() { (empty(&format!("None. `berth run --fleet {} -- COMMAND` submits one to its fleet.", host.fleet))) }
            @else { (table(["Run", "User", "GPUs", "CPUs", "Memory"], host.attempts.iter().map(job_row))) }
        }
        @if !past.is_empty() { section #events { h2 { "Events" } (events::list(&past)) } }
    };
    viewer.page("/fleets", &host.name, body)
}

pub async fn act(Deed(viewer, form): Deed) -> Shown<Redirect> {
    let verb = ["drain", "resume", "clear"].into_iter().find(|verb| *verb == form.field("do"));
    let verb =
        verb.ok_or_else(|| Refusal::bad_request("the form does not say what to do", "go back, and press a button"))?;
    let host: HostView = viewer
        .api
        .post(&format!("/hosts/{}/{verb}", segment(viewer.name("name"))), &serde_json::json!({"gpus": []}))
        .await?;
    Ok(Redirect::to(&host_url(&host.name)))
}
