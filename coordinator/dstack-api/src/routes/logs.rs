//! A job's output, a page at a time.

use axum::Json;
use base64::{Engine, prelude::BASE64_STANDARD};
use berth_api_client::run_path;
use berth_protocol::{
    api::{LogQuery, RunView},
    feed::{Frame, Note},
    log::Piece,
    time::Timestamp,
    units::{MIB, show_bytes},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::runs;
use crate::{
    call::{Body, Call},
    error::{Answer, Error, unless_missing},
    ids::{Try, Uuid},
};

const PAGE_BYTES: u64 = 2 * MIB;

#[derive(Deserialize)]
pub struct Poll {
    run_name: String,
    job_submission_id: Uuid,
    start_time: Option<Timestamp>,
    end_time: Option<Timestamp>,
    #[serde(default)]
    descending: bool,
    /// `ATTEMPT.OFFSET`
    next_token: Option<String>,
    limit: Option<usize>,
    #[serde(default)]
    diagnose: bool,
}

fn entry(time: Timestamp, source: &str, bytes: &[u8]) -> Value {
    json!({"timestamp": time, "log_source": source, "message": BASE64_STANDARD.encode(bytes)})
}

fn page(logs: Vec<Value>, next_token: Option<String>) -> Answer {
    Ok(Json(json!({"logs": logs, "next_token": next_token})))
}

/// Stands in for the log of dstack's runner.
fn history(run: &RunView) -> Vec<Value> {
    let changes =
        run.history.iter().map(|event| (event.at, format!("{} {}: {}\n", event.at, event.status, event.message)));
    let warnings = run.warnings.iter().map(|warning| (run.submitted_at, format!("warning: {warning}\n")));
    warnings.chain(changes).map(|(time, line)| entry(time, "stdout", line.as_bytes())).collect()
}

pub async fn poll(call: Call, Body(poll): Body<Poll>) -> Answer {
    let run = runs::find(&call, &poll.run_name).await?;
    let id = poll.job_submission_id;
    let wanted = Try::of(id, run.id).ok_or_else(|| Error::missing("job submission", &id.to_string()))?;
    if poll.descending {
        return Err(Error::unsupported("descending"));
    }
    if poll.diagnose {
        return page(history(&run), None);
    }
    let place = |token: &str| {
        token.split_once('.').and_then(|(attempt, offset)| Some((attempt.parse().ok()?, offset.parse().ok()?)))
    };
    let from = poll
        .next_token
        .as_deref()
        .map(|token| place(token).ok_or_else(|| Error::new("`next_token` is not from a page of this log")))
        .transpose()?;
    let query = LogQuery {
        job: wanted.job,
        attempt: Some(wanted.attempt).filter(|number| *number > 0),
        since: poll.start_time,
        from_attempt: from.map(|(attempt, _)| attempt),
        from_offset: from.map_or(0, |(_, offset)| offset),
        ..LogQuery::default()
    };
    let path = run_path(call.project(), wanted.owner(run.id));
    let mut frames = unless_missing(call.api.feed(&path, &query).await)?;
    // For a retry that has not started, what led to it.
    if frames.is_none() && wanted.attempt > 1 {
        frames = unless_missing(call.api.feed(&path, &LogQuery { attempt: Some(wanted.attempt - 1), ..query }).await)?;
    }
    let Some(mut frames) = frames else { return page(Vec::new(), None) };
    let (mut logs, mut size, mut last) = (Vec::new(), 0, run.submitted_at);
    let hole = |time, bytes, fate| {
        entry(time, "stderr", format!("\n[berth: {} of output {fate}]\n", show_bytes(bytes)).as_bytes())
    };
    loop {
        match frames.next().await? {
            Frame::Output { piece: Piece::Data { time, .. }, .. } if poll.end_time.is_some_and(|end| time > end) => {
                break;
            }
            Frame::Output { attempt, piece: Piece::Data { offset, time, bytes } } => {
                logs.push(entry(time, "stdout", &bytes));
                (size, last) = (size + bytes.len() as u64, time);
                if size >= PAGE_BYTES || logs.len() >= poll.limit.unwrap_or(usize::MAX) {
                    return page(logs, Some(format!("{attempt}.{}", offset + bytes.len() as u64)));
                }
            }
            Frame::Output { piece: Piece::Gap(gap), .. } => logs.push(hole(last, gap.end - gap.start, "was not kept")),
            Frame::Note(Note::Incomplete { missing, .. }) => logs.push(hole(last, missing, "is still on its host")),
            Frame::Note(Note::Done) => break,
            _ => {}
        }
    }
    page(logs, None)
}
