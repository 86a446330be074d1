//! The routes that stream a run's output.

use std::{io, sync::Arc};

use axum::{
    body::Body,
    extract::State,
    http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    response::{IntoResponse, Response},
};
use berth_core::{Job, Run};
use berth_protocol::{
    account::Role,
    api::{LogQuery, Problem},
    feed::{Frame, Note},
    log::Piece,
    units::show_count,
};
use bytes::Bytes;
use futures_util::{Stream, stream};

use super::{
    access::{Caller, NamedRun},
    error::ApiError,
    input::Query,
    runs::RunPath,
};
use crate::Server;

pub fn job_of(run: &Run, index: u32) -> Result<&Job, ApiError> {
    let missing =
        || format!("{} has no job {index}; it has {}, counted from 0", run.name, show_count(run.jobs.len(), "job"));
    run.jobs.get(index as usize).ok_or_else(|| ApiError::not_found(missing()))
}

/// Of a service, that replica. Of an array or a schedule, `job` means an item, and then becomes that item's first.
pub async fn item_or_self(server: &Server, run: Run, job: &mut u32, replica: u32) -> Result<Run, ApiError> {
    if let Some(id) = run.replica(replica) {
        let missing = || {
            ApiError::not_found(format!("{} has no replica {replica}: {}", run.name, run.view().message))
                .hint(format!("`berth ps -a --of {}` lists them", run.name))
        };
        return server.store.run(id).await?.ok_or_else(missing);
    }
    if replica != 0 {
        return Err(ApiError::not_found(format!("{} is not a service, so its only replica is 0", run.name)));
    }
    let Some(id) = run.item(*job) else { return Ok(run) };
    let missing = ApiError::not_found(if run.items_to_come() == Some(0) && *job == 0 && run.view().attempts == 0 {
        format!("{} has started nothing yet", run.name)
    } else {
        format!("{} has not started an item {job}", run.name)
    })
    .hint(format!("`berth ps -a --of {}` lists its items", run.name));
    *job = 0;
    server.store.run(id).await?.ok_or(missing)
}

pub fn check_attempt(run: &Run, job: u32, attempt: Option<u32>) -> Result<(), ApiError> {
    let made = job_of(run, job)?.attempts.len();
    match attempt.filter(|number| !(1..=made).contains(&(*number as usize))) {
        Some(number) => {
            let message = format!(
                "{} has no attempt {number}; it has had {}, counted from 1",
                run.name,
                show_count(made, "attempt")
            );
            Err(ApiError::not_found(message))
        }
        None => Ok(()),
    }
}

pub fn respond(body: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Response {
    ([(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], Body::from_stream(body))
        .into_response()
}

async fn open(
    server: Arc<Server>,
    caller: &Caller,
    run: Run,
    mut query: LogQuery,
) -> Result<tokio::sync::mpsc::Receiver<Frame>, ApiError> {
    let run = item_or_self(&server, run, &mut query.job, query.replica).await?;
    check_attempt(&run, query.job, query.attempt)?;
    if run.status().is_finished() && !server.store.has_logs(&run).await? {
        let message = format!("the logs of {} have been removed", run.name);
        return Err(ApiError::new(axum::http::StatusCode::GONE, "logs_removed", message)
            .hint("`keep_logs` in server.yml sets how long they are kept"));
    }
    let lapse = caller.lapse(&server, &run.project, Role::Viewer);
    // Once the answer has begun, trouble with the object store could only cut it off.
    let log = job_of(&run, query.job)?.attempts.last().map(|attempt| server.logs.open(attempt.id));
    if let Some(log) = &log {
        log.load().await?;
    }
    Ok(crate::feed::open(server, run, query, async move { (lapse.await, log).0 }))
}

/// Get a run's output, byte for byte
///
/// Gaps are skipped; `feed` marks them. If the end of the output is missing, the response is cut off.
#[utoipa::path(get, operation_id = "get_logs", path = "/api/v1/projects/{project}/runs/{run}/logs", params(RunPath, LogQuery),
    responses((status = OK, content_type = "application/octet-stream"), (status = "default", body = Problem)))]
pub async fn logs(
    State(server): State<Arc<Server>>,
    caller: Caller,
    NamedRun(run): NamedRun,
    Query(query): Query<LogQuery>,
) -> Result<Response, ApiError> {
    let frames = open(server, &caller, run, query).await?;
    Ok(respond(stream::try_unfold(frames, |mut frames| async move {
        loop {
            match frames.recv().await {
                Some(Frame::Output { piece: Piece::Data { bytes, .. }, .. }) => return Ok(Some((bytes, frames))),
                Some(Frame::Note(Note::Done)) => return Ok(None),
                Some(Frame::Note(Note::Incomplete { .. })) | None => return Err(io::ErrorKind::UnexpectedEof.into()),
                Some(_) => {}
            }
        }
    })))
}

/// Get a run's output with its offsets, gaps and changes of state
///
/// Each frame is a tag byte, a big-endian 32-bit length and that many bytes. docs/api.md describes them.
#[utoipa::path(get, operation_id = "get_feed", path = "/api/v1/projects/{project}/runs/{run}/feed", params(RunPath, LogQuery),
    responses((status = OK, content_type = "application/octet-stream"), (status = "default", body = Problem)))]
pub async fn feed(
    State(server): State<Arc<Server>>,
    caller: Caller,
    NamedRun(run): NamedRun,
    Query(query): Query<LogQuery>,
) -> Result<Response, ApiError> {
    let frames = open(server, &caller, run, query).await?;
    Ok(respond(stream::unfold(frames, |mut frames| async move { Some((Ok(frames.recv().await?.encode()), frames)) })))
}
