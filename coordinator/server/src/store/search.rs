//! Finds a page of runs among many, at a cost that does not grow with their number.
//!
//! SQLite has no statistics here, so the index is chosen by counting: a filter that few runs pass is read whole and
//! sorted, and otherwise the order's own index is walked until the page is full.

use std::fmt;

use anyhow::Result;
use berth_core::Run;
use berth_protocol::{offer::Dollars, overview::RunOrder, time::Timestamp};

use super::{
    Store,
    sql::{Value, placeholders, values},
};

const FEW: usize = 1000;
const NAMES_AT_ONCE: u32 = 20_000;

pub struct Search {
    pub statuses: Option<Vec<String>>,
    pub user: Option<String>,
    pub projects: Option<Vec<String>>,
    pub name_part: Option<String>,
    pub order: RunOrder,
    pub is_ascending: bool,
    /// The last that is left out.
    pub from: Option<Cursor>,
}

/// A place in an order.
pub struct Cursor {
    sequence: i64,
    key: String,
}

/// A run's `duration` and `cost` in the store. What still grows sorts above all else, and is not written again as it does.
pub fn figures(run: &Run) -> [i64; 2] {
    let (view, stored) = (run.view(), |figure: u64| i64::try_from(figure).unwrap_or(i64::MAX));
    let duration = match (view.started_at, view.finished_at) {
        (Some(start), Some(end)) => stored(end.0.saturating_sub(start.0)),
        (Some(Timestamp(start)), None) => i64::MAX - stored(start),
        (None, _) => -1,
    };
    [
        duration,
        if view.price > 0.0 { i64::MAX } else { stored(Dollars::try_from(view.cost).map_or(0, Dollars::millionths)) },
    ]
}

/// With its index.
fn column(order: RunOrder) -> (&'static str, &'static str) {
    match order {
        RunOrder::Submitted => ("sequence", "roots"),
        RunOrder::Name => ("name", "roots_by_name"),
        RunOrder::Status => ("status", "roots_by_status"),
        RunOrder::User => ("user_name", "roots_by_user"),
        RunOrder::Duration => ("duration", "roots_by_duration"),
        RunOrder::Cost => ("cost", "roots_by_cost"),
    }
}

fn is_text(order: RunOrder) -> bool {
    matches!(order, RunOrder::Name | RunOrder::Status | RunOrder::User)
}

impl Cursor {
    pub fn at(run: &Run, order: RunOrder) -> Self {
        let key = match order {
            RunOrder::Submitted => run.sequence.to_string(),
            RunOrder::Name => run.name.clone(),
            RunOrder::Status => run.status().to_string(),
            RunOrder::User => run.user.clone(),
            RunOrder::Duration => figures(run)[0].to_string(),
            RunOrder::Cost => figures(run)[1].to_string(),
        };
        Self { sequence: run.sequence, key }
    }

    pub fn parse(text: &str, order: RunOrder) -> Option<Self> {
        let (sequence, key) = text.split_once('.').filter(|(_, key)| is_text(order) || key.parse::<i64>().is_ok())?;
        Some(Self { sequence: sequence.parse().ok()?, key: key.into() })
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.sequence, self.key)
    }
}

/// No index finds part of a name, and a scan of these takes a hundredth of the time of the table's. Deleted runs linger.
#[derive(Default)]
pub struct Names {
    /// In lower case, each with a newline after it.
    text: Vec<u8>,
    /// Where each starts, and its run's sequence.
    runs: Vec<(usize, i64)>,
}

impl Names {
    /// The newest first, and no more than are few.
    fn having(&self, part: &str) -> Vec<i64> {
        let (mut found, finder) = (Vec::new(), memchr::memmem::Finder::new(part));
        // Only a forward search is vectorised.
        for (number, block) in self.runs.chunks(FEW).enumerate().rev() {
            let end = self.runs.get((number + 1) * FEW).map_or(self.text.len(), |(start, _)| *start);
            let run_at = |place| block[block.partition_point(|(start, _)| *start <= block[0].0 + place) - 1].1;
            let mut here: Vec<_> = finder.find_iter(&self.text[block[0].0..end]).map(run_at).collect();
            here.dedup();
            found.extend(here.into_iter().rev());
            if found.len() >= FEW {
                break;
            }
        }
        found.truncate(FEW);
        found
    }
}

impl Store {
    /// They are read again by the next search.
    pub async fn forget_names(&self) {
        *self.names.lock().await = Names::default();
    }

    async fn sequences_with(&self, part: &str) -> Result<Vec<i64>> {
        let mut names = self.names.lock().await;
        let newer = format!(
            "SELECT sequence, name FROM runs {} WHERE parent IS NULL AND sequence > $1 ORDER BY sequence LIMIT $2",
            self.database.by_index("roots")
        );
        loop {
            let rows: Vec<(i64, String)> =
                self.rows(&newer, values![names.runs.last().map_or(0, |(_, last)| *last), NAMES_AT_ONCE]).await?;
            for (sequence, name) in &rows {
                let start = names.text.len();
                names.runs.push((start, *sequence));
                names.text.extend(name.to_ascii_lowercase().bytes().chain([b'\n']));
            }
            if rows.len() < NAMES_AT_ONCE as usize {
                return Ok(names.having(part));
            }
        }
    }

    async fn count_few(&self, column: &str, index: &str, wanted: &[String]) -> Result<usize> {
        let (index, list) = (self.database.by_index(index), placeholders(1, 1, wanted.len()));
        let count = format!(
            "SELECT count(*) FROM (SELECT 1 FROM runs {index} WHERE parent IS NULL AND {column} IN {list} LIMIT {FEW}) AS few"
        );
        let rows: Vec<(i64,)> = self.rows(&count, wanted.iter().map(Value::from).collect()).await?;
        Ok(rows.first().map_or(0, |(count,)| usize::try_from(*count).unwrap_or(FEW)))
    }

    /// Without items and replicas.
    pub async fn search(&self, search: &Search, limit: usize) -> Result<Vec<Run>> {
        let (key, ordered) = column(search.order);
        let (mut conditions, mut cells) = (vec!["parent IS NULL".to_owned()], Vec::new());
        // How many rows each way would read at most, and its index. With none, rows are found by their sequence.
        let mut ways = vec![(FEW + 1, Some(ordered))];
        let filters = [
            ("status", "roots_by_status", search.statuses.as_deref()),
            ("user_name", "roots_by_user", search.user.as_ref().map(std::slice::from_ref)),
            ("project", "runs_by_project", search.projects.as_deref()),
        ];
        for (column, index, wanted) in
            filters.into_iter().filter_map(|(column, index, wanted)| Some((column, index, wanted?)))
        {
            let count = if wanted.is_empty() { 0 } else { self.count_few(column, index, wanted).await? };
            if count == 0 {
                return Ok(Vec::new());
            }
            let is_in_order = wanted.len() == 1 && search.order == RunOrder::Submitted;
            ways.extend((count < FEW || is_in_order).then_some((count, Some(index))));
            conditions.push(format!("{column} IN {}", placeholders(cells.len() + 1, 1, wanted.len())));
            cells.extend(wanted.iter().map(Value::from));
        }
        if let Some(part) = search.name_part.as_deref().map(str::to_ascii_lowercase) {
            let found = if part.contains(char::is_control) { Vec::new() } else { self.sequences_with(&part).await? };
            let Some(newest) = found.first() else { return Ok(Vec::new()) };
            if found.len() < FEW {
                ways = vec![(found.len(), None)];
                conditions
                    .push(format!("sequence IN ({})", found.iter().map(i64::to_string).collect::<Vec<_>>().join(",")));
            } else {
                // A name has no other character that LIKE gives a meaning.
                cells.extend(values![format!("%{}%", part.replace('_', "!_")), *newest]);
                conditions.push(format!(
                    "lower(name) LIKE ${} ESCAPE '!' AND sequence <= ${}",
                    cells.len() - 1,
                    cells.len()
                ));
            }
        }
        let (beyond, direction) = if search.is_ascending { ('>', "ASC") } else { ('<', "DESC") };
        let by_key = search.order != RunOrder::Submitted;
        if let Some(Cursor { sequence, key: last }) = &search.from {
            cells.push((*sequence).into());
            let place = cells.len();
            cells.extend(
                by_key.then(|| if is_text(search.order) { last.into() } else { last.parse::<i64>().ok().into() }),
            );
            conditions.push(if by_key {
                format!("({key}, sequence) {beyond} (${}, ${place})", place + 1)
            } else {
                format!("sequence {beyond} ${place}")
            });
        }
        let index = ways.into_iter().min().and_then(|(_, index)| index);
        let index = index.map_or_else(|| self.database.by_key().into(), |index| self.database.by_index(index));
        let order =
            if by_key { format!("{key} {direction}, sequence {direction}") } else { format!("sequence {direction}") };
        // Sorting the records themselves would read them all.
        let page = format!(
            "SELECT sequence FROM runs {index} WHERE {} ORDER BY {order} LIMIT {limit}",
            conditions.join(" AND ")
        );
        self.records(&format!("SELECT record FROM runs WHERE sequence IN ({page}) ORDER BY {order}"), cells).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_found_newest_first_and_once_each() {
        let mut names = Names::default();
        for sequence in 1..=2500 {
            names.runs.push((names.text.len(), sequence));
            names.text.extend(format!("run-run-{sequence}\n").bytes());
        }
        assert_eq!(names.having("-100"), [1009, 1008, 1007, 1006, 1005, 1004, 1003, 1002, 1001, 1000, 100]);
        assert_eq!(names.having("run"), (1501..=2500).rev().collect::<Vec<_>>());
        assert!(names.having("2501").is_empty());
    }
}
