//! The task that owns the core. It takes inputs in batches, commits what they changed, and only
//! then answers and tells the hosts.
//!
//! When a commit fails, the core is rebuilt from the store and every link is dropped, exactly as
//! after a crash. The hosts still have their results, and report them again.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use berth_core::{Backend, Cluster, NewRun, Settings};
use berth_link::Sender;
use berth_protocol::{
    account::{AccountKind, Role},
    api::{RunView, StopRequest},
    attempt::Goal,
    event::Entry,
    id::{HostId, RunId, random_bytes},
    message::{Down, Up},
    pause,
    time::Timestamp,
};
use tokio::{
    sync::{Notify, broadcast, mpsc, watch},
    task::JoinHandle,
};

use crate::{
    exposition::Counters,
    store::{Write, Writer, sql::Away},
    succession::Term,
    topics::Topics,
    vault::Vault,
};

use super::{Answer, Engine, Failure, Input, MAX_WAITING, News, Question, Reply};

const MAX_BATCH: usize = 512;
/// How long a failed commit counts against the coordinator's health.
const TROUBLE_LASTS: Duration = Duration::from_secs(5);
/// Deadlines are in wall-clock time, which can jump.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// How long a removed host has to hear of it, and to send the last of its logs.
const FAREWELL: Duration = Duration::from_secs(3);

type Known = anyhow::Result<HashSet<RunId>>;

pub async fn start(
    mut writer: Writer,
    settings: Settings,
    vault: Arc<Vault>,
    home_token_hash: String,
    backends: Vec<Backend>,
    term: Option<Term>,
) -> anyhow::Result<(Engine, JoinHandle<anyhow::Result<()>>)> {
    let mut cluster = restore(&mut writer, settings).await?;
    cluster.found(home_token_hash, Timestamp::now());
    cluster.open_market(backends, Timestamp::now());
    writer.commit(&cluster.take_changes()).await?;
    let news = Arc::new(News {
        people: watch::Sender::new(cluster.people().clone()),
        runs: Topics::new(),
        starts: broadcast::Sender::new(MAX_WAITING),
        notices: Notify::new(),
        routes: Notify::new(),
        errands: watch::Sender::new(()),
        revision: watch::Sender::new(Timestamp::now().0),
    });
    let (inputs, inbox) = mpsc::channel(MAX_WAITING);
    let counters = Counters::new()?;
    let owner = Owner {
        counters: counters.clone(),
        cluster,
        writer,
        settings,
        vault,
        links: HashMap::new(),
        news: news.clone(),
        trouble: None,
        term,
    };
    Ok((Engine { inputs, counters, news }, tokio::spawn(owner.run(inbox))))
}

async fn restore(writer: &mut Writer, settings: Settings) -> anyhow::Result<Cluster> {
    Ok(Cluster::restore(settings, u64::from_le_bytes(random_bytes()), writer.snapshot().await?, Timestamp::now()))
}

struct Owner {
    counters: Counters,
    cluster: Cluster,
    writer: Writer,
    settings: Settings,
    vault: Arc<Vault>,
    links: HashMap<HostId, Sender<Down>>,
    news: Arc<News>,
    trouble: Option<(Instant, String)>,
    term: Option<Term>,
}

/// What waits for the commit.
#[derive(Default)]
struct Batch {
    replies: Vec<(RunId, Reply<Option<RunView>>)>,
    answers: Vec<Answer>,
    questions: Vec<Question>,
    has_host_news: bool,
}

fn store_failure(error: &anyhow::Error) -> Failure {
    if error.is::<Away>() { Failure::Deposed } else { Failure::Store(error.root_cause().to_string()) }
}

impl Owner {
    /// Ends only if the store cannot even be read, or is another's by now.
    async fn run(mut self, mut inbox: mpsc::Receiver<Input>) -> anyhow::Result<()> {
        let mut inputs = Vec::new();
        loop {
            let until_due = self.cluster.next_deadline().map(|deadline| deadline.since(Timestamp::now()));
            let sleep = until_due.unwrap_or(LONGEST_SLEEP).min(LONGEST_SLEEP);
            if tokio::time::timeout(sleep, inbox.recv_many(&mut inputs, MAX_BATCH)).await == Ok(0) {
                return Ok(());
            }
            let submitted =
                inputs.iter().filter_map(|input| if let Input::Submit(new, _) = input { Some(new.id) } else { None });
            let known = self.writer.known_runs(&submitted.collect::<Vec<_>>()).await;
            let mut batch = Batch::default();
            for input in inputs.drain(..) {
                self.apply(input, &known, &mut batch).await;
            }
            self.settle(batch).await?;
        }
    }

    fn is_current(&self, host: HostId, link: &Sender<Down>) -> bool {
        self.links.get(&host).is_some_and(|current| current.is_same_link(link))
    }

    /// `known` has those of the batch's submissions that were stored before.
    async fn apply(&mut self, input: Input, known: &Known, batch: &mut Batch) {
        let now = Timestamp::now();
        match input {
            Input::Submit(new, reply) => {
                let id = new.id;
                match self.submit(new, known, now).await {
                    Ok(()) => batch.replies.push((id, reply)),
                    Err(failure) => drop(reply.send(Err(failure))),
                }
            }
            Input::Stop(run, StopRequest { abort, items }, event, reply) => {
                self.cluster.run(run).is_some().then(|| self.cluster.record(*event));
                self.cluster.stop(run, items.as_ref(), abort, now);
                batch.replies.push((run, reply));
            }
            Input::Write(write, reply) => drop(reply.send(self.write(write.0, write.1).await)),
            Input::Change(change) => {
                batch.answers.push(change(&mut self.cluster));
                batch.has_host_news = true;
            }
            Input::Traffic(traffic) => self.cluster.note_traffic(None, &traffic, now),
            Input::Ask(question) => batch.questions.push(question),
            Input::Health(reply) => {
                let recent = self.trouble.as_ref().filter(|(at, _)| at.elapsed() < TROUBLE_LASTS);
                let _ = reply.send(recent.map_or(Ok(()), |(_, cause)| Err(Failure::Store(cause.clone()))));
            }
            Input::LinkTo(host, reply) => drop(reply.send(Ok(self.links.get(&host).cloned()))),
            Input::Linked(host, link) if !self.cluster.has_host(host) => link.close(),
            Input::Linked(host, link) => drop(self.links.insert(host, link).inspect(Sender::close)),
            Input::Heard(host, link, message) if self.is_current(host, &link) => {
                batch.has_host_news |= !matches!(
                    *message,
                    Up::Observed { .. }
                        | Up::Renew { .. }
                        | Up::Delivered { .. }
                        | Up::Images { .. }
                        | Up::Probed { .. }
                        | Up::Traffic { .. }
                );
                self.cluster.hear(host, *message, now);
            }
            Input::Unlinked(host, link) if self.is_current(host, &link) => {
                self.links.remove(&host);
                self.cluster.link_lost(host, now);
                batch.has_host_news = true;
            }
            Input::Heard(..) | Input::Unlinked(..) => {}
        }
    }

    async fn write(&mut self, write: Write, event: Option<Entry>) -> Result<(), Failure> {
        self.writer.apply(&write, event.as_ref()).await.map_err(|error| store_failure(&error))?;
        match write {
            Write::DeleteRuns(runs) => self.announce(runs),
            Write::Secret(secret) => self.vault.put(secret),
            _ => {}
        }
        event.inspect(|_| self.announce([]));
        Ok(())
    }

    async fn submit(&mut self, mut new: NewRun, known: &Known, now: Timestamp) -> Result<(), Failure> {
        // The project may have been deleted since the request was let in.
        if self.cluster.people().role(&new.user, &new.project) < Some(Role::User) {
            return Err(Failure::Refused(berth_core::no_such_account(AccountKind::Project, &new.project)));
        }
        if known.as_ref().map_err(store_failure)?.contains(&new.id) {
            return Ok(());
        }
        // One of these may have ended, and left memory, since the request looked it up.
        for (id, _, status) in new.after.iter_mut().filter(|(_, _, status)| !status.is_finished()) {
            let stored = self.writer.run(*id).await.map_err(|error| store_failure(&error))?;
            *status = stored.map_or(berth_protocol::api::Status::Stopped, |run| run.status());
        }
        self.cluster.submit(new, now).map_err(Failure::Refused)
    }

    async fn settle(&mut self, batch: Batch) -> anyhow::Result<()> {
        let since = Instant::now();
        self.cluster.schedule(Timestamp::now());
        self.counters.note_pass(since.elapsed());
        let views: Vec<_> = batch.replies.iter().map(|(id, _)| self.cluster.run(*id).map(|run| run.view())).collect();
        let mut changes = self.cluster.take_changes();
        let has_result = changes.runs.iter().any(|run| run.status().is_finished());
        let step = (!changes.submitted.is_empty()).then_some("submission").or(has_result.then_some("result"));
        step.inspect(|step| pause::point(&format!("before-{step}-commit")));
        let since = Instant::now();
        let committed = self.writer.commit(&changes).await;
        if !changes.has_nothing_to_store() {
            self.counters.note_commit(since.elapsed(), committed.is_ok().then_some(&changes.runs));
        }
        step.inspect(|step| pause::point(&format!("after-{step}-commit")));

        // Some messages need no commit, such as the one that renews a job's lease.
        anyhow::ensure!(!self.term.as_ref().is_some_and(Term::has_ended), "its lease has run out");
        match &committed {
            Err(error) if error.is::<Away>() => return committed,
            Ok(()) => {
                for (host, message) in &mut changes.messages {
                    if let Down::Desired { goal: Goal::Start(assignment), .. } = message {
                        self.vault.equip(assignment, self.cluster.run(assignment.run));
                    }
                    self.links.get(host).inspect(|link| link.send(message));
                    if *message == Down::Removed
                        && let Some(link) = self.links.remove(host)
                    {
                        tokio::spawn(async move {
                            tokio::time::sleep(FAREWELL).await;
                            link.close();
                        });
                    }
                }
                if changes.runs.iter().any(|run| run.status().is_finished() && run.notify_url().is_some()) {
                    self.news.notices.notify_one();
                }
                changes.has_errands.then(|| self.news.errands.send_replace(()));
                if self.news.starts.receiver_count() > 0 {
                    let placed = changes.runs.iter().filter(|run| run.jobs.iter().any(|job| !job.attempts.is_empty()));
                    placed.for_each(|run| drop(self.news.starts.send(run.id)));
                }
                let has_new_people = !changes.users.is_empty() || !changes.projects.is_empty();
                if has_new_people {
                    self.news.people.send_replace(self.cluster.people().clone());
                    changes
                        .projects
                        .iter()
                        .filter(|(_, project)| project.is_none())
                        .for_each(|(name, _)| self.vault.forget_project(name));
                }
                if has_new_people
                    || changes.has_new_routes
                    || batch.has_host_news && self.cluster.gateways().next().is_some()
                {
                    self.news.routes.notify_one();
                }
                if batch.has_host_news || !changes.has_nothing_to_store() {
                    self.announce(changes.runs.iter().map(|run| run.id));
                }
            }
            Err(error) => self.start_over(error).await?,
        }
        for ((_, reply), view) in batch.replies.into_iter().zip(views) {
            let _ = reply.send(committed.as_ref().map(|()| view).map_err(store_failure));
        }
        batch.answers.into_iter().for_each(|answer| answer(committed.as_ref().copied().map_err(store_failure)));
        batch.questions.into_iter().for_each(|question| question(&self.cluster));
        Ok(())
    }

    fn announce(&self, runs: impl IntoIterator<Item = RunId>) {
        runs.into_iter().filter_map(|run| self.news.runs.get(&run)).for_each(|topic| topic.send_replace(()));
        self.news.revision.send_modify(|revision| *revision += 1);
    }

    async fn start_over(&mut self, error: &anyhow::Error) -> anyhow::Result<()> {
        let earlier = self.trouble.replace((Instant::now(), error.root_cause().to_string()));
        if earlier.is_none_or(|(at, _)| at.elapsed() >= TROUBLE_LASTS) {
            tracing::error!("cannot write to the database: {error:#}");
        }
        self.links.drain().for_each(|(_, link)| link.close());
        let mut cluster = restore(&mut self.writer, self.settings).await?;
        cluster.inherit_market(&mut self.cluster, Timestamp::now());
        self.cluster = cluster;
        Ok(())
    }
}
