//! The routes that take uploads in and give outputs back. Both stream, in bounded memory.

use std::{
    io,
    path::{Component, Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use axum::{Json, extract::State, http::StatusCode, response::Response};
use berth_protocol::{
    api::{Hashes, OutputsQuery, Problem},
    time::Timestamp,
    units::show_duration,
    upload::MAX_QUESTION,
};

use super::{
    access::{Member, NamedRun, User},
    error::ApiError,
    input::{Body, Query},
    output::{item_or_self, job_of, respond},
    runs::{Answer, RunPath},
};
use crate::{Server, blocking, outputs};

const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// Shorter than a client's patience. It asks again.
const ARRIVAL_WAIT: Duration = Duration::from_secs(15);

/// Find which blobs the project lacks
///
/// Takes up to 10,000 hashes.
#[utoipa::path(post, operation_id = "find_missing_blobs", path = "/api/v1/projects/{project}/blobs/missing", params(("project" = String, Path)), request_body = Hashes,
    responses((status = OK, body = Hashes), (status = "default", body = Problem)))]
pub async fn missing(
    State(server): State<Arc<Server>>,
    member: Member<User>,
    Body(mut asked): Body<Hashes>,
) -> Answer<Hashes> {
    if asked.hashes.len() > MAX_QUESTION {
        return Err(ApiError::bad_request(format!("one request may ask about {MAX_QUESTION} hashes")));
    }
    let shelf = server.blobs.of(&member.project);
    let sift = move || {
        asked.hashes.retain(|hash| !shelf.has(*hash));
        Ok(asked)
    };
    Ok(Json(blocking(sift).await?))
}

/// Store blobs
///
/// Each is its SHA-256 (32 bytes), its length (8 bytes, big-endian) and its content. Any size is taken while the disk has room.
#[utoipa::path(post, operation_id = "store_blobs", path = "/api/v1/projects/{project}/blobs", params(("project" = String, Path)),
    request_body(content_type = "application/octet-stream"), responses((status = NO_CONTENT), (status = "default", body = Problem)))]
pub async fn store(
    State(server): State<Arc<Server>>,
    member: Member<User>,
    body: axum::body::Body,
) -> Result<StatusCode, ApiError> {
    let (shelf, mut reader) =
        (server.blobs.of(&member.project), berth_link::transfer::Reader::new(body.into_data_stream(), SILENCE_LIMIT));
    // The rest is read even after a failure, or the sender could miss the answer.
    blocking(move || shelf.store(&mut reader).inspect_err(|_| drop(io::copy(&mut reader, &mut io::sink())))).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Get what a run left in `$BERTH_OUTPUT_DIR`, as a tar archive
///
/// Gives 503 with the code `arriving` while its host is still sending it.
#[utoipa::path(get, operation_id = "get_outputs", path = "/api/v1/projects/{project}/runs/{run}/outputs", params(RunPath, OutputsQuery),
    responses((status = OK, content_type = "application/octet-stream"), (status = "default", body = Problem)))]
pub async fn outputs(
    State(server): State<Arc<Server>>,
    NamedRun(run): NamedRun,
    Query(mut query): Query<OutputsQuery>,
) -> Result<Response, ApiError> {
    let run = item_or_self(&server, run, &mut query.job, 0).await?;
    let name = &run.name;
    let chosen = (1..)
        .zip(&job_of(&run, query.job)?.attempts)
        .filter(|(number, _)| query.attempt.is_none_or(|only| only == *number));
    let saved = chosen.filter_map(|(_, attempt)| {
        Some((attempt.id, attempt.host, attempt.outcome.as_ref().filter(|outcome| outcome.has_outputs)?.finished_at))
    });
    let Some((attempt, host, finished_at)) = saved.last() else {
        let hint = if run.status().is_finished() {
            "a job must write them in $BERTH_OUTPUT_DIR"
        } else {
            "they are collected when an attempt ends"
        };
        return Err(ApiError::not_found(format!("{name} has no outputs")).hint(hint));
    };
    let (archive, mut arrivals) = (server.outputs.path(attempt), server.outputs.arrivals.subscribe());
    server.outputs.fetch(attempt).await?;
    if !archive.exists() && Timestamp::now().since(finished_at) > server.outputs.keep {
        let keep = show_duration(server.outputs.keep);
        return Err(ApiError::not_found(format!("the outputs of {name} were removed after {keep}"))
            .hint("`keep_outputs` in server.yml sets that time"));
    }
    if !archive.exists() && !server.engine.ask(move |cluster| cluster.has_host(host)).await? {
        return Err(ApiError::not_found(format!(
            "the outputs of {name} are lost: its host was removed before it had sent them"
        )));
    }
    if tokio::time::timeout(ARRIVAL_WAIT, arrivals.wait_for(|()| archive.exists())).await.is_err() {
        let error = ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "arriving",
            format!("the outputs of {name} are still on their way from its host"),
        );
        return Err(error.hint("if that lasts, check the host and the coordinator's disk"));
    }
    let wanted: PathBuf = Path::new(&query.path).components().filter(|part| *part != Component::CurDir).collect();
    let look = (archive.clone(), wanted.clone());
    if !blocking(move || outputs::has_entry(&look.0, &look.1)).await? {
        return Err(ApiError::not_found(format!("the outputs of {name} have no {wanted:?}"))
            .hint(format!("`berth cp {name}: FOLDER` fetches them all")));
    }
    let mut chunks = berth_link::transfer::chunks(move |sink| outputs::select(&archive, &wanted, sink));
    Ok(respond(futures_util::stream::poll_fn(move |context| chunks.poll_recv(context))))
}
