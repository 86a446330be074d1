//! A run's output: the pane that shows it, its feed, its download and its search.

mod finder;

use std::time::{Duration, Instant};

use axum::{
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use berth_api_client::{Feed, Refusal, run_path, with_query};
use berth_protocol::{
    api::{LogQuery, RunView},
    feed::{Frame, Note},
    log::Piece,
    units::{show_bytes, show_count},
};
use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use self::finder::{Finder, Match};
use crate::{
    export::attachment,
    page::{Page, Shown},
    viewer::Viewer,
    widgets::{empty, hidden, run_link, run_url},
};

/// How much the pane fetches when it opens.
const WINDOW_BYTES: u64 = 256 << 10;
const MAX_MATCHES: usize = 200;
const SEARCH_LIMIT: Duration = Duration::from_secs(10);

/// Which output a page is about.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Place {
    pub job: u32,
    pub replica: u32,
    pub attempt: Option<u32>,
    /// With none, its end.
    pub from: Option<u64>,
}

impl Place {
    fn whole(self) -> LogQuery {
        LogQuery { job: self.job, replica: self.replica, attempt: self.attempt, ..LogQuery::default() }
    }
}

fn api_path(viewer: &Viewer, rest: &str) -> String {
    run_path(viewer.name("project"), viewer.name("run")) + rest
}

/// The script fills it. Its key changes with the replica that it shows, so that it then starts anew.
pub fn pane(run: &RunView, place: Place) -> Markup {
    let base = run_url(&run.project, run.id);
    let query = match place.from {
        Some(from_offset) => LogQuery { from_attempt: place.attempt.or(Some(1)), from_offset, ..place.whole() },
        None => LogQuery { tail_bytes: Some(WINDOW_BYTES), follow: true, ..place.whole() },
    };
    let replica = run
        .service
        .as_ref()
        .and_then(|service| service.replicas.get(place.replica as usize))
        .map_or(0, |replica| replica.number);
    html! {
        section #log {
            .heading {
                h2 { "Log" }
                form.inline role="search" action={ (base) "/search" } data-keep {
                    (hidden("job", &place.job.to_string())) (hidden("replica", &place.replica.to_string()))
                    input type="search" name="q" aria-label="Search the whole log" placeholder="Search the whole log" required maxlength="200";
                    button { "Search" }
                }
                @if place.from.is_some() { a.button href={ (with_query(&base, &Place { from: None, attempt: None, ..place })) "#log" } { "Go to the end" } }
                a.button href=(with_query(&format!("{base}/log"), &Place { from: None, ..place })) download { "Download" @if let Some(number) = place.attempt { " attempt " (number) } }
            }
            .terminal data-keep data-key={ "replica-" (replica) } data-feed=(with_query(&format!("{base}/feed"), &query)) data-window=(WINDOW_BYTES) tabindex="0" role="log" aria-live="off" aria-label="Log" {}
        }
    }
}

pub async fn feed(viewer: Viewer) -> Shown<Response> {
    let frames = viewer.api.stream(&api_path(&viewer, "/feed"), &viewer.filters::<LogQuery>()?).await?;
    Ok(([(CONTENT_TYPE, "application/octet-stream")], frames).into_response())
}

pub async fn download(viewer: Viewer) -> Shown<Response> {
    let run: RunView = viewer.api.get(&api_path(&viewer, "")).await?;
    let bytes = viewer.api.stream(&api_path(&viewer, "/logs"), &viewer.filters::<Place>()?.whole()).await?;
    Ok(attachment(&format!("{}.log", run.name), "application/octet-stream", bytes))
}

/// Gives where to go on, if it stopped at a limit.
async fn scan(mut frames: Feed, finder: &mut Finder) -> Result<Option<(u32, u64)>, Refusal> {
    let since = Instant::now();
    loop {
        let frame = frames.next().await?;
        match &frame {
            Frame::Output { attempt, piece: Piece::Data { offset, bytes, .. } } => {
                finder.feed(*attempt, *offset, bytes)
            }
            Frame::Note(Note::Done) => finder.end_line(),
            _ => continue,
        }
        if let Some(surplus) = finder.matches.get(MAX_MATCHES).map(|next| (next.attempt, next.offset)) {
            finder.matches.truncate(MAX_MATCHES);
            return Ok(Some(surplus));
        }
        if frame == Frame::Note(Note::Done) {
            return Ok(None);
        }
        if since.elapsed() > SEARCH_LIMIT {
            return Ok(Some(finder.line_start));
        }
        tokio::task::yield_now().await;
    }
}

pub async fn search(viewer: Viewer) -> Shown {
    let (place, wanted): (Place, _) = (viewer.filters()?, viewer.filter("q").unwrap_or_default());
    let run: RunView = viewer.api.get(&api_path(&viewer, "")).await?;
    let (mut finder, mut rest) = (Finder::new(wanted), None);
    if !wanted.is_empty() {
        let query = LogQuery {
            attempt: None,
            from_attempt: place.attempt,
            from_offset: place.from.unwrap_or(0),
            ..place.whole()
        };
        rest = scan(viewer.api.feed(&api_path(&viewer, ""), &query).await?, &mut finder).await?;
    }
    let link = |found: &Match| {
        with_query(
            &run_url(&run.project, run.id),
            &Place { attempt: Some(found.attempt), from: Some(found.offset), ..place },
        )
    };
    let body = html! {
        h1 { "Search the log of " (run_link(&run)) }
        (viewer.filter_form(html! {
            (hidden("job", &place.job.to_string())) (hidden("replica", &place.replica.to_string())) (viewer.text_filter("Text, in any case", "q", ""))
        }))
        @if finder.matches.is_empty() { (empty("No line that was read has that text.")) } @else {
            p.faint { (show_count(finder.matches.len(), "line")) }
            ol.matches { @for found in &finder.matches {
                li { a href={ (link(found)) "#log" } { "#" (found.attempt) " at " (show_bytes(found.offset)) } samp { (found.text[0]) mark { (found.text[1]) } (found.text[2]) } }
            } }
        }
        @if let Some((attempt, offset)) = rest {
            p { a.button href=(viewer.link(&[("attempt", &attempt.to_string()), ("from", &offset.to_string())])) { "Search on from " (show_bytes(offset)) } }
        }
    };
    viewer.page("/runs", &format!("Search {}", run.name), body).map(|page| Page { is_live: false, ..page })
}
