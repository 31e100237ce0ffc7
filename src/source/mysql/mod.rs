//! MySQL and MariaDB: one connection, streaming from one read-only snapshot.

mod session;
mod values;

use chrono_tz::Tz;
use mysql_async::consts::{ColumnFlags, ColumnType};
use mysql_async::prelude::Queryable;
use mysql_async::{Column, Row, Value};

use super::filter::{Clock, TimeFilter, earliest_reading};
use super::{Batch, Connection, Described, Opened, Request, Sink, Statement, sql};
use crate::error::{Error, Result};
use crate::job::{Relation, Server, Sql};
use crate::schema::TimeFormat;
use crate::transform::{Pinner, Scalar, Window};
pub use session::Session;
use session::failure;
use values::{Meaning, declared_type, is_zero_date, scalar};

/// Rows are pinned a column at a time, so they are taken in lots that stay in the processor's cache.
const CACHED_ROWS: usize = 256;
const SHORT_BYTES: usize = 128;

pub fn open(database: &Server, source: &Sql, request: &Request) -> Result<Opened> {
    connect(database, source, request).map_err(|error| error.context(format!("database `{}`", database.name)))
}

fn connect(database: &Server, source: &Sql, request: &Request) -> Result<Opened> {
    let mut session = Session::connect(database)?;
    let settled_until = session.begin(database, &request.hooks)?;
    let sources = |clock: Clock| match &source.relation {
        Relation::Table(table) => vec![(quote_table(table), request.window())],
        Relation::Query(query) => {
            let queries = sql::queries(query, request, |instant| bound(clock, instant));
            queries.into_iter().map(|(query, window)| (sql::subquery(&query), window)).collect()
        }
    };
    let described = columns(&mut session, &sources(UTC)[0].0)?;
    let names: Vec<String> = described.iter().map(|column| column.name_str().into_owned()).collect();
    let positions = sql::find_columns(request, &source.relation, &Vec::from_iter(names.iter().map(String::as_str)))?;
    let select = |&position: &usize| match described[position].column_type() {
        // As it is, a column of bits comes as bytes, and one that is computed as digits.
        ColumnType::MYSQL_TYPE_BIT => format!("CAST({} AS UNSIGNED)", quote(&names[position])),
        _ => quote(&names[position]),
    };
    let selected = positions.iter().map(select).collect::<Vec<_>>().join(", ");

    let time = &described[positions[0]];
    let clock = match (time.column_type(), &request.schema.columns[0].format) {
        (ColumnType::MYSQL_TYPE_TIMESTAMP, _) => Some(UTC),
        (ColumnType::MYSQL_TYPE_DATETIME | ColumnType::MYSQL_TYPE_DATE, _) => Some(Clock::Local(request.schema.zone)),
        (ColumnType::MYSQL_TYPE_LONG | ColumnType::MYSQL_TYPE_LONGLONG, &Some(TimeFormat::Epoch { unit_micros })) => {
            Some(Clock::Epoch { unit_micros })
        }
        _ => None,
    };
    let filter = clock.map(|clock| TimeFilter {
        column: quote(&names[positions[0]]),
        clock,
        nullable: !time.flags().contains(ColumnFlags::NOT_NULL_FLAG),
        may_be_zero: matches!(clock, Clock::Local(_)),
        is_date: time.column_type() == ColumnType::MYSQL_TYPE_DATE,
    });
    let statement = |(from, window): (String, Window)| {
        let condition = filter
            .iter()
            .flat_map(|filter| filter.conditions(window, 1))
            .map(|condition| format!(" WHERE {condition}"));
        Statement { sql: format!("SELECT {selected} FROM {from}{}", String::from_iter(condition)), window }
    };
    let has_instants =
        time.column_type() == ColumnType::MYSQL_TYPE_TIMESTAMP || matches!(clock, Some(Clock::Epoch { .. }));
    let settled_until = match has_instants {
        true => settled_until,
        false => earliest_reading(settled_until, request.schema.zone, session.server_offset()?),
    };
    // A DATETIME has no zone, so a query's bounds must be on the same clock as its times.
    let has_time = request.schema.has_time;
    let clock = clock.filter(|_| has_time).unwrap_or(UTC);
    if matches!(clock, Clock::Local(zone) if zone != Tz::UTC) {
        refuse_doubtful_bounds(&mut session, source, positions[0])?;
    }
    if let (Relation::Query(query), false) = (&source.relation, request.schema.zone == Tz::UTC) {
        refuse_computed_times(&mut session, query)?;
    }
    let statements = sources(clock).into_iter().map(statement).collect();
    Ok(Opened {
        statements,
        connections: vec![Box::new(Reader { session, has_time })],
        settled_until: Some(settled_until),
        tables: Vec::new(),
        is_shared_out: false,
    })
}

/// A bound has no zone. Only a table's own time column shows which clock it will be compared with.
fn refuse_doubtful_bounds(session: &mut Session, source: &Sql, time: usize) -> Result<()> {
    let has_bounds = |sql: &String| sql::Template::new(sql).has_bounds();
    if source.hooks.before.iter().any(has_bounds) {
        return Err(Error::usage("the `before` hook's bounds are in UTC, and the job's times are local")
            .note("Move the bounds into the query, or use a TIMESTAMP as the job's time."));
    }
    if let Relation::Query(query) = &source.relation
        && has_bounds(query)
        && prepare(session, sql::unbounded(query, literal))?[time].schema_ref().is_empty()
    {
        return Err(Error::usage(
            "the query computes its time, so it is not known whether {{start}} and {{end}} should be in UTC or local",
        )
        .note("Select the column that they are compared with as the job's time, and total the rows with [group]."));
    }
    Ok(())
}

/// `FROM_UNIXTIME` gives a DATETIME in the session's zone, and `DATE_ADD` one in its argument's, and they look alike.
fn refuse_computed_times(session: &mut Session, query: &str) -> Result<()> {
    let is_doubtful =
        |column: &Column| column.column_type() == ColumnType::MYSQL_TYPE_DATETIME && column.schema_ref().is_empty();
    match prepare(session, sql::unbounded(query, literal))?.into_iter().find(is_doubtful) {
        Some(column) => Err(Error::usage(format!(
            "the query computes `{}`, so it is not known whether that is in UTC or local",
            column.name_str()
        ))
        .note("If it is local, select CAST(… AS CHAR). If it is in UTC, select UNIX_TIMESTAMP(…) with `format = \"epoch_s\"`.")),
        None => Ok(()),
    }
}

const UTC: Clock = Clock::Local(Tz::UTC);

fn bound(clock: Clock, instant: i64) -> String {
    format!("({})", clock.literal(clock.reading(instant)))
}

/// What `{{start}}` and `{{end}}` become in a hook.
pub fn literal(instant: i64) -> String {
    bound(UTC, instant)
}

pub fn describe(database: &Server, relation: &Relation) -> Result<Vec<Described>> {
    let (from, is_table) = match relation {
        Relation::Table(table) => (quote_table(table), true),
        Relation::Query(query) => (sql::subquery(&sql::unbounded(query, literal)), false),
    };
    let describe = |column: &Column| Described {
        name: column.name_str().into_owned(),
        declared: Some(declared_type(column)),
        is_key: is_table && column.flags().contains(ColumnFlags::PRI_KEY_FLAG),
    };
    Ok(columns(&mut Session::connect(database)?, &from)?.iter().map(describe).collect())
}

fn columns(session: &mut Session, from: &str) -> Result<Vec<Column>> {
    prepare(session, format!("SELECT * FROM {from}"))
}

fn prepare(Session { connection, runtime, .. }: &mut Session, query: String) -> Result<Vec<Column>> {
    Ok(runtime.block_on(connection.prep(query)).map_err(failure)?.columns().to_vec())
}

fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn quote_table(name: &str) -> String {
    name.split('.').map(|step| quote(step.trim_matches('`'))).collect::<Vec<_>>().join(".")
}

struct Reader {
    session: Session,
    has_time: bool,
}

impl Connection for Reader {
    /// A prepared statement's rows come in binary, so no double or time goes through text.
    fn read(&mut self, sql: &str, pinner: &mut Pinner, sink: Sink) -> Result<()> {
        let Session { connection, runtime, .. } = &mut self.session;
        let mut result = runtime.block_on(connection.exec_iter(sql, ())).map_err(failure)?;
        let columns = result.columns().unwrap_or_default();
        // Measuring a value costs more than pinning it, so those that must be short are not measured.
        let long = Vec::from_iter((0..columns.len()).filter(|&at| columns[at].column_length() as usize > SHORT_BYTES));
        let (mut rows, mut has_ended) = (Vec::<Row>::new(), false);
        let (mut taken, mut bytes) = (0, 0);
        while !has_ended {
            let fill = async {
                while rows.len() < CACHED_ROWS && bytes < Pinner::FRAME_BYTES {
                    let Some(row) = result.next().await? else { return Ok(true) };
                    bytes += 16 * columns.len() + long.iter().map(|&at| values::length(row.as_ref(at))).sum::<usize>();
                    rows.push(row);
                }
                Ok(false)
            };
            has_ended = runtime.block_on(fill).map_err(failure)?;
            let mut wanted = Vec::from_iter(0..rows.len());
            for (position, column) in columns.iter().enumerate() {
                let (meaning, value) =
                    (Meaning::of(column), |&row: &usize| rows[row].as_ref(position).unwrap_or(&Value::NULL));
                // Naming the common meanings makes a loop of its own for each, with no choice left inside it.
                macro_rules! extend {
                    ($convert:expr) => {
                        pinner.extend(position, wanted.iter().map(value).map($convert))
                    };
                }
                match meaning {
                    _ if position == 0 => wanted.retain(|row| match value(row) {
                        value if self.has_time && is_zero_date(value) => pinner.admit(&Scalar::Null),
                        value => pinner.admit(&scalar(value, meaning)),
                    }),
                    Meaning::Text => {
                        pinner.extend_text(position, &Vec::from_iter(wanted.iter().map(value).map(values::text)))
                    }
                    Meaning::Decimal => extend!(values::of_decimals),
                    Meaning::Signed => extend!(values::of_signed),
                    _ => extend!(
                        #[inline(always)]
                        |value| scalar(value, meaning)
                    ),
                }
            }
            taken += rows.len();
            rows.clear();
            if has_ended || taken >= Pinner::FRAME_ROWS || bytes >= Pinner::FRAME_BYTES {
                sink(Batch::take(pinner)?)?;
                (taken, bytes) = (0, 0);
            }
        }
        if result.warnings() > 0 { self.session.check_warnings() } else { Ok(()) }
    }
}
