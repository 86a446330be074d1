//! The one connection that writes. Each transaction first checks that no later leader has taken the store.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use berth_core::{Changes, Run, Snapshot};
use berth_protocol::{event::Entry, id::RunId};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    parse, schema,
    sql::{Away, Connection, Database, Value, placeholders, values},
    timestamp,
};
use crate::{backup, keyring::WrappedKey, notify::Notice, vault::StoredSecret};

/// In one statement, since each is a round trip.
const ROWS_AT_ONCE: usize = 16;

pub struct Writer {
    connection: Connection,
    database: Database,
    epoch: i64,
    last_run: i64,
    last_event: i64,
}

/// A change to what the core does not hold.
pub enum Write {
    /// Leaves an unfinished run alone.
    DeleteRuns(Vec<RunId>),
    LogsRemoved(Vec<RunId>),
    /// Those up to this sequence.
    ForgetEvents(i64),
    Notice(Box<Notice>),
    Secret(StoredSecret),
    /// In place of all that there are.
    Keys(Vec<WrappedKey>),
    /// A name and its sealed content, or none to delete it.
    Keepsake(String, Option<String>),
}

fn deposed() -> anyhow::Error {
    anyhow!("another coordinator leads now").context(Away)
}

impl Writer {
    /// `epoch` is that of the lease, where there is one. An older store is first backed up into `backups`.
    pub async fn open(database: &Database, epoch: Option<i64>, migrations: &[&str], backups: &Path) -> Result<Self> {
        let mut connection = database.connect(true).await?;
        let version = schema::version(&mut connection, migrations).await?;
        if let Some(epoch) = epoch.filter(|_| version > 0)
            && connection.execute("UPDATE store SET epoch = $1 WHERE epoch < $1", values![epoch]).await? == 0
        {
            return Err(deposed());
        }
        if version < migrations.len() {
            if version > 0 {
                backup::set_aside(&mut connection, backups, "migration")
                    .await
                    .context("cannot back it up before migrating it")?;
            }
            connection.begin().await?;
            let migrated = async {
                schema::migrate(&mut connection, version, migrations).await?;
                connection
                    .execute("UPDATE store SET epoch = $1 WHERE epoch < $1", values![epoch.unwrap_or(0)])
                    .await
                    .map(drop)
            };
            let migrated = migrated.await;
            connection.end(migrated).await?;
        }
        if database.is_shared() {
            // Or a leader that freezes within a transaction would keep its successor waiting.
            connection.script("SET idle_in_transaction_session_timeout = '3s'").await?;
        }
        let counters = connection.rows("SELECT epoch, last_run, last_event FROM store", values![]).await?;
        let (stored, last_run, last_event) = *counters.first().context("its table `store` is empty")?;
        Ok(Self { connection, database: database.clone(), epoch: epoch.unwrap_or(stored), last_run, last_event })
    }

    pub fn connection(&mut self) -> &mut Connection {
        &mut self.connection
    }

    async fn records<T: DeserializeOwned>(&mut self, table: &str) -> Result<Vec<T>> {
        self.connection.rows(&format!("SELECT record FROM {table}"), values![]).await?.into_iter().map(parse).collect()
    }

    pub async fn snapshot(&mut self) -> Result<Snapshot> {
        let unfinished = format!(
            "SELECT record, spec FROM runs {} JOIN specs ON run = coalesce((SELECT run FROM specs WHERE run = sequence), parent) WHERE finished = 0",
            self.database.by_index("unfinished_runs")
        );
        let with_spec = |(record, spec): (String, String)| {
            let mut run: Run = parse((record,))?;
            run.spec = parse((spec,))?;
            Ok(run)
        };
        Ok(Snapshot {
            last_sequence: self.last_run,
            runs: self
                .connection
                .rows(&unfinished, values![])
                .await?
                .into_iter()
                .map(with_spec)
                .collect::<Result<_>>()?,
            mark: self.records("marks").await?.pop().unwrap_or_default(),
            purses: self.records("purses").await?,
            users: self.records("users").await?,
            projects: self.records("projects").await?,
            policies: self.records("policies").await?,
            fleets: self.records("fleets").await?,
            hosts: self.records("hosts").await?,
            volumes: self.records("volumes").await?,
            gateways: self.records("gateways").await?,
            ledgers: self.records("ledgers").await?,
            quotas: self.records("quotas").await?,
            recollections: self.records("recollections").await?,
        })
    }

    pub async fn run(&mut self, id: RunId) -> Result<Option<Run>> {
        self.connection
            .rows("SELECT record FROM runs WHERE id = $1", values![id.to_string()])
            .await?
            .pop()
            .map(parse)
            .transpose()
    }

    /// Those of them that it has.
    pub async fn known_runs(&mut self, ids: &[RunId]) -> Result<HashSet<RunId>> {
        let mut known = HashSet::new();
        for ids in ids.chunks(ROWS_AT_ONCE) {
            let sql = format!("SELECT id FROM runs WHERE id IN {}", placeholders(1, 1, ids.len()));
            let cells = ids.iter().map(|id| id.to_string().into()).collect();
            let found: Vec<(String,)> = self.connection.rows(&sql, cells).await?;
            known.extend(ids.iter().filter(|id| found.iter().any(|(text,)| *text == id.to_string())));
        }
        Ok(known)
    }

    pub async fn secrets(&mut self) -> Result<Vec<StoredSecret>> {
        let rows = self.connection.rows("SELECT project, name, sealed, updated_at FROM secrets", values![]).await?;
        let secret = |(project, name, sealed, at)| StoredSecret { project, name, sealed, updated_at: timestamp(at) };
        Ok(rows.into_iter().map(secret).collect())
    }

    /// All or nothing.
    pub async fn commit(&mut self, changes: &Changes) -> Result<()> {
        if changes.has_nothing_to_store() {
            return Ok(());
        }
        self.last_run = changes.runs.iter().map(|run| run.sequence).fold(self.last_run, i64::max);
        let written = async { self.begin(changes.events()).await.map(|()| self.write_changes(changes))?.await }.await;
        self.connection.end(written).await
    }

    /// With its event, or not at all.
    pub async fn apply(&mut self, write: &Write, event: Option<&Entry>) -> Result<()> {
        let written =
            async { self.begin(event.into_iter().cloned().collect()).await.map(|()| self.write(write))?.await }.await;
        self.connection.end(written).await
    }

    /// The row stays locked until the commit, so a successor either sees all of this or has kept it out.
    async fn begin(&mut self, mut events: Vec<Entry>) -> Result<()> {
        for event in &mut events {
            self.last_event += 1;
            event.sequence = self.last_event;
        }
        self.connection.begin().await?;
        let fence = "UPDATE store SET last_run = $1, last_event = $2 WHERE epoch = $3";
        if self.connection.execute(fence, values![self.last_run, self.last_event, self.epoch]).await? == 0 {
            return Err(deposed());
        }
        let mut rows = Vec::new();
        for event @ Entry { sequence, at, user, project, topic, name, .. } in &events {
            let (project, record) = (project.as_ref(), serde_json::to_string(event)?);
            rows.push(values![*sequence, *at, project, project, user.as_ref(), topic.to_string(), name, record]);
        }
        self.insert("events (sequence, at, audience, project, user_name, topic, name, record)", rows, "").await
    }

    async fn insert(&mut self, table: &str, mut rows: Vec<Vec<Value>>, on_conflict: &str) -> Result<()> {
        for rows in rows.chunks_mut(ROWS_AT_ONCE) {
            let sql =
                format!("INSERT INTO {table} VALUES {} {on_conflict}", placeholders(1, rows.len(), rows[0].len()));
            self.execute(&sql, rows.iter_mut().flat_map(std::mem::take).collect()).await?;
        }
        Ok(())
    }

    async fn execute(&mut self, sql: &str, values: Vec<Value>) -> Result<()> {
        self.connection.execute(sql, values).await.map(drop)
    }

    /// Sets one column of the row with that key, or with no value deletes the row.
    async fn put(
        &mut self,
        [table, key_column, column]: [&str; 3],
        key: impl Into<Value>,
        value: Option<String>,
    ) -> Result<()> {
        let Some(value) = value else {
            return self.execute(&format!("DELETE FROM {table} WHERE {key_column} = $1"), values![key.into()]).await;
        };
        let upsert = format!(
            "INSERT INTO {table} ({key_column}, {column}) VALUES ($1, $2) ON CONFLICT ({key_column}) DO UPDATE SET {column} = $2"
        );
        self.execute(&upsert, values![key.into(), value]).await
    }

    async fn put_record(
        &mut self,
        [table, key_column]: [&str; 2],
        key: String,
        record: Option<&impl Serialize>,
    ) -> Result<()> {
        self.put([table, key_column, "record"], key, record.map(serde_json::to_string).transpose()?).await
    }

    async fn put_all(
        &mut self,
        table: [&str; 2],
        records: &BTreeMap<impl ToString, Option<impl Serialize>>,
    ) -> Result<()> {
        for (key, record) in records {
            self.put_record(table, key.to_string(), record.as_ref()).await?;
        }
        Ok(())
    }

    async fn write_changes(&mut self, changes: &Changes) -> Result<()> {
        self.put_all(["projects", "name"], &changes.projects).await?;
        for (name, project) in &changes.projects {
            if project.is_none() {
                self.execute("UPDATE events SET audience = NULL WHERE audience = $1", values![name]).await?;
            }
        }
        self.put_all(["users", "name"], &changes.users).await?;
        self.put_all(["policies", "fleet"], &changes.policies).await?;
        self.put_all(["fleets", "name"], &changes.fleets).await?;
        self.put_all(["gateways", "name"], &changes.gateways).await?;
        self.put_all(["volumes", "id"], &changes.volumes).await?;
        self.put_all(["recollections", "run"], &changes.recollections).await?;
        self.put_all(["purses", "account"], &changes.purses).await?;
        if let Some(mark) = &changes.mark {
            self.put_record(["marks", "name"], "own".into(), Some(mark)).await?;
        }
        for host in &changes.hosts {
            self.put_record(["hosts", "id"], host.id.to_string(), Some(host)).await?;
        }
        for host in &changes.gone_hosts {
            self.put(["hosts", "id", "record"], host.to_string(), None).await?;
        }
        for (owner, ledger) in &changes.ledgers {
            self.put_record(["ledgers", "owner"], owner.clone(), Some(ledger)).await?;
        }
        for quota in &changes.quotas {
            self.put_record(["quotas", "account"], format!("{}/{}", quota.kind.noun(), quota.name), Some(quota))
                .await?;
        }
        self.write_runs(changes).await
    }

    async fn write_runs(&mut self, changes: &Changes) -> Result<()> {
        let (mut runs, mut specs, mut notices) = (Vec::new(), Vec::new(), Vec::new());
        // A project can be deleted in the batch in which its last run ends.
        for run in changes.runs.iter().filter(|run| !matches!(changes.projects.get(&run.project), Some(None))) {
            let (status, [duration, cost]) = (run.status(), super::search::figures(run));
            let (parent, item) = run.parent.map(|parent| (parent.sequence, parent.index)).unzip();
            let mut row = values![run.sequence, run.id.to_string(), &run.project, &run.name, &run.user, parent, item];
            let record = serde_json::to_string(run)?;
            row.extend(values![status.is_finished(), status.to_string(), run.finished_at(), record, duration, cost]);
            runs.push((run.sequence, row));
            if changes.submitted.contains(&run.id) && run.has_own_spec() || changes.respecified.contains(&run.id) {
                specs.push(values![run.sequence, serde_json::to_string(&run.spec)?]);
            }
            notices
                .extend(run.notify_url().filter(|_| status.is_finished()).map(|url| values![run.sequence, url, 0_i64]));
        }
        // A parent comes before its items, and new rows go at the end of the table.
        runs.sort_unstable_by_key(|(sequence, _)| *sequence);
        self.insert(
            "runs (sequence, id, project, name, user_name, parent, item, finished, status, finished_at, record, duration, cost)",
            runs.into_iter().map(|(_, row)| row).collect(),
            "ON CONFLICT (sequence) DO UPDATE SET finished = excluded.finished, status = excluded.status,
                finished_at = excluded.finished_at, record = excluded.record, duration = excluded.duration, cost = excluded.cost",
        )
        .await?;
        self.insert("specs (run, spec)", specs, "ON CONFLICT (run) DO UPDATE SET spec = excluded.spec").await?;
        self.insert("notices (run, url, due)", notices, "ON CONFLICT DO NOTHING").await
    }

    async fn for_runs(&mut self, statement: &str, ids: &[RunId]) -> Result<()> {
        let sql = format!("{statement} WHERE finished = 1 AND id IN {}", placeholders(1, 1, ids.len()));
        self.execute(&sql, ids.iter().map(|id| id.to_string().into()).collect()).await
    }

    async fn write(&mut self, write: &Write) -> Result<()> {
        match write {
            Write::DeleteRuns(ids) => self.for_runs("DELETE FROM runs", ids).await,
            Write::LogsRemoved(ids) => self.for_runs("UPDATE runs SET has_logs = 0", ids).await,
            Write::ForgetEvents(last) => self.execute("DELETE FROM events WHERE sequence <= $1", values![*last]).await,
            Write::Keepsake(name, sealed) => self.put(["keepsakes", "name", "sealed"], name, sealed.clone()).await,
            // One with no trouble has been delivered.
            Write::Notice(notice) if notice.trouble.is_none() => {
                self.execute("DELETE FROM notices WHERE run = $1", values![notice.run.sequence]).await
            }
            Write::Notice(notice) => {
                let cells = values![notice.run.sequence, notice.due, notice.tries, notice.trouble.as_ref()];
                self.execute("UPDATE notices SET due = $2, tries = $3, trouble = $4 WHERE run = $1", cells).await
            }
            Write::Secret(StoredSecret { project, name, sealed: None, .. }) => {
                self.execute("DELETE FROM secrets WHERE project = $1 AND name = $2", values![project, name]).await
            }
            Write::Secret(StoredSecret { project, name, sealed, updated_at }) => {
                let upsert = "INSERT INTO secrets (project, name, sealed, updated_at) VALUES ($1, $2, $3, $4)
                    ON CONFLICT (project, name) DO UPDATE SET sealed = $3, updated_at = $4";
                self.execute(upsert, values![project, name, sealed.as_ref(), *updated_at]).await
            }
            Write::Keys(keys) => {
                self.execute("DELETE FROM data_keys", values![]).await?;
                let insert =
                    format!("INSERT INTO data_keys (wrapped, created_at) VALUES {}", placeholders(1, keys.len(), 2));
                self.execute(&insert, keys.iter().flat_map(|key| values![&key.wrapped, key.created_at]).collect()).await
            }
        }
    }
}

impl Connection {
    /// Oldest first.
    pub async fn data_keys(&mut self) -> Result<Vec<WrappedKey>> {
        let rows = self.rows("SELECT wrapped, created_at FROM data_keys ORDER BY created_at", values![]).await?;
        Ok(rows.into_iter().map(|(wrapped, at)| WrappedKey { wrapped, created_at: timestamp(at) }).collect())
    }

    /// By name, and sealed.
    pub async fn keepsakes(&mut self) -> Result<BTreeMap<String, String>> {
        Ok(self.rows("SELECT name, sealed FROM keepsakes", values![]).await?.into_iter().collect())
    }
}
