//! Makes one stream of a run's output and its changes of state, stored and live alike.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use berth_core::Run;
use berth_protocol::{
    api::LogQuery,
    feed::{Frame, Note},
    log::Piece,
};
use tokio::{sync::mpsc, time::Instant};

use crate::{Server, engine::RunWatch, logs::Log, postmortem};

const ALIVE_EVERY: Duration = Duration::from_secs(2);
/// How long a finished attempt's last bytes are waited for with none arriving.
const PATIENCE: Duration = Duration::from_secs(5);
const FOLLOWING_PATIENCE: Duration = Duration::from_secs(60);

/// The run must have the job that `query` names. The frames end with [`Note::Done`] unless something failed. Dropping the receiver
/// ends the work, and so does `lapse`.
pub fn open(
    server: Arc<Server>,
    run: Run,
    query: LogQuery,
    lapse: impl Future<Output = ()> + Send + 'static,
) -> mpsc::Receiver<Frame> {
    let (frames, receiver) = mpsc::channel(2);
    let watch = server.engine.watch_run(run.id);
    let mut feed = Feed { server, run, query, watch, frames, has_news: true };
    tokio::spawn(async move {
        let sent = tokio::select! {
            sent = feed.send_all() => sent,
            () = lapse => Ok(()),
        };
        if let Some(error) = sent.err().filter(|_| !feed.frames.is_closed()) {
            tracing::warn!("cannot send the log of {}: {error:#}", feed.run.name);
        }
    });
    receiver
}

struct Feed {
    server: Arc<Server>,
    run: Run,
    query: LogQuery,
    watch: RunWatch,
    frames: mpsc::Sender<Frame>,
    /// The client has not been sent `run` as it is now.
    has_news: bool,
}

impl Feed {
    async fn send_all(&mut self) -> Result<()> {
        // It may have changed before the watch began.
        self.reload().await?;
        let (mut number, mut offset) = self.beginning().await?;
        self.note(Note::Start { attempt: number, offset }).await?;
        while self.query.attempt.is_none_or(|only| only == number) {
            if self.attempt(number).is_some() {
                self.send_attempt(number, offset).await?;
                (number, offset) = (number + 1, 0);
            } else if self.query.follow && !self.run.status().is_finished() {
                self.wait(std::future::pending()).await?;
            } else {
                break;
            }
        }
        self.send_news().await?;
        self.note(Note::Done).await
    }

    fn attempt(&self, number: u32) -> Option<&berth_core::Attempt> {
        self.attempts().get((number as usize).checked_sub(1)?)
    }

    fn attempts(&self) -> &[berth_core::Attempt] {
        &self.run.jobs[self.query.job as usize].attempts
    }

    /// The log of an attempt that was written off ends with what has arrived.
    fn final_size(&self, number: u32, stored: u64) -> Option<u64> {
        let attempt = self.attempt(number)?;
        attempt.outcome.as_ref().map(|outcome| if attempt.is_written_off { stored } else { outcome.log_size })
    }

    fn log(&self, number: u32) -> Result<Arc<Log>> {
        Ok(self.server.logs.open(self.attempt(number).context("no such attempt")?.id))
    }

    /// With several of `since`, `tail` and `tail_bytes`, the latest.
    async fn beginning(&self) -> Result<(u32, u64)> {
        let LogQuery { attempt, since, tail, mut tail_bytes, from_attempt, from_offset, .. } = self.query;
        if let Some(number) = from_attempt {
            return Ok((number, from_offset));
        }
        let (first, last) = attempt.map_or((1, self.attempts().len().try_into()?), |only| (only, only));
        let (mut beginning, mut lines) = ((first, 0), tail);
        if since.is_none() && tail.is_none() && tail_bytes.is_none() {
            return Ok(beginning);
        }
        for number in (first..=last).rev().filter(|number| self.attempt(*number).is_some()) {
            let log = self.log(number)?;
            let (mut growth, size) = (log.load().await?, self.final_size(number, 0).unwrap_or(0));
            let _ = tokio::time::timeout(PATIENCE, growth.wait_for(|layout| layout.size() >= size)).await.is_ok();
            let find = move |log: &Log| {
                let by_time = since.map_or(Ok(Some(0)), |time| log.offset_since(time))?.unwrap_or(log.size());
                let by_bytes = tail_bytes.map_or(0, |bytes| log.size().saturating_sub(bytes));
                let by_lines = lines.map(|lines| log.tail(lines)).transpose()?;
                Ok((
                    by_time.max(by_bytes).max(by_lines.map_or(0, |(offset, _)| offset)),
                    by_lines.map(|(_, wanted)| wanted),
                ))
            };
            let (offset, wanted) = log.on_disk(find).await?;
            (beginning, lines, tail_bytes) =
                ((number, offset), wanted, tail_bytes.map(|bytes| bytes.saturating_sub(log.size())));
            if offset > 0 || lines == Some(0) || tail_bytes == Some(0) {
                break;
            }
        }
        Ok(beginning)
    }

    async fn send_attempt(&mut self, attempt: u32, mut offset: u64) -> Result<()> {
        let log = self.log(attempt)?;
        let mut growth = log.load().await?;
        let (size_at_start, mut last_progress) = (log.size(), None::<Instant>);
        loop {
            let stored = growth.borrow_and_update().size();
            let last = self.final_size(attempt, stored);
            let end = last.or((!self.query.follow).then_some(size_at_start));
            if end.is_some_and(|end| offset >= end) {
                if let Some(size) = last {
                    self.frames.send(Frame::Output { attempt, piece: Piece::End { size } }).await?;
                }
                return self.send_news().await;
            }
            if offset < stored {
                let piece = log.on_disk(move |log| log.piece_at(offset)).await?.context("the log has shrunk")?;
                (offset, last_progress) = (piece.end(), None);
                self.frames.send(Frame::Output { attempt, piece }).await?;
                continue;
            }
            let patience = if self.query.follow { FOLLOWING_PATIENCE } else { PATIENCE };
            if let Some(size) = last
                && last_progress.get_or_insert_with(Instant::now).elapsed() >= patience
            {
                return self.note(Note::Incomplete { attempt, missing: size - offset }).await;
            }
            // The news of an ending goes after the output that came before it.
            let held_news = last.is_some() && std::mem::take(&mut self.has_news);
            self.wait(async { drop(growth.changed().await) }).await?;
            self.has_news |= held_news;
        }
    }

    /// Until the run changes, `output` is ready, or it is time to show that the feed is alive.
    async fn wait(&mut self, output: impl Future<Output = ()>) -> Result<()> {
        self.send_news().await?;
        tokio::select! {
            () = output => Ok(()),
            _ = self.watch.changes.changed() => self.reload().await,
            () = tokio::time::sleep(ALIVE_EVERY) => self.note(Note::Alive).await,
        }
    }

    async fn reload(&mut self) -> Result<()> {
        self.watch.changes.mark_unchanged();
        self.run = self.server.store.run(self.run.id).await?.context("the run was deleted")?;
        self.has_news = true;
        Ok(())
    }

    async fn send_news(&mut self) -> Result<()> {
        if std::mem::take(&mut self.has_news) {
            self.note(Note::Run { run: Box::new(postmortem::view(&self.server, &self.run).await) }).await?;
        }
        Ok(())
    }

    async fn note(&self, note: Note) -> Result<()> {
        Ok(self.frames.send(Frame::Note(note)).await?)
    }
}
