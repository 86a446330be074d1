//! Removes what has been kept long enough, at the start and then hourly, and erases the runs that users delete.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use berth_core::Run;
use berth_protocol::{
    api::MAX_PAGE,
    event::{Entry, EventQuery, Topic},
    time::Timestamp,
};

use crate::{
    Server,
    api::ApiError,
    blocking,
    store::{Which, Write},
};

const EVERY: Duration = Duration::from_secs(3600);

pub async fn run(server: Arc<Server>) {
    let keep = server.retention;
    let spans = [keep.runs, keep.logs, keep.events, Some(keep.uploads)];
    // Uploads that are in use are renewed here, and must be so before they count as old.
    let pause = spans.into_iter().flatten().map(|span| span / 2).fold(EVERY, Duration::min);
    loop {
        let swept = [
            sweep_files(&server).await,
            sweep_runs(&server).await,
            sweep_logs(&server).await,
            sweep_events(&server).await,
        ];
        swept
            .into_iter()
            .filter_map(Result::err)
            .for_each(|error| tracing::warn!("cannot remove what is past its time: {error}"));
        server.store.forget_names().await;
        tokio::time::sleep(pause).await;
    }
}

async fn sweep_files(server: &Arc<Server>) -> Result<(), ApiError> {
    let uploads_of = |run: &Run| {
        run.specs()
            .flat_map(|spec| &spec.uploads)
            .map(|upload| (run.project.clone(), upload.clone()))
            .collect::<Vec<_>>()
    };
    let mut needed = server.engine.ask(move |cluster| cluster.runs().flat_map(uploads_of).collect::<Vec<_>>()).await?;
    needed.sort_by_key(|(project, upload)| (project.clone(), upload.manifest));
    needed.dedup();
    let since = Timestamp::now().before(server.retention.uploads);
    let recent = if server.blobs.is_a_cache() { server.store.uploads_since(since).await? } else { Default::default() };
    let server = server.clone();
    let sweep =
        move || {
            let limit = SystemTime::now().checked_sub(server.retention.uploads).unwrap_or(SystemTime::UNIX_EPOCH);
            server.logs.evict();
            server.outputs.sweep()?;
            for (project, upload) in &needed {
                // One that could not be renewed must not be swept.
                server.blobs.of(project).check(upload).or_else(|error| {
                    if error.kind() == std::io::ErrorKind::InvalidData { Ok(()) } else { Err(error) }
                })?;
            }
            server.engine.people().project_names().try_for_each(|project| {
                server
                    .blobs
                    .of(project)
                    .sweep(limit, recent.iter().filter(|(own, _)| own == project).map(|(_, manifest)| *manifest))
            })
        };
    Ok(blocking(sweep).await?)
}

async fn sweep_runs(server: &Server) -> Result<(), ApiError> {
    let Some(limit) = server.retention.runs.map(|span| Timestamp::now().before(span)) else { return Ok(()) };
    while let runs @ [_, ..] = &server.store.ended_before(limit, false, MAX_PAGE).await?[..] {
        for run in runs {
            let event = Entry::new(Topic::Run, &run.name, "deleted", Timestamp::now()).within(&run.project);
            delete_run(server, run, Some(event.saying("`keep_runs` has passed"))).await?;
        }
    }
    Ok(())
}

async fn sweep_logs(server: &Server) -> Result<(), ApiError> {
    let Some(limit) = server.retention.logs.map(|span| Timestamp::now().before(span)) else { return Ok(()) };
    while let runs @ [_, ..] = &server.store.ended_before(limit, true, MAX_PAGE).await?[..] {
        erase_logs(server, runs).await?;
        server.engine.write(Write::LogsRemoved(runs.iter().map(|run| run.id).collect()), None).await?;
    }
    Ok(())
}

/// A page at a time, so that no commit waits long.
async fn sweep_events(server: &Server) -> Result<(), ApiError> {
    let Some(limit) = server.retention.events.map(|span| Timestamp::now().before(span)) else { return Ok(()) };
    let oldest = EventQuery { after: Some(0), ..EventQuery::default() };
    while let Some(last) =
        server.store.events(None, &oldest, MAX_PAGE).await?.into_iter().take_while(|event| event.at < limit).last()
    {
        server.engine.write(Write::ForgetEvents(last.sequence), None).await?;
    }
    Ok(())
}

/// With its items. It must have finished.
pub async fn delete_run(server: &Server, run: &Run, event: Option<Entry>) -> Result<(), ApiError> {
    while let items @ [_, ..] =
        &server.store.list(&run.project, Some(run.sequence), Which::All, i64::MAX, MAX_PAGE).await?[..]
    {
        erase(server, items, None).await?;
    }
    erase(server, std::slice::from_ref(run), event).await
}

fn attempts(runs: &[Run]) -> Vec<&berth_core::Attempt> {
    runs.iter().flat_map(|run| &run.jobs).flat_map(|job| &job.attempts).collect()
}

async fn erase_logs(server: &Server, runs: &[Run]) -> Result<(), ApiError> {
    for attempt in attempts(runs) {
        server.logs.delete(attempt.id, attempt.outcome.as_ref().map_or(0, |outcome| outcome.log_size)).await?;
    }
    Ok(())
}

/// The logs go first: that frees a full disk, and a crash leaves runs that can be deleted again.
async fn erase(server: &Server, runs: &[Run], event: Option<Entry>) -> Result<(), ApiError> {
    erase_logs(server, runs).await?;
    for attempt in attempts(runs) {
        server.outputs.delete(attempt.id).await?;
        server.samples.delete(attempt.id);
    }
    Ok(server.engine.write(Write::DeleteRuns(runs.iter().map(|run| run.id).collect()), event).await?)
}
