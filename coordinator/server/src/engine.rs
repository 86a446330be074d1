//! How other tasks reach the core, and hear what it has changed.

mod owner;

pub use self::owner::start;
use std::{sync::Arc, time::Duration};

use berth_core::{Cluster, NewRun, People, Refusal};
use berth_link::Sender;
use berth_protocol::{
    api::{RunView, StopRequest},
    event::Entry,
    id::{HostId, RunId},
    message::{Down, Up},
    serving::Traffic,
};
use tokio::sync::{Notify, broadcast, mpsc, oneshot, watch};

use crate::{exposition::Counters, store::Write, topics::Topics};

const MAX_WAITING: usize = 4096;
const ANSWER_LIMIT: Duration = Duration::from_secs(20);
#[derive(Debug)]
pub enum Failure {
    Refused(Refusal),
    /// Nothing of the request was kept.
    Store(String),
    Stalled,
    /// It has lost the lease or the database, and the request may or may not have been kept.
    Deposed,
}

type Reply<T> = oneshot::Sender<Result<T, Failure>>;
type Question = Box<dyn FnOnce(&Cluster) + Send>;
/// Learns how the commit went, and answers.
type Answer = Box<dyn FnOnce(Result<(), Failure>) + Send>;
type Change = Box<dyn FnOnce(&mut Cluster) -> Answer + Send>;

enum Input {
    Submit(NewRun, Reply<Option<RunView>>),
    Stop(RunId, StopRequest, Box<Entry>, Reply<Option<RunView>>),
    Write(Box<(Write, Option<Entry>)>, Reply<()>),
    Change(Change),
    Traffic(Vec<Traffic>),
    Ask(Question),
    Health(Reply<()>),
    LinkTo(HostId, Reply<Option<Sender<Down>>>),
    Linked(HostId, Sender<Down>),
    Heard(HostId, Sender<Down>, Box<Up>),
    Unlinked(HostId, Sender<Down>),
}

/// The handle that other tasks have.
pub struct Engine {
    inputs: mpsc::Sender<Input>,
    pub counters: Counters,
    news: Arc<News>,
}

struct News {
    runs: Topics<RunId, watch::Sender<()>>,
    revision: watch::Sender<u64>,
    people: watch::Sender<Arc<People>>,
    starts: broadcast::Sender<RunId>,
    notices: Notify,
    routes: Notify,
    errands: watch::Sender<()>,
}

/// Tells when a run has changed in the store.
pub struct RunWatch {
    pub changes: watch::Receiver<()>,
    _topic: Arc<watch::Sender<()>>,
}

impl Engine {
    async fn call<T>(&self, input: impl FnOnce(Reply<T>) -> Input) -> Result<T, Failure> {
        let (reply, answer) = oneshot::channel();
        let exchange = async {
            self.inputs.send(input(reply)).await.ok()?;
            answer.await.ok()
        };
        tokio::time::timeout(ANSWER_LIMIT, exchange)
            .await
            .map_err(|_| Failure::Stalled)?
            .unwrap_or(Err(Failure::Deposed))
    }

    /// These two give `None` for a run that had finished before.
    pub async fn submit(&self, run: NewRun) -> Result<Option<RunView>, Failure> {
        self.call(|reply| Input::Submit(run, reply)).await
    }

    pub async fn stop(&self, run: RunId, request: StopRequest, event: Entry) -> Result<Option<RunView>, Failure> {
        self.call(|reply| Input::Stop(run, request, event.into(), reply)).await
    }

    pub async fn write(&self, write: Write, event: Option<Entry>) -> Result<(), Failure> {
        self.call(|reply| Input::Write((write, event).into(), reply)).await
    }

    /// As last committed.
    pub fn people(&self) -> Arc<People> {
        self.news.people.borrow().clone()
    }

    pub fn watch_people(&self) -> watch::Receiver<Arc<People>> {
        self.news.people.subscribe()
    }

    /// Gives a run that has an attempt, each time that it changes.
    pub fn starts(&self) -> broadcast::Receiver<RunId> {
        self.news.starts.subscribe()
    }

    pub async fn new_notice(&self) {
        self.news.notices.notified().await;
    }

    /// Is notified when the proxies' routes may have changed.
    pub fn routes(&self) -> &Notify {
        &self.news.routes
    }

    /// Changes when there may be something new to ask of a provider.
    pub fn errands(&self) -> watch::Receiver<()> {
        self.news.errands.subscribe()
    }

    /// Dropped if the engine is that far behind.
    pub fn note_traffic(&self, traffic: Vec<Traffic>) {
        let _ = self.inputs.try_send(Input::Traffic(traffic));
    }

    /// A change that someone asked for, committed with its event unless it is refused.
    pub async fn act<T: Send + 'static>(
        &self,
        event: Entry,
        change: impl FnOnce(&mut Cluster) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Failure> {
        self.change(|cluster| change(cluster).inspect(|_| cluster.record(event))).await
    }

    /// Answers once what it did is committed.
    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Cluster) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Failure> {
        let input = |reply: Reply<T>| {
            Input::Change(Box::new(|cluster| {
                let changed = change(cluster).map_err(Failure::Refused);
                Box::new(|committed| drop(reply.send(committed.and(changed))))
            }))
        };
        self.call(input).await
    }

    /// Sees only what is committed.
    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Cluster) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        self.call(|reply| Input::Ask(Box::new(|cluster| drop(reply.send(Ok(question(cluster))))))).await
    }

    pub async fn health(&self) -> Result<(), Failure> {
        self.call(Input::Health).await
    }

    pub async fn link_to(&self, host: HostId) -> Result<Option<Sender<Down>>, Failure> {
        self.call(|reply| Input::LinkTo(host, reply)).await
    }

    /// Replaces the host's earlier link, whose messages are ignored from here on.
    pub async fn linked(&self, host: HostId, link: Sender<Down>) {
        let _ = self.inputs.send(Input::Linked(host, link)).await;
    }

    pub async fn heard(&self, host: HostId, link: Sender<Down>, message: Up) {
        let _ = self.inputs.send(Input::Heard(host, link, message.into())).await;
    }

    pub async fn unlinked(&self, host: HostId, link: Sender<Down>) {
        let _ = self.inputs.send(Input::Unlinked(host, link)).await;
    }

    pub fn watch_run(&self, run: RunId) -> RunWatch {
        let topic = self.news.runs.get_or_make(run, || watch::Sender::new(()));
        RunWatch { changes: topic.subscribe(), _topic: topic }
    }

    pub fn revision(&self) -> watch::Receiver<u64> {
        self.news.revision.subscribe()
    }
}
