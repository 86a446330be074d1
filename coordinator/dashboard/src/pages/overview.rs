//! The whole cluster at a glance.

use std::time::Duration;

use berth_protocol::{
    api::{HostStatus, HostView, Status},
    fleet::FleetView,
    host::Docker,
    overview::{
        Census, FoundRuns, HistoryQuery, HostPage, HostQuery, LimitQuery, QueueView, RunSearch, ServiceLoad, Span, Use,
        UsePoint,
    },
    serving::Rollout,
    time::Timestamp,
    units::show_duration,
};
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    chart::{Chart, Series},
    page::Shown,
    tiles,
    viewer::Viewer,
    widgets::{Tone, ago, empty, host_link, number, prose, run_link, status},
};

const QUEUE_SHOWN: u32 = 10;
const TROUBLES_SHOWN: u32 = 5;
const FAILURE_IS_NEWS: Duration = Duration::from_hours(24);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Filters {
    span: Span,
    offset: u32,
}

/// All that is wrong with it.
pub fn troubles(host: &HostView) -> Vec<String> {
    let silence =
        (host.status == HostStatus::Unreachable).then(|| "it does not answer; its jobs keep what they hold".into());
    let docker = if let Docker::Lost { reason } = &host.docker {
        Some(format!("Docker does not answer: {reason}"))
    } else {
        None
    };
    let faulty = host.gpus.iter().enumerate().filter(|(_, gpu)| !gpu.healthy);
    let faults =
        faulty.map(|(place, gpu)| format!("GPU {place}: {}", gpu.problem.as_deref().unwrap_or("it gets no work")));
    silence.into_iter().chain(docker).chain(faults).chain(host.problems.iter().cloned()).collect()
}

async fn attention(viewer: &Viewer, now: Timestamp) -> Shown<Markup> {
    let (api, limit) = (&viewer.api, Some(TROUBLES_SHOWN));
    let hosts: HostPage =
        api.query("/cluster/hosts", &HostQuery { troubled: true, limit, ..HostQuery::default() }).await?;
    let mut fleets: Vec<FleetView> = api.get("/fleets").await?;
    let mut services: Vec<ServiceLoad> = api.get("/cluster/services").await?;
    let search = |status: Status| RunSearch { status: Some(status.to_string()), limit, ..RunSearch::default() };
    let mut runs = api.query::<FoundRuns>("/cluster/runs", &search(Status::Unreachable)).await?.runs;
    runs.extend(api.query::<FoundRuns>("/cluster/runs", &search(Status::Failed)).await?.runs);
    runs.retain(|run| run.finished_at.is_none_or(|end| now.since(end) < FAILURE_IS_NEWS));
    fleets.retain(|fleet| fleet.problem.is_some());
    services.retain(|load| load.run.service.as_ref().is_some_and(|service| service.rollout == Rollout::Blocked));
    Ok(html! {
        @if hosts.total + fleets.len() + services.len() + runs.len() == 0 { p.empty { (Tone::Good.badge("all well")) " No host, service or recent run has trouble." } }
        ul.list {
            @for host in hosts.hosts.iter().map(|detail| &detail.host) {
                li data-key=(host.id.to_string()) { (Tone::Warning.badge("host")) " " (host_link(&host.name)) p { (prose(&troubles(host).join("; "))) } }
            }
            @if hosts.total > hosts.hosts.len() { li { a href="/fleets?troubled=true" { "All " (hosts.total) " hosts with trouble" } } }
            @for fleet in &fleets {
                li { (Tone::Warning.badge("fleet")) " " a.name href="/fleets" { (fleet.name) } p { (prose(fleet.problem.as_deref().unwrap_or_default())) } }
            }
            @for ServiceLoad { run, .. } in &services { li { (Tone::Bad.badge("rollout")) " " (run_link(run)) p { (prose(&run.message)) } } }
            @for run in &runs {
                li data-key=(run.id.to_string()) {
                    (status(run.status)) " " (run_link(run))
                    span.faint { " " (run.user) @if let Some(end) = run.finished_at { " · " (ago(end)) } }
                    p { (prose(&run.message)) }
                }
            }
            @if runs.len() >= TROUBLES_SHOWN as usize { li { a href="/runs?status=failed,unreachable" { "All runs with trouble" } } }
        }
    })
}

fn queue(queue: &QueueView, now: Timestamp) -> Markup {
    html! {
        @if queue.runs.is_empty() { (empty("Nothing waits. `berth apply -f FILE` submits a run.")) }
        ol.list { @for entry in &queue.runs {
            @let run = &entry.run;
            li data-key=(run.id.to_string()) {
                (run_link(run)) @if entry.more_items > 0 { " and " (entry.more_items) " more" }
                span.faint {
                    " " (run.user) " · " (run.resources.gpu.as_ref().map_or("no GPU".into(), |gpu| format!("gpu={gpu}")))
                    @if run.priority > 0 { " · priority " (run.priority) }
                    " · for " (show_duration(now.since(run.history.last().map_or(run.submitted_at, |event| event.at))))
                }
                p { (prose(&run.message)) }
            }
        } }
        @if queue.total > queue.runs.len() { p { a href="/runs?status=queued" { "All that wait" } } }
    }
}

fn use_chart(points: &[UsePoint], census: &Census, span: Span, now: Timestamp) -> Markup {
    let series = |label, figure: fn(&Use) -> f64| Series {
        label,
        points: points.iter().map(|point| (point.at, figure(&point.usage))).collect(),
    };
    let (title, series) = match census.usage.gpus > 0.0 || points.iter().any(|point| point.usage.gpus > 0.0) {
        true => (
            "GPUs",
            vec![series("held", |it| it.gpus_held), series("busy", |it| it.gpus_busy), series("in all", |it| it.gpus)],
        ),
        false => ("CPUs", vec![series("held", |it| it.cpus_held), series("in all", |it| it.cpus)]),
    };
    // A young coordinator's few points would be a speck.
    let from = points.first().map_or(now, |first| first.at).min(now.before(span.length() / 12));
    Chart { title, from, to: now, top: 1.0, longest_step: span.step() * 3, show: number, series }.render()
}

pub async fn show(viewer: Viewer) -> Shown {
    let (Filters { span, offset }, api, now) = (viewer.filters()?, &viewer.api, Timestamp::now());
    let census: Census = api.get("/cluster/census").await?;
    let hosts: HostPage = api.query("/cluster/hosts", &HostQuery { offset, ..HostQuery::default() }).await?;
    let waiting: QueueView = api.query("/cluster/queue", &LimitQuery { limit: Some(QUEUE_SHOWN) }).await?;
    let history: Vec<UsePoint> = api.query("/cluster/history", &HistoryQuery { span }).await?;
    let (attention, usage) = (attention(&viewer, now).await?, census.usage);
    let figures = [
        ("/fleets", "GPUs held", usage.gpus_held, Some(usage.gpus)),
        ("/fleets", "CPUs held", usage.cpus_held, Some(usage.cpus)),
        ("/fleets", "Hosts ready", census.ready_hosts as f64, Some(census.hosts as f64)),
        ("/runs?status=starting,running,unreachable,stopping", "Jobs", census.jobs as f64, None),
        ("/runs?status=queued", "In the queue", waiting.total as f64, None),
    ];
    let body = html! {
        h1 { "Overview" }
        .figures { @for (url, label, value, whole) in figures {
            a href=(url) { span { (label) } div { b { (number(value)) } @if let Some(whole) = whole { " of " (number(whole)) } } }
        } }
        .overview {
            div {
                section #hosts {
                    .heading { h2 { "Hosts" } @if usage.gpus > 0.0 { (tiles::legend()) } }
                    @if hosts.total == 0 { (empty("No host yet. `berth fleet token FLEET` lets one join, and `berth apply -f fleet.yml` sets some up.")) }
                    (tiles::hosts(&viewer, &hosts, offset))
                }
            }
            div {
                section #use {
                    .heading {
                        h2 { "Use" }
                        nav.tabs aria-label="Span" { @for (own, name) in Span::ALL.into_iter().zip(["hour", "day", "week"]) {
                            a href=(viewer.link(&[("span", name)])) aria-current=[(own == span).then_some("true")] { (name) }
                        } }
                    }
                    @if history.is_empty() { (empty("The first sample is taken within 15 s.")) } @else { (use_chart(&history, &census, span, now)) }
                }
                section #attention { h2 { "Needs attention" } (attention) }
                section #queue { h2 { "Queue" } (queue(&waiting, now)) }
            }
        }
    };
    viewer.page("/", "Overview", body)
}
