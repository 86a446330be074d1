//! What projects and users hold and have used, against their limits.

use axum::response::Response;
use berth_protocol::{
    account::{ProjectView, UsageView, UserView},
    offer::show_dollars,
};
use maud::html;

use crate::{
    export::{csv_file, csv_rows},
    page::Shown,
    viewer::Viewer,
    widgets::{empty, gauge, number, table, text},
};

pub async fn show(viewer: Viewer) -> Shown {
    let projects: Vec<ProjectView> = viewer.api.get("/projects").await?;
    let mut users: Vec<UserView> = viewer.api.get("/users").await?;
    let mut usage: Vec<UsageView> = viewer.api.get("/usage").await?;
    users.retain(|user| user.gpu_quota.is_some() || user.gpus_held > 0.0);
    usage.sort_by(|one, other| other.gpu_hours.total_cmp(&one.gpu_hours));
    let hours = |hours: f64| text(format!("{hours:.2}"));
    let project = |it: &ProjectView| {
        let used = usage.iter().filter(|row| row.project == it.name).fold(0.0, |sum, row| sum + row.gpu_hours);
        let cost = gauge(it.spending.cost, it.spending.max_cost.map(Into::into), show_dollars);
        (
            it.name.clone(),
            [
                html! { b { (it.name) } },
                gauge(it.gpus_held, it.gpu_quota, number),
                hours(used),
                cost,
                text(show_dollars(it.spending.price)),
            ],
        )
    };
    let user =
        |it: &UserView| (it.name.clone(), [html! { b { (it.name) } }, gauge(it.gpus_held, it.gpu_quota, number)]);
    let share = |it: &UsageView| {
        (
            format!("{}/{}", it.project, it.user),
            [
                html! { b { (it.user) } },
                text(&it.project),
                hours(it.gpu_hours),
                hours(it.recent_gpu_hours),
                text(number(it.gpus_held)),
            ],
        )
    };
    let body = html! {
        .heading { h1 { "Usage" } a.button href="/usage.csv" download { "Export CSV" } }
        section #projects { h2 { "Projects" } (table(["Project", "GPUs held, and quota", "GPU-hours", "Cost, and cap", "An hour"], projects.iter().map(project))) }
        section #users {
            h2 { "Users" }
            @if users.is_empty() { (empty("Nobody holds a GPU or has a quota. `berth user set NAME --gpu-quota N` sets one.")) }
            @else { (table(["User", "GPUs held, and quota"], users.iter().map(user))) }
        }
        section #hours {
            h2 { "GPU-hours" }
            @if usage.is_empty() { (empty("No GPU has been used yet. `berth run --gpu 1 -- nvidia-smi` uses one.")) }
            @else {
                (table(["User", "Project", "GPU-hours", "Recent", "GPUs held"], usage.iter().map(share)))
                p.faint { "Fair share goes by the recent hours, in which each counts half as much for each week of its age." }
            }
        }
    };
    viewer.page("/usage", "Usage", body)
}

pub async fn export(viewer: Viewer) -> Shown<Response> {
    let usage: Vec<UsageView> = viewer.api.get("/usage").await?;
    let record = |it: UsageView| {
        [it.project, it.user, it.gpu_hours.to_string(), it.recent_gpu_hours.to_string(), it.gpus_held.to_string()]
    };
    let fields = ["project", "user", "gpu_hours", "recent_gpu_hours", "gpus_held"];
    Ok(csv_file("usage.csv", [csv_rows([fields]), csv_rows(usage.into_iter().map(record))].concat()))
}
