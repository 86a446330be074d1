//! Who did what, and each change of state.

use berth_protocol::{
    event::{Entry, EventQuery, Topic},
    overview::DEFAULT_PAGE,
};
use maud::{Markup, html};

use crate::{
    page::Shown,
    viewer::Viewer,
    widgets::{empty, host_link, moment, or_dash, pager, plain_choice, prose, run_url, table, text},
};

const TOPICS: [&str; 10] =
    ["run", "host", "fleet", "backend", "gateway", "volume", "secret", "user", "project", "server"];

/// `events` are oldest first, and are shown newest first.
pub fn list(events: &[Entry]) -> Markup {
    let row = |event: &Entry| {
        let name = match (event.run, &event.project) {
            (Some(run), Some(project)) => html! { a.name href=(run_url(project, run)) { (event.name) } },
            _ if event.topic == Topic::Host => host_link(&event.name),
            _ => html! { b { (event.name) } },
        };
        let subject = html! { span.faint { (event.topic.to_string()) " " } (name) };
        (
            event.sequence.to_string(),
            [
                subject,
                text(&event.action),
                moment(event.at),
                or_dash(event.user.as_ref()),
                or_dash(event.project.as_ref()),
                prose(&event.message),
            ],
        )
    };
    table(["Of", "What", "When", "By", "Project", "Details"], events.iter().rev().map(row))
}

pub async fn show(viewer: Viewer) -> Shown {
    let query = EventQuery { limit: Some(DEFAULT_PAGE + 1), wait: 0, ..viewer.filters()? };
    let mut events: Vec<Entry> = viewer.api.query("/events", &query).await?;
    let has_more = events.len() > DEFAULT_PAGE as usize;
    if has_more {
        events.remove(if query.after.is_some() { events.len() - 1 } else { 0 });
    }
    let (has_newer, has_older) =
        if query.after.is_some() { (has_more, true) } else { (query.before.is_some(), has_more) };
    let newer = events
        .last()
        .filter(|_| has_newer)
        .map(|last| viewer.link(&[("after", &last.sequence.to_string()), ("before", "")]));
    let older = events
        .first()
        .filter(|_| has_older)
        .map(|first| viewer.link(&[("before", &first.sequence.to_string()), ("after", "")]));
    let body = html! {
        h1 { "Events" }
        (viewer.filter_form(html! {
            (viewer.choice_filter("Type", "type", "any", TOPICS.map(plain_choice)))
            (viewer.text_filter("Name", "name", "the whole of it"))
            (viewer.text_filter("By", "user", "anyone"))
            (viewer.project_filter())
        }))
        @if events.is_empty() { (empty("No event matches. Each run makes some: try `berth run -- true`.")) } @else { (list(&events)) }
        (pager(newer, older, None))
    };
    viewer.page("/events", "Events", body)
}
