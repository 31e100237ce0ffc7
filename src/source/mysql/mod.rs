//! MySQL and MariaDB: one connection, streaming from one read-only snapshot.

mod rows;
mod session;
mod values;

use chrono_tz::Tz;
use mysql::Column;
use mysql::consts::{ColumnFlags, ColumnType};
use mysql::prelude::Queryable;

use super::filter::{Clock, TimeFilter, earliest_reading};
use super::{Connection, Described, Opened, Request, Settled, Sink, Statement, sql};
use crate::error::{Error, Result};
use crate::job::{Relation, Server, Sql};
use crate::schema::TimeFormat;
use crate::transform::{Pinner, Window};
pub use session::Session;
use session::failure;
use values::declared_type;

pub fn open(database: &Server, source: &Sql, request: &Request) -> Result<Opened> {
    connect(database, source, request).map_err(|error| error.context(format!("database `{}`", database.name)))
}

fn connect(database: &Server, source: &Sql, request: &Request) -> Result<Opened> {
    let mut session = Session::connect(database)?;
    let (settled_until, sees_transactions) = session.begin(database, &request.hooks)?;
    if source.changed_at.is_some() && source.overlap.is_none() && !sees_transactions {
        return Err(Error::usage(
            "this user cannot see open transactions, so the changes of a long one could be missed",
        )
        .note("Grant it PROCESS, or set `overlap` under [source] to more than the longest transaction takes."));
    }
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
    let until = match has_instants {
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
        settled: Settled { until, unseen: Vec::new() },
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
            "the query computes `{}`, or takes it from a UNION, so it is not known whether that is in UTC or local",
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

fn prepare(session: &mut Session, query: String) -> Result<Vec<Column>> {
    Ok(session.connection.prep(query).map_err(failure)?.columns().to_vec())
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
        let is_needed_afterwards = self.session.is_needed_afterwards();
        let mut result = self.session.connection.exec_iter(sql, ()).map_err(failure)?;
        let columns = result.columns().as_ref().to_vec();
        let read = rows::pin(&columns, &mut result, self.has_time, pinner, sink);
        // Dropping a result reads the rest of it.
        if read.is_err() && !is_needed_afterwards {
            std::mem::forget(result)
        } else {
            drop(result)
        }
        read?;
        if self.session.connection.warnings() > 0 { self.session.check_warnings() } else { Ok(()) }
    }
}
