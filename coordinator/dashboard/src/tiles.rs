//! Hosts as rows of GPU tiles.

use berth_protocol::{
    api::{HostStatus, HostView, Tenant},
    host::Gpu,
    metrics::GpuSample,
    overview::{DEFAULT_PAGE, HostDetail, HostPage},
    units::{show_count, show_mib},
};
use maud::{Markup, html};

use crate::{
    viewer::Viewer,
    widgets::{host_link, host_status, host_url, number, pager, run_url},
};

/// Below so many percent, a GPU that is held counts as idle.
const IDLE_BELOW: f64 = 5.0;
const BUSY_FROM: f64 = 60.0;
const MAX_CPU_TILES: usize = 8;

pub fn holders<'a>(host: &'a HostView, gpu: &'a Gpu) -> impl Iterator<Item = &'a Tenant> {
    host.attempts.iter().filter(|tenant| tenant.allocation.gpus.contains(&gpu.uuid))
}

pub fn sample<'a>(detail: &'a HostDetail, gpu: &Gpu) -> Option<&'a GpuSample> {
    detail.samples.iter().find(|sample| sample.uuid == gpu.uuid)
}

pub fn tenant_url(tenant: &Tenant) -> Option<String> {
    Some(run_url(tenant.project.as_ref()?, tenant.run_id?))
}

/// Its class, and its word.
fn look(host: &HostView, gpu: &Gpu, is_held: bool, utilization: Option<f64>) -> (&'static str, String) {
    match utilization {
        _ if !gpu.healthy => ("fault", "✕ fault".into()),
        _ if !host.status.is_linked() => ("off", if is_held { "? held" } else { "? off" }.into()),
        _ if !is_held && host.status != HostStatus::Ready => ("off", "closed".into()),
        _ if !is_held => ("free", "free".into()),
        None => ("held", "held".into()),
        Some(percent) if percent < IDLE_BELOW => ("idle", "! idle".into()),
        Some(percent) => (if percent < BUSY_FROM { "held" } else { "busy" }, format!("{percent:.0}%")),
    }
}

fn gpu_tile(detail: &HostDetail, place: usize, gpu: &Gpu) -> Markup {
    let (host, tenants) = (&detail.host, holders(&detail.host, gpu).collect::<Vec<_>>());
    let (class, word) = look(host, gpu, !tenants.is_empty(), sample(detail, gpu).and_then(|sample| sample.utilization));
    let (url, name) = match tenants[..] {
        [] => (None, String::new()),
        [only] => (tenant_url(only), only.run.clone()),
        _ => (None, show_count(tenants.len(), "job")),
    };
    let user = tenants.iter().filter_map(|tenant| tenant.user.as_deref()).collect::<Vec<_>>().join(", ");
    let story = [&word, &name, &user].into_iter().chain(&gpu.problem).filter(|part| !part.is_empty());
    let story = format!("GPU {place}: {}", story.map(String::as_str).collect::<Vec<_>>().join(" · "));
    html! { a class={ "tile " (class) } href=(url.unwrap_or_else(|| host_url(&host.name))) title=(story) aria-label=(story) { b { (word) } span { (name) } } }
}

/// Such as `8 × H100 80GB HBM3`.
pub fn show_cards(gpus: &[Gpu]) -> String {
    let kind = |alike: &[Gpu]| format!("{} × {}", alike.len(), alike[0].name.trim_start_matches("NVIDIA "));
    gpus.chunk_by(|one, next| one.name == next.name).map(kind).collect::<Vec<_>>().join(", ")
}

fn row(detail: &HostDetail) -> Markup {
    let host = &detail.host;
    let cpu_jobs: Vec<_> = host.attempts.iter().filter(|tenant| tenant.allocation.gpus.is_empty()).collect();
    html! {
        li.host data-key=(host.id.to_string()) {
            .about {
                div { (host_link(&host.name)) " " (host_status(host.status)) }
                .faint {
                    @if host.gpus.is_empty() { (show_mib(host.memory_mib)) } @else { (show_cards(&host.gpus)) }
                    " · " (number(host.reserved.cpu_millis as f64 / 1000.0)) "/" (host.cpus) " CPUs"
                }
            }
            .tiles {
                @for (place, gpu) in host.gpus.iter().enumerate() { (gpu_tile(detail, place, gpu)) }
                @for tenant in cpu_jobs.iter().take(MAX_CPU_TILES) {
                    a.tile.cpu href=(tenant_url(tenant).unwrap_or_else(|| host_url(&host.name))) title=(tenant.run) { b { "CPU" } span { (tenant.run) } }
                }
                @if cpu_jobs.len() > MAX_CPU_TILES { a.tile.cpu href=(host_url(&host.name)) { b { "CPU" } span { (cpu_jobs.len() - MAX_CPU_TILES) " more" } } }
                @if host.gpus.is_empty() && cpu_jobs.is_empty() { span.faint { "No GPU, and no job" } }
            }
        }
    }
}

/// `offset` is that of the page.
pub fn hosts(viewer: &Viewer, page: &HostPage, offset: u32) -> Markup {
    let (link, end) =
        (|offset: u32| viewer.link(&[("offset", &offset.to_string())]), offset as usize + page.hosts.len());
    let (previous, next) = (
        (offset > 0).then(|| link(offset.saturating_sub(DEFAULT_PAGE))),
        (end < page.total).then(|| link(offset.saturating_add(DEFAULT_PAGE))),
    );
    html! {
        @for fleet in page.hosts.chunk_by(|one, next| one.host.fleet == next.host.fleet) {
            .fleet data-key=(fleet[0].host.fleet) { h3 { (fleet[0].host.fleet) } ul.hosts { @for detail in fleet { (row(detail)) } } }
        }
        (pager(previous, next, (!page.hosts.is_empty()).then(|| format!("{} to {end} of {}", u64::from(offset) + 1, page.total))))
    }
}

pub fn legend() -> Markup {
    let states = [
        ("busy", "60% or more"),
        ("held", "less"),
        ("idle", "held and idle"),
        ("free", "free"),
        ("fault", "fault"),
        ("off", "closed or out of reach"),
    ];
    html! { p.key { @for (class, meaning) in states { span { i class={ "tile " (class) } {} (meaning) } } } }
}
