//! The route that lets a client into a running job: a link of its own, whose streams are passed on to the job's host.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use axum::{
    extract::{Request as HttpRequest, State},
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use berth_link::{Event, Link, Role, Sender, Stream};
use berth_protocol::{
    api::Problem,
    id::{AttemptId, RunId},
    message::{Down, Purpose},
    time::Timestamp,
    visit::{Request, VisitQuery, Welcome},
};
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;

use super::{
    access::OwnRun,
    error::ApiError,
    input::Query,
    output::{item_or_self, job_of},
    runs::{RunPath, stored},
};
use crate::Server;

/// For a job to start, or its host to link.
const WAIT_LIMIT: Duration = Duration::from_secs(15);
const MAX_STREAMS: usize = 512;
/// An upgraded connection no longer counts among those of HTTP.
static LINKS: Semaphore = Semaphore::const_new(4096);

struct Target {
    run: RunId,
    /// As the history names it.
    job: String,
    attempt: AttemptId,
    host: Sender<Down>,
}

/// Enter a running job
///
/// A WebSocket, for the run's user or an admin. docs/api.md describes its messages.
#[utoipa::path(get, operation_id = "visit_run", path = "/api/v1/projects/{project}/runs/{run}/link", params(RunPath, VisitQuery),
    responses((status = SWITCHING_PROTOCOLS), (status = "default", body = Problem)))]
pub async fn link(
    State(server): State<Arc<Server>>,
    OwnRun { run, member }: OwnRun,
    Query(mut query): Query<VisitQuery>,
    mut request: HttpRequest,
) -> Result<Response, ApiError> {
    let key = request.headers().get(header::SEC_WEBSOCKET_KEY).map(HeaderValue::as_bytes);
    let proof = berth_link::derive_accept_key(key.ok_or_else(|| ApiError::bad_request("this route is a WebSocket"))?);
    let run = item_or_self(&server, run, &mut query.job, query.replica).await?;
    let target = await_job(&server, run.id, query.job).await?;
    let slot = LINKS.try_acquire().map_err(|_| {
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too_many_links", "too many clients are inside jobs")
            .hint("try again later")
    })?;
    let least = if run.user == member.user {
        berth_protocol::account::Role::User
    } else {
        berth_protocol::account::Role::Admin
    };
    let (lapse, seat) = (member.lapse(&server, &run.project, least), member.seat(&server)?);
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        if let Ok(socket) = upgrade.await
            && let Ok(link) = Link::upgraded(TokioIo::new(socket), Role::Server).await
        {
            let sender = link.sender();
            tokio::select! {
                () = serve(&server, link, &target, &member.user) => {}
                () = lapse => sender.close(),
            }
        }
        drop((slot, seat));
    });
    let headers = [
        (header::CONNECTION, "upgrade".into()),
        (header::UPGRADE, "websocket".into()),
        (header::SEC_WEBSOCKET_ACCEPT, proof),
    ];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

async fn await_job(server: &Server, id: RunId, index: u32) -> Result<Target, ApiError> {
    let (mut news, deadline) = (server.engine.revision(), tokio::time::Instant::now() + WAIT_LIMIT);
    let mut own_news = server.engine.watch_run(id);
    loop {
        let run = stored(server, id).await?;
        let job = if run.jobs.len() > 1 { format!("job {index}") } else { "it".into() };
        let refusal = |code, text: &str| {
            let name = if run.jobs.len() > 1 { format!("{job} of {}", run.name) } else { run.name.clone() };
            ApiError::new(StatusCode::CONFLICT, code, format!("{name} {text}: {}", run.view().message))
        };
        let attempt = job_of(&run, index)?.attempts.last();
        let has_ended = attempt.is_some_and(|attempt| attempt.outcome.is_some());
        if run.status().is_finished() || has_ended && run.live().next().is_some() {
            return Err(refusal("ended", "has ended").hint("`berth logs` and `berth cp` give what it left"));
        }
        let (failure, changes) = match attempt.filter(|attempt| attempt.started_at.is_some() && !has_ended) {
            Some(attempt) => match server.engine.link_to(attempt.host).await? {
                Some(host) => return Ok(Target { run: id, job, attempt: attempt.id, host }),
                None => (
                    refusal("host_unreachable", "cannot be reached")
                        .hint("try again when `berth fleet` shows its host"),
                    tokio::time::timeout_at(deadline, news.changed()).await,
                ),
            },
            None => (
                refusal("not_started", "has not started"),
                tokio::time::timeout_at(deadline, own_news.changes.changed()).await,
            ),
        };
        if changes.is_err() || tokio::time::Instant::now() >= deadline {
            return Err(failure);
        }
    }
}

async fn serve(server: &Server, mut link: Link<(), ()>, target: &Target, user: &str) {
    let (slots, mut ports) = (Arc::new(Semaphore::new(MAX_STREAMS)), BTreeSet::new());
    while let Ok(event) = link.next().await {
        let Event::Stream(Purpose::Visit { request }, client) = event else { continue };
        let Ok(slot) = slots.clone().try_acquire_owned() else {
            refuse(client, &format!("one client may have {MAX_STREAMS} connections")).await;
            continue;
        };
        // A browser makes hundreds of connections to a port, which are one entry.
        let port = if let Request::Port { port } = request { Some(port) } else { None };
        if port.is_none_or(|port| !ports.contains(&port)) && !record(server, target, user, &request).await {
            refuse(client, "it has ended, or the coordinator cannot record the entry").await;
            continue;
        }
        ports.extend(port);
        match target.host.open(&Purpose::Enter { attempt: target.attempt, request }) {
            Ok(host) => drop(tokio::spawn(async move { (berth_link::relay::join(client, host).await, slot) })),
            Err(_) => refuse(client, "the link to its host was lost").await,
        }
    }
}

async fn record(server: &Server, target: &Target, user: &str, request: &Request) -> bool {
    let (run, user, message) =
        (target.run, user.to_owned(), format!("{user} entered {} {}", target.job, request.describe()));
    tracing::info!("run {run}: {message}");
    server
        .engine
        .change(move |cluster| Ok(cluster.note_entry(run, user, message, Timestamp::now())))
        .await
        .unwrap_or(false)
}

async fn refuse(client: Stream, cause: &str) {
    let _ = client.writer.send(serde_json::json!(Welcome::Refused { cause: cause.into() }).to_string().into()).await;
}
