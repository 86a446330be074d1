//! The items of an array or a schedule, and all the replicas of a service.

use berth_api_client::segment;
use berth_protocol::{
    api::{ListQuery, RunPage, RunView, Status},
    overview::DEFAULT_PAGE,
    time::Timestamp,
    units::show_duration,
};
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    page::Shown,
    viewer::Viewer,
    widgets::{empty, item_progress, or_dash, pager, prose, run_link, status, table},
};

#[derive(Deserialize)]
struct Filters {
    status: Option<Status>,
    before: Option<i64>,
}

pub async fn list(viewer: &Viewer, run: &RunView, now: Timestamp) -> Shown<Markup> {
    let Filters { status: only, before } = viewer.filters()?;
    let query = ListQuery { all: true, limit: Some(DEFAULT_PAGE), of: Some(run.id), status: only, before };
    let page: RunPage = viewer.api.query(&format!("/projects/{}/runs", segment(&run.project)), &query).await?;
    let row = |item: &RunView| {
        (
            item.id.to_string(),
            [run_link(item), status(item.status), or_dash(item.duration(now).map(show_duration)), prose(&item.message)],
        )
    };
    Ok(html! {
        section #items {
            .heading {
                h2 { @if run.items.is_some() { "Items" } @else { "All replicas so far" } }
                @if let Some(counts) = run.items.filter(|_| !page.runs.is_empty()) { (item_progress(counts)) }
                nav.tabs aria-label="Status" { @for choice in [None, Some(Status::Running), Some(Status::Failed), Some(Status::Succeeded)] {
                    @let word = choice.map(|status| status.to_string());
                    a href=(viewer.link(&[("status", word.as_deref().unwrap_or_default()), ("before", "")])) aria-current=[(choice == only).then_some("true")] { (word.as_deref().unwrap_or("all")) }
                } }
            }
            @if page.runs.is_empty() { (empty("None so far. An item is listed from when it is next in the queue.")) }
            @else { (table(["Name", "Status", "Duration", "Details"], page.runs.iter().map(row))) }
            (pager(before.map(|_| viewer.link(&[("before", "")])), page.next.map(|next| viewer.link(&[("before", &next.to_string())])), None))
        }
    })
}
