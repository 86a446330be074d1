//! Copies a run's output. Of an array it is that of each item in turn, so that no two are mixed.

use berth_protocol::{
    api::{ListQuery, LogQuery, Revision, RevisionQuery, RunPage, RunView, Status},
    id::RunId,
    items::Items,
};

use crate::{
    attach,
    client::Call,
    commands::wait,
    failure::{Kind, Result},
    follow::Follower,
    service::Succession,
    session::Session,
};

/// Like a [`Follower`], its work can be dropped and taken up again.
pub struct Tour {
    id: RunId,
    query: LogQuery,
    /// An array's that have not been begun.
    items: Option<Items>,
    current: Option<Follower>,
    /// For a service that is followed.
    replicas: Option<Succession>,
    /// As it was last seen.
    pub run: Option<RunView>,
    pub is_incomplete: bool,
}

impl Tour {
    /// With the run's spec missing, `query.job` alone is copied.
    pub fn new(run: &RunView, query: LogQuery) -> Self {
        // An item's spec is its array's.
        let items = run
            .spec
            .as_ref()
            .and_then(|spec| spec.array.as_ref())
            .filter(|_| !run.name.ends_with(']'))
            .map(|array| array.items());
        let current = items.is_none().then(|| Follower::new(run.id, query.clone()));
        let is_service = run.spec.as_ref().is_some_and(|spec| !spec.replica_groups().is_empty());
        let replicas = (is_service && query.follow).then(Succession::default);
        Self { id: run.id, query, items, replicas, current, run: None, is_incomplete: false }
    }

    pub fn has_ended(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.status.is_finished())
    }

    pub async fn copy_all(&mut self, session: &mut Session) -> Result<()> {
        if let Some(replicas) = &mut self.replicas {
            self.run = Some(replicas.copy_all(session, self.id, &self.query).await?);
            return Ok(());
        }
        if let (None, Some(only)) = (&self.items, &mut self.current) {
            let copied = only.copy_all(session).await;
            (self.run, self.is_incomplete) = (only.run.clone(), only.is_incomplete);
            return copied;
        }
        self.until_begun(session).await?;
        while let Some(item) = self.next() {
            match item.copy_all(session).await {
                // An item is made before the last of those ahead of it ends, so one that is missing never will be.
                Err(failure) if failure.kind == Kind::NotFound => {
                    let id = item.id;
                    self.skip_the_missing(session, id).await?;
                }
                copied => {
                    copied?;
                    item.run.iter().filter(|run| run.status == Status::Failed).for_each(attach::report_ending);
                    self.is_incomplete |= item.is_incomplete;
                }
            }
            self.current = None;
        }
        if self.query.follow {
            self.run = Some(wait::until_finished(session, self.id).await?);
        }
        Ok(())
    }

    fn next(&mut self) -> Option<&mut Follower> {
        if self.current.is_none() {
            self.current = Some(Follower::new(self.id.item(self.items.as_mut()?.take_first()?), self.query.clone()));
        }
        self.current.as_mut()
    }

    /// It has no item until its `after` has succeeded.
    async fn until_begun(&mut self, session: &mut Session) -> Result<()> {
        let mut query = RevisionQuery { seen: None, timeout: Some(2) };
        loop {
            query.seen = Some(session.call::<Revision>(&Call::query("/revision", &query)).await?.revision);
            let run = session.find(&self.id.to_string()).await?;
            if run.items.is_some() || run.status.is_finished() || !self.query.follow {
                return Ok(());
            }
            if self.run.as_ref().is_none_or(|before| before.message != run.message) {
                crate::terminal::say(format_args!("{}: {}", run.name, run.message));
            }
            self.run = Some(run);
            session.revive().await;
        }
    }

    /// All that a stop has kept from being made, as far as the newest item.
    async fn skip_the_missing(&mut self, session: &mut Session, missing: RunId) -> Result<()> {
        let (mut query, mut made) = (ListQuery { all: true, of: Some(self.id), ..ListQuery::default() }, Vec::new());
        loop {
            let page: RunPage = session.call(&Call::query(&session.project_path("runs"), &query)).await?;
            made.extend(page.runs.iter().filter(|item| item.id > missing).filter_map(|item| self.id.index_of(item.id)));
            query.before = page.next.filter(|_| page.runs.iter().all(|item| item.id > missing));
            if query.before.is_none() {
                break;
            }
        }
        let skipped = Items::first(made.first().copied().unwrap_or(u32::MAX)).without(&made.into_iter().collect());
        self.items = self.items.as_ref().map(|items| items.without(&skipped));
        Ok(())
    }
}
