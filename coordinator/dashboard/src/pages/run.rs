//! One run, and what can be done to it.

mod charts;
mod items;

use std::convert::identity;

use axum::response::Redirect;
use berth_api_client::run_path;
use berth_protocol::{
    account::Role,
    api::{Explanation, RerunRequest, RunView, Status, StopRequest},
    join::new_secret,
    offer::show_dollars,
    time::Timestamp,
    units::show_duration,
};
use maud::{Markup, html};

use super::services;
use crate::{
    log::{self, Place},
    page::Shown,
    timeline,
    viewer::{Deed, Viewer},
    widgets::{Tone, confirm, facts, hidden, moment, prose, run_url, status, table, text},
};

const MAX_TABS: usize = 16;

fn actions(viewer: &Viewer, run: &RunView) -> Markup {
    let (url, is_user) = (run_url(&run.project, run.id), viewer.is_at_least(Role::User, &run.project));
    let may_stop = viewer.is_at_least(Role::Manager, &run.project) || run.user == viewer.info.user;
    let is_replica = run.service.is_none() && run.kind == berth_protocol::spec::RunType::Service;
    let rerun = if run.items.is_some() {
        "Submit again the items that did not succeed?"
    } else {
        "Submit it again, as a new run of yours?"
    };
    html! {
        @if !is_user { span.faint { "A viewer cannot stop or rerun it." } }
        @else if run.status.is_finished() {
            @if !is_replica { (confirm("Rerun", &format!("{url}/rerun"), rerun, html! { (hidden("once", &new_secret().0)) button.primary { "Submit" } })) }
        } @else if may_stop {
            (confirm("Stop", &format!("{url}/stop"), &format!("Stop {}? It gets its stop signal and its grace period.", run.name), html! {
                button.danger { "Stop it" } " " button name="abort" value="true" { "Kill it at once" }
            }))
        } @else { span.faint { "Only " (run.user) " and managers can stop it." } }
    }
}

fn explanation(run: &RunView, why: &Explanation) -> Markup {
    let verdicts = why.hosts.iter().map(|it| (it.host.clone(), [text(&it.host), prose(&it.verdict)]));
    html! {
        div #why class={ "notice " (Tone::of(run.status).class()) } {
            p { @if run.status == Status::Failed { b { "Cause: " } } (prose(&why.message)) }
            @if let Some(position) = why.position {
                p { "It is number " (position) " in the queue" @if let Some(start) = why.expected_start { ", and starts by " (moment(start)) } "." }
            }
            @if !why.last_lines.is_empty() { pre { (why.last_lines.join("\n")) } }
            @if let Some(hint) = &why.hint { p.faint { (prose(hint)) } }
            @if !why.hosts.is_empty() { details { summary { "Why each host was passed over" } (table(["Host", "Why"], verdicts)) } }
        }
        @for warning in &run.warnings { p.notice.warning { b { "Warning: " } (prose(warning)) } }
    }
}

fn summary(run: &RunView, now: Timestamp) -> Markup {
    let rate = (run.price > 0.0).then(|| format!(", and {} an hour", show_dollars(run.price)));
    let parent = run
        .parent
        .zip(run.name.split_once('['))
        .map(|(id, (name, _))| html! { a href=(run_url(&run.project, id)) { (name) } });
    facts([
        ("Part of", parent),
        ("User", Some(text(&run.user))),
        ("Project", Some(text(&run.project))),
        (
            "Resources",
            Some(text(run.spec.as_ref().map_or_else(|| run.resources.to_string(), |spec| spec.show_resources()))),
        ),
        ("Priority", Some(text(run.priority))),
        ("Submitted", Some(moment(run.submitted_at))),
        ("Duration", run.duration(now).map(show_duration).map(text)),
        ("Exit code", run.exit_code.map(text)),
        ("Cost", Some(text(show_dollars(run.cost) + &rate.unwrap_or_default()))),
    ])
}

/// Links that choose one of so many jobs, replicas or attempts, which count from `first`.
fn chooser(
    viewer: &Viewer,
    key: &str,
    first: usize,
    count: usize,
    chosen: Option<u32>,
    label: &dyn Fn(usize) -> usize,
) -> Markup {
    let (chosen, mut resets) = (chosen.map(|number| number as usize), vec![("from", ""), ("attempt", "")]);
    resets.retain(|(other, _)| *other != key);
    let link = |value: &str| viewer.link(&[&resets[..], &[(key, value)]].concat());
    let start = chosen
        .unwrap_or(first + count)
        .saturating_sub(MAX_TABS / 2)
        .min((first + count).saturating_sub(MAX_TABS))
        .max(first);
    html! {
        @if count > 1 {
            nav.tabs aria-label=(key) {
                span.faint { (key) }
                @if key == "attempt" { a href=(link("")) aria-current=[chosen.is_none().then_some("true")] { "all" } }
                @for number in (start..first + count).take(MAX_TABS) {
                    a href=(link(&number.to_string())) aria-current=[(chosen == Some(number)).then_some("true")] { (label(number)) }
                }
            }
        }
    }
}

pub async fn show(viewer: Viewer) -> Shown {
    let (mut place, now): (Place, _) = (viewer.filters()?, Timestamp::now());
    let run: RunView = viewer.api.get(&run_path(viewer.name("project"), viewer.name("run"))).await?;
    let why: Explanation = viewer.api.get(&(run_path(&run.project, run.id) + "/why")).await?;
    if let Some(failed) = run.failed_job.filter(|_| viewer.filter("job").is_none() && run.status == Status::Failed) {
        place.job = failed.try_into().unwrap_or(0);
    }
    let attempts = run.jobs.get(place.job as usize).map_or(0, |job| job.attempts.len());
    let replicas = run.service.as_ref().map_or(&[][..], |service| &service.replicas);
    let has_log = run.items.is_none() && (run.service.is_none() || run.attempts > 0);
    let body = html! {
        .heading { h1 { (run.name) " " (status(run.status)) } (actions(&viewer, &run)) }
        (explanation(&run, &why))
        (summary(&run, now))
        @if run.service.is_some() && !run.status.is_finished() { section #service { h2 { "Service" } (services::of_run(&viewer, &run).await?) } }
        @if run.items.is_some() || run.service.is_some() && run.attempts > 0 { (items::list(&viewer, &run, now).await?) }
        .choosers #choosers {
            (chooser(&viewer, "job", 0, run.jobs.len(), Some(place.job), &identity))
            (chooser(&viewer, "replica", 0, replicas.len(), Some(place.replica), &|place| replicas[place].number as usize))
            (chooser(&viewer, "attempt", 1, attempts, place.attempt, &identity))
        }
        @if has_log { (log::pane(&run, place)) }
        @if attempts > 0 { (charts::of_job(&viewer, &run, place).await?) }
        section #timeline { h2 { "Timeline" } (timeline::attempts(&run, now)) (timeline::history(&run)) }
        @if let Some(spec) = &run.spec { section #file { h2 { "File" } pre tabindex="0" { (berth_config::file_of(spec)) } } }
    };
    viewer.page("/runs", &format!("{} ({})", run.name, run.status), body)
}

async fn act(viewer: &Viewer, verb: &str, request: &(impl serde::Serialize + Sync)) -> Shown<Redirect> {
    let run: RunView =
        viewer.api.post(&format!("{}/{verb}", run_path(viewer.name("project"), viewer.name("run"))), request).await?;
    Ok(Redirect::to(&run_url(&run.project, run.id)))
}

pub async fn stop(Deed(viewer, form): Deed) -> Shown<Redirect> {
    act(&viewer, "stop", &StopRequest { abort: form.field("abort") == "true", items: None }).await
}

pub async fn rerun(Deed(viewer, form): Deed) -> Shown<Redirect> {
    let key = Some(form.field("once").to_owned()).filter(|key| !key.is_empty());
    act(&viewer, "rerun", &RerunRequest { key, ..RerunRequest::default() }).await
}
