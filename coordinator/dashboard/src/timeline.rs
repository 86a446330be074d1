//! What has happened to a run: its attempts as bars, and its changes of state.

use berth_protocol::{
    api::{AttemptView, RunView},
    attempt::Reason,
    time::Timestamp,
    units::show_duration,
};
use maud::{Markup, html};

use crate::widgets::{Tone, host_link, moment, prose, status, table, text};

/// A gang of a thousand can have had as many tries.
const MAX_BARS: usize = 64;

fn outcome(attempt: &AttemptView) -> (Tone, String) {
    match (attempt.reason, attempt.exit_code) {
        (None, _) if attempt.started_at.is_some() => (Tone::Active, "running".into()),
        (None, _) => (Tone::Waiting, "starting".into()),
        (Some(Reason::Exited), Some(code)) => (if code == 0 { Tone::Good } else { Tone::Bad }, format!("exit {code}")),
        (Some(reason @ (Reason::StoppedByUser | Reason::PeerEnded | Reason::Retired)), _) => {
            (Tone::Neutral, reason.to_string())
        }
        (Some(reason @ (Reason::Preempted | Reason::Interrupted)), _) => (Tone::Warning, reason.to_string()),
        (Some(reason), _) => (Tone::Bad, reason.to_string()),
    }
}

pub fn attempts(run: &RunView, now: Timestamp) -> Markup {
    let end = run.finished_at.unwrap_or(now);
    let place = |time: Timestamp| {
        (time.since(run.submitted_at).as_secs_f64() / end.since(run.submitted_at).as_secs_f64().max(0.001) * 100.0)
            .min(99.0)
    };
    let mut all: Vec<_> = run
        .jobs
        .iter()
        .flat_map(|job| job.attempts.iter().enumerate().map(move |(place, attempt)| (job, place, attempt)))
        .collect();
    all.sort_by_key(|(job, place, _)| (*place, job.index));
    let left_out = all.len().saturating_sub(MAX_BARS);
    let rows = all[left_out..].iter().map(|(job, index, attempt)| {
        let ((tone, word), to) = (outcome(attempt), attempt.finished_at.unwrap_or(end));
        let from = attempt.started_at.unwrap_or(to);
        let before = index.checked_sub(1).map(|before| &job.attempts[before].host);
        let cells = [
            html! { "#" (attempt.number) @if run.jobs.len() > 1 { span.faint { " job " (job.index) } } },
            html! { (host_link(&attempt.host)) @if let Some(before) = before { .faint { @if *before == attempt.host { "retry" } @else { "failover from " (before) } } } },
            html! { svg.span viewBox="0 0 100 1" preserveAspectRatio="none" aria-hidden="true" {
                rect class=(tone.class()) x=(format!("{:.1}", place(from))) width=(format!("{:.1}", (place(to) - place(from)).max(0.0) + 1.0)) height="1" {}
            } },
            text(show_duration(to.since(from))),
            html! { (tone.badge(word)) @if let Some(message) = attempt.message.as_ref().filter(|_| attempt.reason != Some(Reason::Exited)) { .faint { (prose(message)) } } },
        ];
        (attempt.id.to_string(), cells)
    });
    html! {
        @if left_out > 0 { p.faint { "The first " (left_out) " attempts are left out; " code { "berth get" } " has them all." } }
        @if !all.is_empty() { (table(["Attempt", "Host", "When", "Ran for", "Outcome"], rows)) }
    }
}

pub fn history(run: &RunView) -> Markup {
    html! {
        ol.history { @for event in &run.history {
            li { (moment(event.at)) span { (status(event.status)) } span { @if let Some(user) = &event.user { b { (user) } " " } (prose(&event.message)) } }
        } }
    }
}
