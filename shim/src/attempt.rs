//! One attempt's life on the host: journal, start, watch, settle, hand over, forget.

use std::{io::Write, sync::Arc, time::Duration};

use berth_protocol::{
    attempt::{Assignment, Observation, Outcome, Progress, Reason},
    id::AttemptId,
    message::Up,
    pause,
    runner::{ABORT, RENEW, STOP},
    time::Timestamp,
};
use futures_util::future::OptionFuture;
use tokio::{sync::watch, time::Instant};

use crate::{
    Shim, blocking,
    board::Orders,
    folder::{Bell, Folder},
    journal::Entry,
    launch,
    lease::Renewal,
    outcome::{self, Evidence},
    output_log::{self, Spooled},
    outputs,
    oversight::Oversight,
    replicas::Post,
    runtime::{Runtime, Start},
    uploads,
};

pub const STOPPED_EARLY: &str = "stopped before it started";
/// The runner ends its job by itself. It is killed if it is this much later than it should be.
const RUNNER_PATIENCE: Duration = Duration::from_secs(10);
pub const DISK_RETRY: Duration = Duration::from_secs(1);

pub fn start(shim: &Arc<Shim>, id: AttemptId, assignment: Assignment) {
    let replica = match shim.replicas.entry_for(id, &assignment.spec) {
        Ok(replica) => replica,
        Err(cause) => return write_off(shim, id, crate::runtime::start_failed(cause)),
    };
    let replica_post = replica.map(|replica| Post::take(shim, id, replica));
    let mut allocation = assignment.allocation.clone();
    // Its provider has given the container its GPUs, and they cannot be watched from here.
    allocation.gpus.retain(|_| !shim.runtimes.host_jobs.is_inside);
    let entry = Entry {
        replica,
        run_name: assignment.run_name.clone(),
        origin: Some(berth_protocol::attempt::Origin {
            run: assignment.run,
            rank: assignment.gang.as_ref().map_or(0, |gang| gang.rank),
            number: assignment.number,
        }),
        allocation,
        place: shim.runtimes.place_for(id, &assignment),
        boot_id: shim.state.boot_id.clone(),
        memory_limit_mib: assignment.spec.resources.memory_limit_mib(),
        stop_duration: assignment.spec.stop_duration,
        max_duration: assignment.spec.max_duration,
        lost_after: assignment.spec.lost_after,
        utilization_policy: assignment.spec.utilization_policy,
        verdict: None,
        trimmed: 0,
        outcome: None,
    };
    let mut orders = post(shim, id, &entry, Progress::Starting { detail: None });
    shim.board.order(id, |orders| orders.released = !assignment.is_held);
    let shim = shim.clone();
    tokio::spawn(async move {
        let Some(folder) = journal(&shim, id, entry, &mut orders).await else {
            shim.board.advance(id, Progress::Finished(stopped_early()));
            return forget(&shim, id);
        };
        pause::point("journalled");
        let life = Life { post: replica_post, ..Life::new(shim, folder, orders) };
        let start =
            Start { shim: &life.shim, folder: &life.folder, assignment: &assignment, orders: life.orders.clone() };
        let beginning = life.begin(start).await.map(Some);
        drop(assignment);
        life.live(beginning).await;
    });
}

/// `bell` is missing if the runner is gone.
pub fn adopt(shim: &Arc<Shim>, folder: Folder, bell: Option<Bell>) {
    let entry = folder.entry();
    let progress = match (&entry.outcome, folder.record().ok().and_then(|record| record.started_at)) {
        (Some(outcome), _) => Progress::Finished(outcome.clone()),
        (None, Some(since)) => Progress::Running { since },
        (None, None) => Progress::Starting { detail: None },
    };
    let orders = post(shim, folder.id, &entry, progress);
    let post = entry.replica.filter(|_| entry.outcome.is_none()).map(|replica| Post::take(shim, folder.id, replica));
    let life = Life { is_adopted: true, post, ..Life::new(shim.clone(), folder, orders) };
    tokio::spawn(life.live(entry.outcome.map_or(Ok(bell), Err)));
}

/// For an attempt that has no folder here. If someone deleted that, the job may be alive and on its GPUs.
pub fn write_off(shim: &Arc<Shim>, attempt: AttemptId, outcome: Outcome) {
    let progress = Progress::Starting { detail: None };
    shim.board.add(Observation {
        attempt,
        run_name: String::new(),
        allocation: Default::default(),
        progress,
        origin: None,
    });
    let shim = shim.clone();
    tokio::spawn(async move {
        shim.runtimes.destroy(attempt).await;
        shim.board.advance(attempt, Progress::Finished(outcome));
        forget(&shim, attempt);
    });
}

pub fn stopped_early() -> Outcome {
    Outcome::without_exit(Reason::StoppedByUser, STOPPED_EARLY, Timestamp::now())
}

fn bury(shim: &Shim, observation: &Observation) {
    if let Err(error) = shim.tombstones.add(observation, Timestamp::now()) {
        tracing::warn!("cannot write down that attempt {} has ended: {error}", observation.attempt);
    }
}

fn post(shim: &Shim, attempt: AttemptId, entry: &Entry, progress: Progress) -> watch::Receiver<Orders> {
    shim.board.add(Observation {
        attempt,
        run_name: entry.run_name.clone(),
        origin: entry.origin,
        allocation: entry.allocation.clone(),
        progress,
    })
}

fn forget(shim: &Shim, id: AttemptId) {
    shim.board.observation(id).inspect(|observation| bury(shim, observation));
    shim.board.remove(id);
    shim.board.send(&Up::Delivered { attempt: id });
    berth_protocol::daemon::give_back_memory_soon();
}

/// Waits out a full disk, since the run was accepted. `None` if it is stopped first.
async fn journal(shim: &Shim, id: AttemptId, entry: Entry, orders: &mut watch::Receiver<Orders>) -> Option<Folder> {
    loop {
        let (attempts, entry) = (shim.state.attempts.clone(), entry.clone());
        let error = match blocking(move || Folder::create(&attempts, id, entry)).await {
            Ok(folder) => return Some(folder),
            Err(error) => error,
        };
        let detail = format!("waiting until {} can be written: {error}", shim.state.attempts.display());
        shim.board.advance(id, Progress::Starting { detail: Some(detail) });
        if tokio::time::timeout(DISK_RETRY, orders.wait_for(|orders| orders.stop)).await.is_ok() {
            return None;
        }
    }
}

struct Life {
    shim: Arc<Shim>,
    folder: Arc<Folder>,
    runtime: Box<dyn Runtime>,
    orders: watch::Receiver<Orders>,
    is_adopted: bool,
    renewal: Option<Renewal>,
    /// Of a replica, until it has ended.
    post: Option<Post>,
    /// Missing once it has its outcome.
    oversight: Option<Oversight>,
}

impl Life {
    fn new(shim: Arc<Shim>, folder: Folder, orders: watch::Receiver<Orders>) -> Self {
        let folder = Arc::new(folder);
        let renewal = folder.entry().lost_after.map(|lost_after| Renewal::start(shim.clone(), folder.id, lost_after));
        let oversight = folder.entry().outcome.is_none().then(|| Oversight::start(shim.clone(), folder.clone()));
        Self {
            runtime: shim.runtimes.of(&folder),
            oversight,
            shim,
            folder,
            orders,
            is_adopted: false,
            renewal,
            post: None,
        }
    }

    async fn begin(&self, start: Start<'_>) -> Result<Bell, Outcome> {
        let missing = |name| {
            crate::runtime::start_failed(format!("the secret {name} has been deleted; set it with `berth secret set`"))
        };
        let mut launch = launch::prepare(self.folder.id, start.assignment).map_err(missing)?;
        launch.env.extend(self.folder.entry().replica.map(|replica| ("BERTH_PORT".into(), replica.port.to_string())));
        launch.uploads = uploads::fetch(&start).await?;
        self.runtime.start(start, launch).await
    }

    /// `beginning` is the runner's bell, or the outcome where there is one already.
    async fn live(mut self, beginning: Result<Option<Bell>, Outcome>) {
        let (id, spooled) = (self.folder.id, watch::Sender::new(Spooled::Growing));
        let upload = tokio::spawn(output_log::deliver(self.shim.clone(), self.folder.clone(), spooled.subscribe()));
        let oversight = self.oversight.take();
        let outcome = match (beginning, &oversight) {
            (Ok(bell), Some(oversight)) => tokio::select! {
                outcome = self.see_out(bell, &spooled) => outcome,
                outcome = oversight.given_up() => Some(outcome),
            },
            (beginning, _) => beginning.err(),
        };
        (self.renewal, self.post) = (None, None);
        let Some(outcome) = outcome else {
            // Its runner never took the job. A new report has the coordinator ask for it again.
            upload.abort();
            drop(oversight);
            self.clean_up().await;
            self.remove_folder().await;
            self.shim.board.remove(id);
            return self.shim.board.report();
        };
        spooled.send_replace(Spooled::Whole { size: outcome.log_size });
        let outcome = if let Some(oversight) = oversight { oversight.conclude(outcome).await } else { outcome };
        let has_outputs = outcome.has_outputs;
        self.write_down(outcome.clone()).await;
        pause::point("settled");
        self.shim.board.advance(id, Progress::Finished(outcome));

        tokio::join!(self.clean_up(), async {
            if has_outputs {
                outputs::deliver(&self.shim, &self.folder).await;
            }
        });
        pause::point("removed");
        let _ = upload.await;
        let _ = self.orders.wait_for(|orders| orders.stored).await;
        pause::point("acknowledged");
        forget(&self.shim, id);
        self.remove_folder().await;
    }

    async fn see_out(&mut self, bell: Option<Bell>, spooled: &watch::Sender<Spooled>) -> Option<Outcome> {
        let was_watched = bell.is_some();
        if let Some(bell) = bell {
            self.watch(bell, spooled).await;
        }
        pause::point("exited");
        let (entry, record) = (self.folder.entry(), self.folder.record().ok());
        // After a power cut the runner's mark may be lost, so its absence proves nothing.
        let is_unmarked = record.as_ref().is_some_and(|record| record.started_at.is_none());
        if self.is_adopted && is_unmarked && entry.boot_id == self.shim.state.boot_id {
            return None;
        }
        let record = record.unwrap_or_default();
        let remains = self.runtime.await_end(record.exit.as_ref(), was_watched).await;
        let outcome = outcome::judge(&Evidence {
            has_rebooted: !entry.boot_id.is_empty() && entry.boot_id != self.shim.state.boot_id,
            stop_ordered: self.orders.borrow().stop,
            log_size: self.folder.log_size(),
            now: Timestamp::now(),
            entry: &entry,
            record: &record,
            remains,
        });
        Some(outputs::note_in(outcome, &self.folder).await)
    }

    /// Returns when the runner is gone.
    async fn watch(&mut self, mut bell: Bell, spooled: &watch::Sender<Spooled>) {
        let Entry { stop_duration, lost_after, .. } = self.folder.entry();
        let grace = Duration::from_secs(stop_duration);
        let (mut has_started, mut kill_at) = (false, None::<Instant>);
        let (mut is_draining, mut is_drained) = (false, self.post.is_none());
        self.orders.mark_changed();
        // A runner that was taken back rings only when its job next prints.
        if self.is_adopted && self.folder.record().is_ok_and(|record| record.started_at.is_some()) {
            self.post.iter_mut().for_each(|post| post.begin_probes(true));
        }
        loop {
            tokio::select! {
                is_alive = bell.ring() => {
                    if !is_alive {
                        return;
                    }
                    spooled.send_replace(Spooled::Growing);
                    has_started = has_started || self.note_start();
                }
                Ok(()) = self.orders.changed() => {
                    let orders @ Orders { stop, abort, .. } = *self.orders.borrow_and_update();
                    if let Some(until) = orders.lease_until(lost_after) {
                        self.tell_runner(&[&[RENEW][..], &until.to_le_bytes()].concat());
                    }
                    is_draining = stop && !is_drained;
                    if stop && (abort || is_drained) {
                        let (order, grace) = if abort { (ABORT, Duration::ZERO) } else { (STOP, grace) };
                        self.tell_runner(&[order]);
                        kill_at = kill_at.into_iter().chain([Instant::now() + grace + RUNNER_PATIENCE]).min();
                    }
                }
                Some(()) = OptionFuture::from(self.post.as_mut().map(Post::drain)), if is_draining => {
                    (is_draining, is_drained) = (false, true);
                    self.orders.mark_changed();
                }
                () = tokio::time::sleep_until(kill_at.unwrap_or_else(Instant::now)), if kill_at.is_some() => {
                    self.runtime.kill().await;
                    kill_at = Some(Instant::now() + RUNNER_PATIENCE);
                }
            }
        }
    }

    /// False if the runner has not started the job yet.
    fn note_start(&mut self) -> bool {
        let Some(since) = self.folder.record().ok().and_then(|record| record.started_at) else { return false };
        pause::point("running");
        self.shim.board.advance(self.folder.id, Progress::Running { since });
        self.post.iter_mut().for_each(|post| post.begin_probes(self.is_adopted));
        true
    }

    fn tell_runner(&self, order: &[u8]) {
        let _ = self.folder.file("control").and_then(|mut control| control.write(order));
    }

    async fn write_down(&self, outcome: Outcome) {
        let folder = self.folder.clone();
        let written =
            blocking(move || folder.amend(|entry| entry.outcome = Some(outcome)).and_then(|()| folder.sync()));
        if let Err(error) = written.await {
            tracing::error!("cannot journal the result of attempt {}: {error}", self.folder.id);
        }
    }

    async fn clean_up(&self) {
        self.runtime.clean_up().await;
        let _ = self.shim.runtimes.buckets.release(self.folder.id).await;
    }

    async fn remove_folder(&self) {
        let folder = self.folder.clone();
        if let Err(error) = blocking(move || folder.remove()).await {
            tracing::warn!("cannot remove the folder of attempt {}: {error}", self.folder.id);
        }
    }
}
