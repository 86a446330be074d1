//! The database, as those who read it see it.

pub mod lease;
pub mod schema;
pub mod search;
pub mod sql;
mod writer;

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
use berth_core::Run;
use berth_protocol::{
    api::Status,
    event::{Entry, EventQuery, Topic},
    id::RunId,
    items::Items,
    spec::RunSpec,
    time::Timestamp,
    upload::Hash,
};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use self::sql::{Away, Connection, Database, Row, Value, placeholders, values};
pub use self::writer::{Write, Writer};
use crate::notify::Notice;

const READERS: usize = 4;

/// Runs come from here without their spec.
pub struct Store {
    database: Database,
    idle: Mutex<Vec<Connection>>,
    readers: Semaphore,
    names: tokio::sync::Mutex<search::Names>,
}

#[derive(Clone, Copy)]
pub enum Which {
    All,
    Unfinished,
    Only(Status),
}

fn parse<T: DeserializeOwned>((json,): (String,)) -> Result<T> {
    Ok(serde_json::from_str(&json)?)
}

fn timestamp(millis: i64) -> Timestamp {
    Timestamp(millis.unsigned_abs())
}

impl Store {
    pub fn new(database: Database) -> Self {
        Self { database, idle: Mutex::default(), readers: Semaphore::new(READERS), names: Default::default() }
    }

    async fn rows<T: Row>(&self, sql: &str, values: Vec<Value>) -> Result<Vec<T>> {
        let (_reader, idle) =
            (self.readers.acquire().await?, || self.idle.lock().unwrap_or_else(PoisonError::into_inner));
        loop {
            let used = idle().pop();
            let is_new = used.is_none();
            let mut connection = if let Some(used) = used { used } else { self.database.connect(false).await? };
            match connection.rows(sql, values.clone()).await {
                // It was closed while it lay idle.
                Err(error) if !is_new && error.is::<Away>() => {}
                rows => return rows.inspect(|_| idle().push(connection)),
            }
        }
    }

    async fn records<T: DeserializeOwned>(&self, sql: &str, values: Vec<Value>) -> Result<Vec<T>> {
        self.rows(sql, values).await?.into_iter().map(parse).collect()
    }

    /// By id, or else the newest of that name.
    pub async fn find(&self, project: &str, id_or_name: &str) -> Result<Option<Run>> {
        if let Ok(id) = id_or_name.parse()
            && let Some(run) = self.run(id).await?.filter(|run| run.project == project)
        {
            return Ok(Some(run));
        }
        let newest = "SELECT record FROM runs WHERE project = $1 AND name = $2 ORDER BY sequence DESC LIMIT 1";
        Ok(self.records(newest, values![project, id_or_name]).await?.pop())
    }

    pub async fn run(&self, id: RunId) -> Result<Option<Run>> {
        Ok(self.records("SELECT record FROM runs WHERE id = $1", values![id.to_string()]).await?.pop())
    }

    pub async fn spec(&self, run: &Run) -> Result<Option<Arc<RunSpec>>> {
        let owner = run.parent.filter(|_| !run.has_own_spec()).map_or(run.sequence, |parent| parent.sequence);
        Ok(self.records("SELECT spec FROM specs WHERE run = $1", values![owner]).await?.pop())
    }

    /// Newest first. `parent` is the sequence of the run whose items are wanted.
    pub async fn list(
        &self,
        project: &str,
        parent: Option<i64>,
        which: Which,
        before: i64,
        limit: u32,
    ) -> Result<Vec<Run>> {
        let (index, state) = match which {
            Which::All => ("runs_by_project", String::new()),
            Which::Unfinished => ("unfinished_runs", "AND finished = 0".into()),
            Which::Only(status) => ("runs_by_project", format!("AND status = '{status}'")),
        };
        let (index, kin) = (self.database.by_index(index), if parent.is_some() { "= $4" } else { "IS NULL" });
        let page = format!(
            "SELECT record FROM runs {index} WHERE project = $1 AND parent {kin} AND sequence < $2 {state} ORDER BY sequence DESC LIMIT $3"
        );
        self.records(&page, values![project, before, limit].into_iter().chain(parent.map(Value::from)).collect()).await
    }

    /// Those that have finished, and either succeeded or not.
    pub async fn finished_items(&self, array: &Run, have_succeeded: bool) -> Result<Items> {
        let is = if have_succeeded { "=" } else { "<>" };
        let select = format!("SELECT item FROM runs WHERE parent = $1 AND finished = 1 AND status {is} 'succeeded'");
        let rows: Vec<(i64,)> = self.rows(&select, values![array.sequence]).await?;
        Ok(rows.into_iter().filter_map(|(index,)| u32::try_from(index).ok()).collect())
    }

    /// `for_logs` gives those that still have them, items included. Otherwise items are left to go with their parent.
    pub async fn ended_before(&self, time: Timestamp, for_logs: bool, limit: u32) -> Result<Vec<Run>> {
        let which = if for_logs { "has_logs = 1" } else { "has_logs IN (0, 1) AND parent IS NULL" };
        self.records(
            &format!("SELECT record FROM runs WHERE finished = 1 AND {which} AND finished_at < $1 LIMIT $2"),
            values![time, limit],
        )
        .await
    }

    /// Of the runs that ended from that time on, each with its project.
    pub async fn uploads_since(&self, time: Timestamp) -> Result<BTreeSet<(String, Hash)>> {
        let page = "SELECT sequence, project, spec FROM runs JOIN specs ON run = sequence
            WHERE sequence > $1 AND finished = 1 AND finished_at >= $2 AND spec LIKE '%\"manifest\"%' ORDER BY sequence LIMIT 200";
        let (mut manifests, mut after) = (BTreeSet::new(), 0);
        while let rows @ [.., (last, ..)] = &self.rows::<(i64, String, String)>(page, values![after, time]).await?[..] {
            after = *last;
            for (_, project, spec) in rows {
                manifests.extend(
                    serde_json::from_str::<RunSpec>(spec)?
                        .uploads
                        .iter()
                        .map(|upload| (project.clone(), upload.manifest)),
                );
            }
        }
        Ok(manifests)
    }

    pub async fn has_logs(&self, run: &Run) -> Result<bool> {
        Ok(self.rows::<(i64,)>("SELECT has_logs FROM runs WHERE sequence = $1", values![run.sequence]).await? != [(0,)])
    }

    /// Oldest first. With no `projects`, of all of them and of the coordinator itself.
    pub async fn events(&self, projects: Option<&[String]>, wanted: &EventQuery, limit: u32) -> Result<Vec<Entry>> {
        let (index, its_rows) = match wanted {
            EventQuery { name: Some(_), .. } => (self.database.by_index("events_by_name"), ""),
            EventQuery { topic: Some(topic), .. } if *topic != Topic::Run => {
                (self.database.by_index("events_by_topic"), "AND topic <> 'run'")
            }
            EventQuery { user: Some(_), .. } => (self.database.by_index("events_by_user"), ""),
            _ => (String::new(), ""),
        };
        let mut sql =
            format!("SELECT record FROM events {index} WHERE sequence > $1 AND sequence < $4 AND at >= $2 {its_rows}");
        let mut values = values![
            wanted.after.unwrap_or(0),
            wanted.since.unwrap_or_default(),
            limit,
            wanted.before.unwrap_or(i64::MAX)
        ];
        match projects {
            Some([]) => return Ok(Vec::new()),
            Some(projects) => {
                sql += &format!(" AND audience IN {}", placeholders(values.len() + 1, 1, projects.len()));
                values.extend(projects.iter().map(Value::from));
            }
            None => {}
        }
        let topic = wanted.topic.map(|topic| topic.to_string());
        for (column, value) in
            [("project", &wanted.project), ("user_name", &wanted.user), ("name", &wanted.name), ("topic", &topic)]
        {
            if let Some(value) = value {
                values.push(value.into());
                sql += &format!(" AND {column} = ${}", values.len());
            }
        }
        let order = if wanted.after.is_some() { "ASC" } else { "DESC" };
        let mut events: Vec<Entry> = self.records(&format!("{sql} ORDER BY sequence {order} LIMIT $3"), values).await?;
        events.sort_by_key(|event| event.sequence);
        Ok(events)
    }

    /// The soonest first.
    pub async fn notices(&self, limit: u32) -> Result<Vec<Notice>> {
        let soonest = "SELECT record, url, due, tries FROM notices JOIN runs ON run = sequence WHERE due IS NOT NULL ORDER BY due LIMIT $1";
        let notice = |(record, url, due, tries): (String, String, i64, i64)| {
            Ok(Notice {
                run: parse((record,))?,
                url,
                due: Some(timestamp(due)),
                tries: tries.try_into()?,
                trouble: None,
            })
        };
        self.rows(soonest, values![limit]).await?.into_iter().map(notice).collect()
    }

    /// Why its `notify` has not been delivered.
    pub async fn notice_trouble(&self, run: &Run) -> Result<Option<String>> {
        let trouble =
            self.rows("SELECT trouble FROM notices WHERE run = $1 AND trouble IS NOT NULL", values![run.sequence]);
        Ok(trouble.await?.pop().map(|(trouble,)| trouble))
    }
}

#[cfg(test)]
mod tests;
