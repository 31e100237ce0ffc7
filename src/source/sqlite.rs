//! SQLite: one connection, in one read-only transaction.

use std::cmp::Ordering;
use std::iter::once;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use chrono::DateTime;
use rusqlite::config::DbConfig;
use rusqlite::types::ValueRef;
use rusqlite::{ErrorCode, OpenFlags};

use super::filter::{earliest_reading, offset_millis};
use super::hooks::Hooks;
use super::sql::{self, Template};
use super::{Batch, Connection, Described, Opened, Request, Settled, Sink, Statement};
use crate::error::{Error, Result, excerpt};
use crate::interval::iso;
use crate::job::{Relation, Sql};
use crate::schema::quote;
use crate::schema::{Schema, TimeFormat};
use crate::transform::{Pinner, Scalar, Window, instant_of};

/// SQLite has no time type. Text that is compared under this collation is compared as the time it spells.
const TIME_COLLATION: &str = "segmill_time";

pub struct Sqlite {
    connection: rusqlite::Connection,
    /// Text that a bound was compared with and that is no time. A collation cannot fail a query itself.
    incomparable: Arc<OnceLock<Error>>,
    /// Set once its `after` hook is owed.
    hooks: Option<(Hooks, Schema)>,
}

pub fn open(path: &Path, source: &Sql, request: &Request) -> Result<Opened> {
    // SQLite has no clock of its own, and does not show its open transactions.
    let now = chrono::Utc::now().timestamp_millis();
    let until = match request.schema.columns[0].format {
        Some(TimeFormat::Epoch { .. }) => now,
        _ => earliest_reading(now, request.schema.zone, offset_millis(chrono::Local, now)),
    };
    let mut sqlite = Sqlite::open(path, request.pinned, !request.hooks.is_empty())?;
    sqlite.hooks = Some((request.hooks.clone(), request.pinned.clone()));
    request.hooks.run_before(|instant| literal(instant, request.pinned), |sql| sqlite.execute(sql))?;
    sqlite.execute("PRAGMA query_only = ON; BEGIN")?;
    let sources = match &source.relation {
        Relation::Table(table) => vec![(format!("SELECT * FROM {}", quote(table)), request.window())],
        Relation::Query(query) => {
            if Template::new(query).has_bounds() {
                refuse_digit_patterns(request.pinned)?;
            }
            sql::queries(query, request, |instant| literal(instant, request.pinned))
        }
    };
    let columns = {
        let described = sqlite.connection.prepare(&sources[0].0).map_err(failure)?;
        let names: Vec<&str> = described.column_names().collect();
        let positions = sql::find_columns(request, &source.relation, &names)?;
        positions.into_iter().map(|position| quote(names[position])).collect::<Vec<_>>().join(", ")
    };
    let statement = |(query, window): (String, Window)| {
        let from = match &source.relation {
            Relation::Table(table) => quote(table),
            Relation::Query(_) => sql::subquery(&query),
        };
        Statement { sql: format!("SELECT {columns} FROM {from}"), window }
    };
    Ok(Opened {
        statements: sources.into_iter().map(statement).collect(),
        connections: vec![Box::new(sqlite)],
        settled: Settled { until, unseen: Vec::new() },
        tables: Vec::new(),
        is_shared_out: false,
    })
}

/// SQLite holds any value in any column, so no declared type is believed.
pub fn describe(path: &Path, relation: &Relation, schema: &Schema) -> Result<Vec<Described>> {
    let sqlite = Sqlite::open(path, schema, false)?;
    let (query, table) = match relation {
        Relation::Table(table) => (format!("SELECT * FROM {}", quote(table)), table.as_str()),
        Relation::Query(query) => (sql::unbounded(query, |instant| literal(instant, schema)), ""),
    };
    let describe = |name: &str| {
        let is_key = "SELECT count(*) FROM pragma_table_info(?) WHERE name = ? AND pk > 0";
        let is_key = sqlite.connection.query_row(is_key, [table, name], |row| row.get(0)).map_err(failure)?;
        Ok(Described { name: name.to_owned(), declared: None, is_key })
    };
    sqlite.connection.prepare(&query).map_err(failure)?.column_names().map(describe).collect()
}

pub fn literal(millis: i64, schema: &Schema) -> String {
    match schema.time_format() {
        Some(TimeFormat::Epoch { unit_micros }) => format!("({})", millis * 1000 / unit_micros),
        _ => format!("('{}' COLLATE {TIME_COLLATION})", iso(millis)),
    }
}

/// Times such as 2026030110 may be held as integers, which SQLite ranks below all text without consulting a collation.
fn refuse_digit_patterns(schema: &Schema) -> Result<()> {
    let Some(TimeFormat::Pattern { text, items }) = schema.time_format() else { return Ok(()) };
    let mut sample = String::new();
    let written = DateTime::UNIX_EPOCH.format_with_items(items.iter()).write_to(&mut sample);
    if written.is_ok() && sample.parse::<f64>().is_ok() {
        return Err(Error::usage(format!(
            "SQLite cannot compare times written as `{text}` with {{{{start}}}} and {{{{end}}}}: \
             remove them, and segmill filters the rows itself"
        )));
    }
    Ok(())
}

impl Sqlite {
    pub fn open(path: &Path, schema: &Schema, may_write: bool) -> Result<Self> {
        let access = if may_write { OpenFlags::SQLITE_OPEN_READ_WRITE } else { OpenFlags::SQLITE_OPEN_READ_ONLY };
        let flags = access | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = rusqlite::Connection::open_with_flags(path, flags).map_err(failure)?;
        connection.busy_timeout(Duration::from_secs(30)).map_err(failure)?;
        // Otherwise a misspelt "column" is taken for a string, and loads as one.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false).map_err(failure)?;

        let incomparable = Arc::new(OnceLock::new());
        let (noted, format, zone) = (incomparable.clone(), schema.time_format().cloned(), schema.zone);
        let instant = move |text: &str| {
            let value = Scalar::Text(text);
            let instant = instant_of(&value, format.as_ref(), zone).or_else(|_| instant_of(&value, None, zone));
            let complain =
                |why| Error::data(format!("the query compares {:?} with a time bound: {why}", excerpt(text, 80)));
            instant.map_err(|why| noted.get_or_init(|| complain(why)).clone()).ok()
        };
        let compare = move |a: &str, b: &str| -> Ordering { instant(a).cmp(&instant(b)) };
        connection.create_collation(TIME_COLLATION, compare).map_err(failure)?;
        Ok(Self { connection, incomparable, hooks: None })
    }

    pub fn execute(&self, sql: &str) -> Result<()> {
        self.connection.execute_batch(sql).map_err(failure)
    }
}

impl Drop for Sqlite {
    fn drop(&mut self) {
        let Some((hooks, schema)) = self.hooks.take() else { return };
        // It fails only if no transaction was begun.
        self.execute("PRAGMA query_only = OFF; ROLLBACK").ok();
        hooks.run_after(|instant| literal(instant, &schema), |sql| self.execute(sql));
    }
}

impl Connection for Sqlite {
    fn read(&mut self, sql: &str, pinner: &mut Pinner, sink: Sink) -> Result<()> {
        let mut statement = self.connection.prepare(sql).map_err(failure)?;
        let columns = statement.column_count();
        let mut rows = statement.raw_query();
        let mut bytes = 0;
        while let Some(row) = rows.next().map_err(failure)? {
            if !pinner.admit(&scalar(row.get_ref_unwrap(0))) {
                continue;
            }
            for column in 1..columns {
                let value = row.get_ref_unwrap(column);
                bytes += if let ValueRef::Text(text) | ValueRef::Blob(text) = value { text.len() } else { 8 };
                pinner.extend(column, once(scalar(value)));
            }
            if pinner.rows() == Pinner::FRAME_ROWS || bytes >= Pinner::FRAME_BYTES {
                sink(Batch::take(pinner)?)?;
                bytes = 0;
            }
        }
        self.incomparable.get().cloned().map_or_else(|| sink(Batch::take(pinner)?), Err)
    }
}

fn scalar(value: ValueRef) -> Scalar {
    match value {
        ValueRef::Null => Scalar::Null,
        ValueRef::Integer(value) => Scalar::Int(value),
        ValueRef::Real(value) => Scalar::Float(value),
        ValueRef::Text(bytes) => Scalar::utf8(bytes),
        ValueRef::Blob(bytes) => Scalar::Bytes(bytes),
    }
}

fn failure(error: rusqlite::Error) -> Error {
    let message = match &error {
        rusqlite::Error::SqlInputError { msg, .. } => format!("SQLite: {msg}"),
        other => format!("SQLite: {other}"),
    };
    match error.sqlite_error_code() {
        Some(
            ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked | ErrorCode::SystemIoFailure | ErrorCode::DiskFull,
        ) => Error::unavailable(message),
        Some(ErrorCode::DatabaseCorrupt) => Error::data(message),
        _ => Error::usage(message),
    }
}
