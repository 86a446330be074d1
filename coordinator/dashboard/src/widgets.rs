//! The small parts that pages share. Every state has a word and a sign as well as a colour.

use std::fmt::Display;

use berth_api_client::segment;
use berth_protocol::{
    api::{HostStatus, ItemCounts, RunView, Status},
    offer::show_dollars,
    time::Timestamp,
    units::{mib_of_gb, show_duration, show_mib},
};
use maud::{Markup, html};

use crate::viewer::Viewer;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Good,
    Active,
    Waiting,
    Warning,
    Bad,
    Neutral,
}

impl Tone {
    pub fn of(status: Status) -> Self {
        match status {
            Status::Queued | Status::Starting | Status::Stopping => Self::Waiting,
            Status::Running => Self::Active,
            Status::Unreachable => Self::Warning,
            Status::Succeeded => Self::Good,
            Status::Failed => Self::Bad,
            Status::Stopped => Self::Neutral,
        }
    }

    pub fn class(self) -> &'static str {
        ["good", "active", "waiting", "warning", "bad", "neutral"][self as usize]
    }

    pub fn badge(self, word: impl Display) -> Markup {
        html! { span class={ "badge " (self.class()) } { span aria-hidden="true" { (["✓", "▸", "◌", "!", "✕", "■"][self as usize]) } (word.to_string()) } }
    }
}

pub fn status(status: Status) -> Markup {
    Tone::of(status).badge(status)
}

pub fn host_status(status: HostStatus) -> Markup {
    let tone = match status {
        HostStatus::Ready => Tone::Good,
        HostStatus::Provisioning | HostStatus::Terminating => Tone::Waiting,
        HostStatus::Draining => Tone::Warning,
        HostStatus::Blocked | HostStatus::Unreachable => Tone::Bad,
    };
    tone.badge(status)
}

pub fn text(value: impl Display) -> Markup {
    html! { (value.to_string()) }
}

pub fn dash() -> Markup {
    html! { span.faint.none { "–" } }
}

pub fn or_dash(value: Option<impl Display>) -> Markup {
    value.map_or_else(dash, text)
}

/// One of Berth's messages, in which backticks mark commands and keys.
pub fn prose(message: &str) -> Markup {
    html! { @for (place, part) in message.split('`').enumerate() { @if place % 2 == 1 { code { (part) } } @else { (part) } } }
}

/// With at most one decimal.
pub fn number(value: f64) -> String {
    let text = format!("{:.1}", value + 0.0);
    text.strip_suffix(".0").unwrap_or(&text).into()
}

pub fn show_memory(mib: f64) -> String {
    show_mib(mib_of_gb(mib / 1024.0))
}

pub fn cost(dollars: f64) -> Markup {
    or_dash((dollars > 0.0).then(|| show_dollars(dollars)))
}

pub fn ago(time: Timestamp) -> Markup {
    html! { time datetime=(time.to_string()) { (show_duration(Timestamp::now().since(time))) " ago" } }
}

/// The script turns it into the browser's own time.
pub fn moment(time: Timestamp) -> Markup {
    let exact = time.to_string();
    html! { time.local datetime=(exact) { (format!("{exact:.19} UTC").replacen('T', " ", 1)) } }
}

pub fn run_url(project: &str, run: impl Display) -> String {
    format!("/runs/{}/{}", segment(project), segment(&run.to_string()))
}

pub fn run_link(run: &RunView) -> Markup {
    html! { a.name href=(run_url(&run.project, run.id)) { (run.name) } }
}

pub fn host_url(name: &str) -> String {
    format!("/hosts/{}", segment(name))
}

pub fn host_link(name: &str) -> Markup {
    html! { a.name href=(host_url(name)) { (name) } }
}

pub fn empty(message: &str) -> Markup {
    html! { p.empty { (prose(message)) } }
}

pub fn hidden(name: &str, value: &str) -> Markup {
    html! { input type="hidden" name=(name) value=(value); }
}

/// A button that asks first. `form` has the fields and the buttons that act.
pub fn confirm(label: &str, action: &str, question: &str, form: Markup) -> Markup {
    html! {
        details.confirm data-key=(label) {
            summary { (label) }
            form method="post" action=(action) { p { (prose(question)) } (form) }
        }
    }
}

pub fn facts<'a>(all: impl IntoIterator<Item = (&'a str, Option<Markup>)>) -> Markup {
    html! { dl.facts { @for (label, value) in all { @if let Some(value) = value { div { dt { (label) } dd { (value) } } } } } }
}

/// How much of a limit is used.
pub fn gauge(used: f64, limit: Option<f64>, show: fn(f64) -> String) -> Markup {
    html! {
        @if let Some(limit) = limit {
            span.gauge { progress.full[used >= limit] value=(used) max=(limit.max(f64::from(f32::EPSILON))) aria-hidden="true" {} (show(used)) " of " (show(limit)) }
        } @else {
            (show(used)) span.faint { ", no limit" }
        }
    }
}

pub fn item_progress(counts: ItemCounts) -> Markup {
    let parts = [
        (Status::Succeeded, counts.succeeded),
        (Status::Failed, counts.failed),
        (Status::Stopped, counts.stopped),
        (Status::Running, counts.running),
        (Status::Queued, counts.queued),
    ];
    let before = |place: usize| parts[..place].iter().map(|(_, count)| u64::from(*count)).sum::<u64>();
    html! {
        span.gauge {
            svg.parts viewBox={ "0 0 " (before(5).max(1)) " 1" } preserveAspectRatio="none" aria-hidden="true" {
                @for (place, (status, count)) in parts.iter().enumerate() { rect class=(Tone::of(*status).class()) x=(before(place)) width=(count) height="1" {} }
            }
            (before(3)) " of " (before(5)) " done"
        }
    }
}

/// Each row has a key, by which it keeps its focus when rows come and go. A narrow screen shows it as a card.
pub fn table<const N: usize>(labels: [&str; N], rows: impl IntoIterator<Item = (String, [Markup; N])>) -> Markup {
    table_with(labels, |label| html! { th scope="col" { (label) } }, rows)
}

pub fn table_with<const N: usize>(
    labels: [&str; N],
    head: impl Fn(&str) -> Markup,
    rows: impl IntoIterator<Item = (String, [Markup; N])>,
) -> Markup {
    html! {
        .table { table {
            thead { tr { @for label in labels { (head(label)) } } }
            tbody { @for (key, cells) in rows {
                tr data-key=(key) { @for (label, cell) in labels.iter().zip(cells) { td data-label=(label) { (cell) } } }
            } }
        } }
    }
}

pub fn pager(previous: Option<String>, next: Option<String>, place: Option<String>) -> Markup {
    html! {
        @if previous.is_some() || next.is_some() {
            nav.pager aria-label="Pages" {
                @if let Some(url) = previous { a.button data-key="previous" rel="prev" href=(url) { "← Previous" } }
                @if let Some(place) = place { span.faint { (place) } }
                @if let Some(url) = next { a.button data-key="next" rel="next" href=(url) { "Next →" } }
            }
        }
    }
}

/// Fields that show the URL's filters, in a form that is left alone when the page is brought up to date.
impl Viewer {
    pub fn filter_form(&self, fields: Markup) -> Markup {
        html! { form.filters #filters role="search" data-keep { (fields) button { "Apply" } } }
    }

    pub fn text_filter(&self, label: &str, key: &str, example: &str) -> Markup {
        html! { label { (label) input type="search" name=(key) value=[self.filter(key)] placeholder=(example) maxlength="200"; } }
    }

    /// The choices are values with their labels. One from the URL that is not among them is kept.
    pub fn choice_filter(
        &self,
        label: &str,
        key: &str,
        unset: &str,
        choices: impl IntoIterator<Item = (String, String)>,
    ) -> Markup {
        let (chosen, mut choices) = (self.filter(key), choices.into_iter().collect::<Vec<_>>());
        choices.extend(chosen.filter(|chosen| choices.iter().all(|(value, _)| value != chosen)).map(plain_choice));
        html! {
            label { (label) select name=(key) {
                option value="" { (unset) }
                @for (value, label) in choices { option value=(value) selected[chosen == Some(&value)] { (label) } }
            } }
        }
    }

    pub fn project_filter(&self) -> Markup {
        self.choice_filter("Project", "project", "all", self.info.roles.keys().map(plain_choice))
    }
}

pub fn plain_choice(value: impl Display) -> (String, String) {
    (value.to_string(), value.to_string())
}
