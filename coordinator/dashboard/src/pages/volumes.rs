//! The named volumes.

use berth_api_client::segment;
use berth_protocol::volume::{VolumeStatus, VolumeView};
use maud::{Markup, html};

use crate::{
    page::Shown,
    viewer::Viewer,
    widgets::{Tone, ago, dash, empty, host_link, prose, run_url, table, text},
};

/// Each takes a request.
const MAX_PROJECTS: usize = 20;
const RUNS_SHOWN: usize = 5;

fn row(project: &str, volume: &VolumeView) -> (String, [Markup; 7]) {
    let tone = match volume.status {
        VolumeStatus::Ready => Tone::Good,
        VolumeStatus::Creating | VolumeStatus::Deleting => Tone::Waiting,
        VolumeStatus::Failed => Tone::Bad,
    };
    let cells = [
        html! { b { (volume.name) } },
        html! { (tone.badge(volume.status)) @if let Some(problem) = &volume.problem { div { (prose(problem)) } } },
        text(project),
        text(&volume.storage),
        volume.host.as_deref().map_or_else(dash, host_link),
        ago(volume.created_at),
        html! {
            @for run in volume.runs.iter().take(RUNS_SHOWN) { a href=(run_url(project, run)) { (run) } " " }
            @if volume.runs.len() > RUNS_SHOWN { "and " (volume.runs.len() - RUNS_SHOWN) " more" }
        },
    ];
    (volume.id.to_string(), cells)
}

pub async fn show(viewer: Viewer) -> Shown {
    let projects: Vec<_> = viewer
        .filter("project")
        .map_or_else(|| viewer.info.roles.keys().map(String::as_str).collect(), |only| vec![only]);
    let mut rows = Vec::new();
    for project in projects.iter().take(MAX_PROJECTS) {
        let volumes: Vec<VolumeView> = viewer.api.get(&format!("/projects/{}/volumes", segment(project))).await?;
        rows.extend(volumes.iter().map(|volume| row(project, volume)));
    }
    let body = html! {
        h1 { "Volumes" }
        @if viewer.info.roles.len() > 1 { (viewer.filter_form(viewer.project_filter())) }
        @if projects.len() > MAX_PROJECTS { p.faint { "These are of the first " (MAX_PROJECTS) " projects. Choose one to see its own." } }
        @if rows.is_empty() { (empty("No volume yet. `berth volume create NAME` makes one.")) }
        @else { (table(["Volume", "Status", "Project", "Storage", "Host", "Created", "Used by"], rows)) }
    };
    viewer.page("/volumes", "Volumes", body)
}
