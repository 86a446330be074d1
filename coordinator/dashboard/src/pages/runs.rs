//! The list of runs, and the same as CSV.

use axum::{body::Body, response::Response};
use berth_protocol::{
    api::{MAX_PAGE, RunView, Status},
    overview::{FoundRuns, RunSearch},
    spec::RunType,
    time::Timestamp,
    units::show_duration,
};
use futures_util::{StreamExt, stream};
use maud::{Markup, html};

use crate::{
    export::{csv_file, csv_rows},
    page::Shown,
    viewer::Viewer,
    widgets::{
        ago, cost, empty, item_progress, or_dash, pager, plain_choice, prose, run_link, status, table_with, text,
    },
};

const COLUMNS: [&str; 8] = ["Name", "Status", "User", "Project", "Submitted", "Duration", "Cost", "Details"];
const SORTS: [&str; 6] = ["submitted", "name", "status", "user", "duration", "cost"];
const FIELDS: [&str; 13] = [
    "id",
    "name",
    "type",
    "project",
    "user",
    "status",
    "exit_code",
    "reason",
    "submitted_at",
    "started_at",
    "finished_at",
    "cost",
    "message",
];

fn row(run: &RunView, now: Timestamp) -> (String, [Markup; 8]) {
    let kind = match run.kind {
        RunType::Service => Some("service".into()),
        RunType::DevEnvironment => Some("dev environment".into()),
        RunType::Task => (run.jobs.len() > 1).then(|| format!("{} nodes", run.jobs.len())),
    };
    let cells = [
        html! { (run_link(run)) @if let Some(kind) = kind { " " span.tag { (kind) } } },
        status(run.status),
        text(&run.user),
        text(&run.project),
        ago(run.submitted_at),
        or_dash(run.duration(now).map(show_duration)),
        cost(run.cost),
        html! { @if let Some(counts) = run.items { (item_progress(counts)) } .faint { (prose(&run.message)) } },
    ];
    (run.id.to_string(), cells)
}

pub async fn show(viewer: Viewer) -> Shown {
    let (search, now): (RunSearch, _) = (RunSearch { limit: None, ..viewer.filters()? }, Timestamp::now());
    let found: FoundRuns = viewer.api.query("/cluster/runs", &search).await?;
    let head = |label: &str| {
        let key = label.to_lowercase();
        let is_current = viewer.filter("sort").unwrap_or(SORTS[0]) == key;
        let is_ascending = if is_current { !search.ascending } else { SORTS[1..4].contains(&key.as_str()) };
        let link = viewer.link(&[
            ("sort", &key),
            ("ascending", if is_ascending { "true" } else { "" }),
            ("after", ""),
            ("before", ""),
        ]);
        html! {
            th scope="col" aria-sort=[is_current.then_some(if search.ascending { "ascending" } else { "descending" })] {
                @if SORTS.contains(&key.as_str()) { a href=(link) { (label) } } @else { (label) }
            }
        }
    };
    let unfinished =
        Status::ALL.iter().filter(|status| !status.is_finished()).map(Status::to_string).collect::<Vec<_>>().join(",");
    let is_filtered =
        ["status", "user", "project", "search", "after", "before"].iter().any(|key| viewer.filter(key).is_some());
    let (previous, next) = (
        found.previous.map(|cursor| viewer.link(&[("before", &cursor), ("after", "")])),
        found.next.map(|cursor| viewer.link(&[("after", &cursor), ("before", "")])),
    );
    let body = html! {
        .heading { h1 { "Runs" } a.button href=(viewer.link_to("/runs.csv", &[("after", ""), ("before", "")])) download { "Export CSV" } }
        (viewer.filter_form(html! {
            (viewer.text_filter("Search", "search", "part of a name"))
            (viewer.choice_filter("Status", "status", "any", [(unfinished, "unfinished".into())].into_iter().chain(Status::ALL.map(plain_choice))))
            (viewer.text_filter("User", "user", "anyone"))
            (viewer.project_filter())
            (viewer.choice_filter("Sort by", "sort", SORTS[0], SORTS[1..].iter().map(plain_choice)))
            (viewer.choice_filter("Order", "ascending", "descending", [("true".into(), "ascending".into())]))
        }))
        @if !found.runs.is_empty() {
            (table_with(COLUMNS, head, found.runs.iter().map(|run| row(run, now))))
        } @else if is_filtered {
            p.empty { "No run matches. " a href="/runs" { "Show all" } }
        } @else {
            (empty("No run yet. `berth run -- nvidia-smi` or `berth apply -f FILE` submits one."))
        }
        (pager(previous, next, None))
    };
    viewer.page("/runs", "Runs", body)
}

fn record(run: &RunView) -> [String; 13] {
    fn given(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }
    [
        run.id.to_string(),
        run.name.clone(),
        given(serde_json::json!(run.kind).as_str()),
        run.project.clone(),
        run.user.clone(),
        run.status.to_string(),
        given(run.exit_code),
        given(run.reason),
        run.submitted_at.to_string(),
        given(run.started_at),
        given(run.finished_at),
        format!("{:.4}", run.cost),
        run.message.clone(),
    ]
}

/// All that match, a page at a time. If a later page fails, the download is cut off.
pub async fn export(viewer: Viewer) -> Shown<Response> {
    let search = RunSearch { limit: Some(MAX_PAGE), before: None, ..viewer.filters()? };
    let first: FoundRuns = viewer.api.query("/cluster/runs", &search).await?;
    let start = [csv_rows([FIELDS]), csv_rows(first.runs.iter().map(record))].concat();
    let rest = stream::try_unfold(first.next, move |after| {
        let (api, search) = (viewer.api.clone(), RunSearch { after, ..search.clone() });
        async move {
            if search.after.is_none() {
                return Ok::<_, String>(None);
            }
            let page: FoundRuns =
                api.query("/cluster/runs", &search).await.map_err(|refusal| refusal.problem.message)?;
            Ok(Some((csv_rows(page.runs.iter().map(record)), page.next)))
        }
    });
    Ok(csv_file("runs.csv", Body::from_stream(stream::iter([Ok(start)]).chain(rest))))
}
