//! One connection to SQLite or PostgreSQL. All that differs between the two is here; statements are written once, with `$1`.

use std::{path::PathBuf, str::FromStr, time::Duration};

use anyhow::{Context, Result};
use berth_protocol::{secret::Secret, time::Timestamp};
use futures_util::TryStreamExt;
use sqlx::{
    AssertSqlSafe, Column, ConnectOptions, FromRow, PgConnection, Row as _, SqliteConnection,
    postgres::{PgConnectOptions, PgRow},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteRow, SqliteSynchronous},
};

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const WRITER_PRAGMAS: [(&str, &str); 3] = [
    // A statement of several rows would else write its undo log to a temporary file.
    ("temp_store", "MEMORY"),
    // 32 MiB, filled only under load. With less, one batch spills its own pages before it commits.
    ("cache_size", "-32768"),
    // Pages. One batch can touch the default 1,000, and each would then be written and synced twice.
    ("wal_autocheckpoint", "8192"),
];

#[derive(Clone, Debug)]
pub enum Database {
    Sqlite(PathBuf),
    /// Its URL.
    Postgres(Secret),
}

pub enum Connection {
    Sqlite(SqliteConnection),
    Postgres(PgConnection),
}

/// Marks an error after which the connection is of no use, and a commit may or may not have happened.
#[derive(Debug)]
pub struct Away;

impl std::fmt::Display for Away {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the database is out of reach")
    }
}

#[derive(Clone)]
pub enum Value {
    Text(Option<String>),
    Integer(Option<i64>),
}

macro_rules! conversions {
    ($($kind:ident from $from:ty: $convert:expr;)*) => {$(
        impl From<$from> for Value {
            fn from(value: $from) -> Self {
                Some(value).into()
            }
        }

        impl From<Option<$from>> for Value {
            fn from(value: Option<$from>) -> Self {
                Self::$kind(value.map($convert))
            }
        }
    )*};
}

// PostgreSQL's text cannot hold a NUL. JSON escapes it, so only a name that is being looked for can have one.
conversions! {
    Text from &str: |text| text.replace('\0', "\u{fffd}");
    Text from &String: |text| text.replace('\0', "\u{fffd}");
    Text from String: |text| text.replace('\0', "\u{fffd}");
    Integer from i64: i64::from;
    Integer from u32: i64::from;
    Integer from bool: i64::from;
    Integer from Timestamp: |time| time.0.try_into().unwrap_or(i64::MAX);
}

macro_rules! values {
    ($($value:expr),* $(,)?) => { vec![$($crate::store::sql::Value::from($value)),*] };
}
pub(crate) use values;

/// Such as `($3, $4), ($5, $6)`.
pub fn placeholders(first: usize, rows: usize, columns: usize) -> String {
    let row =
        |row| (0..columns).map(|column| format!("${}", first + row * columns + column)).collect::<Vec<_>>().join(", ");
    (0..rows).map(|number| format!("({})", row(number))).collect::<Vec<_>>().join(", ")
}

pub trait Row: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin {}

impl<T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin> Row for T {}

/// Any row by the names of its columns, without the nulls.
pub type Record = serde_json::Map<String, serde_json::Value>;

/// Runs the same code for either kind of connection.
macro_rules! either {
    ($self:ident, |$connection:ident| $work:expr) => {
        match $self {
            Self::Sqlite($connection) => $work.map_err(anyhow::Error::from),
            Self::Postgres($connection) => $work.map_err(classify),
        }
    };
}

macro_rules! bound {
    ($query:expr, $values:expr) => {
        $values.into_iter().fold($query, |query, value| match value {
            Value::Text(text) => query.bind(text),
            Value::Integer(integer) => query.bind(integer),
        })
    };
}

/// The classes of SQLSTATE for a broken connection, a transaction that was ended for us or is read-only, and a shutdown.
fn classify(error: sqlx::Error) -> anyhow::Error {
    let is_away = match error.as_database_error().and_then(|error| error.code()) {
        Some(code) => ["08", "25", "57"].iter().any(|class| code.starts_with(class)),
        None => matches!(error, sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_)),
    };
    // sqlx would add a line of PostgreSQL's source, and say an I/O error twice.
    let plain =
        anyhow::Error::msg(error.as_database_error().map_or_else(|| error.to_string(), |error| error.message().into()));
    if is_away { plain.context(Away) } else { plain }
}

impl Database {
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    /// Has no password.
    pub fn describe(&self) -> String {
        match self {
            Self::Sqlite(path) => format!("the database {}", path.display()),
            Self::Postgres(url) => PgConnectOptions::from_str(&url.0).map_or("`database`".into(), |options| {
                format!(
                    "the database {} at {}:{}",
                    options.get_database().unwrap_or(options.get_username()),
                    options.get_host(),
                    options.get_port()
                )
            }),
        }
    }

    /// A commit is on disk when it returns, and readers never wait for one.
    pub async fn connect(&self, may_write: bool) -> Result<Connection> {
        match self {
            Self::Sqlite(path) => {
                let options = SqliteConnectOptions::new().filename(path).synchronous(SqliteSynchronous::Full);
                let options = if may_write {
                    let writer = options.create_if_missing(true).journal_mode(SqliteJournalMode::Wal);
                    WRITER_PRAGMAS.into_iter().fold(writer, |options, (name, value)| options.pragma(name, value))
                } else {
                    options.read_only(true)
                };
                Ok(Connection::Sqlite(options.disable_statement_logging().connect().await?))
            }
            Self::Postgres(url) => {
                let options = PgConnectOptions::from_str(&url.0)?.application_name("berth").disable_statement_logging();
                let connected = tokio::time::timeout(CONNECT_LIMIT, options.connect())
                    .await
                    .context("it does not answer")
                    .context(Away)?;
                let mut connection = Connection::Postgres(connected.map_err(classify)?);
                connection.script("SET client_min_messages = warning").await.map(|()| connection)
            }
        }
    }

    /// SQLite keeps no statistics here, and would choose a worse one.
    pub fn by_index(&self, name: &str) -> String {
        if self.is_shared() { String::new() } else { format!("INDEXED BY {name}") }
    }

    /// Likewise, for the primary key.
    pub fn by_key(&self) -> &'static str {
        if self.is_shared() { "" } else { "NOT INDEXED" }
    }
}

impl Connection {
    /// Gives how many rows it changed. No user's text may be part of `sql`.
    pub async fn execute(&mut self, sql: &str, values: Vec<Value>) -> Result<u64> {
        either!(self, |connection| bound!(sqlx::query(AssertSqlSafe(sql)), values)
            .execute(connection)
            .await
            .map(|done| done.rows_affected()))
    }

    pub async fn rows<T: Row>(&mut self, sql: &str, values: Vec<Value>) -> Result<Vec<T>> {
        either!(self, |connection| bound!(sqlx::query_as(AssertSqlSafe(sql)), values).fetch_all(connection).await)
    }

    /// One at a time, in bounded memory.
    pub async fn each(&mut self, sql: &str, mut take: impl FnMut(Record) -> std::io::Result<()>) -> Result<()> {
        either!(self, |connection| {
            let rows = sqlx::query(AssertSqlSafe(sql)).fetch(connection);
            let visit = rows.try_for_each(|row| {
                let value = |place: usize| {
                    let integer = row.try_get::<Option<i64>, _>(place).map(|integer| integer.map(Into::into));
                    integer.or_else(|_| row.try_get::<Option<String>, _>(place).map(|text| text.map(Into::into)))
                };
                let cells = row.columns().iter().filter_map(|column| {
                    Some(value(column.ordinal()).transpose()?.map(|value| (column.name().to_owned(), value)))
                });
                let record: sqlx::Result<Record> = cells.collect();
                std::future::ready(
                    record.and_then(|record| take(record).map_err(|error| sqlx::Error::Decode(error.into()))),
                )
            });
            visit.await
        })
    }

    pub async fn script(&mut self, sql: &str) -> Result<()> {
        either!(self, |connection| sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await.map(drop))
    }

    pub async fn change_schema(&mut self, sql: &str) -> Result<()> {
        match self {
            Self::Sqlite(_) => self.script(sql).await,
            Self::Postgres(_) => self.script(&sql.replace(" INTEGER", " BIGINT").replace(") STRICT;", ");")).await,
        }
    }

    pub async fn tables(&mut self) -> Result<Vec<String>> {
        let catalogue = match self {
            Self::Sqlite(_) => "SELECT name FROM sqlite_schema WHERE type = 'table'",
            Self::Postgres(_) => "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()",
        };
        Ok(self.rows(catalogue, Vec::new()).await?.into_iter().map(|(name,)| name).collect())
    }

    /// By hand: SQLite rolls back by itself on a full disk, and sqlx's count of open transactions would not follow.
    pub async fn begin(&mut self) -> Result<()> {
        self.script(if matches!(self, Self::Sqlite(_)) { "BEGIN IMMEDIATE" } else { "BEGIN" }).await
    }

    /// All that is read from here on is of one moment.
    pub async fn begin_reading(&mut self) -> Result<()> {
        self.script(if matches!(self, Self::Sqlite(_)) {
            "BEGIN"
        } else {
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        })
        .await
    }

    /// Commits if all went well.
    pub async fn end(&mut self, mut written: Result<()>) -> Result<()> {
        if written.is_ok() {
            written = self.script("COMMIT").await;
        }
        if written.is_err() {
            let _ = self.script("ROLLBACK").await;
        }
        written
    }
}
