//! Turns a job's source into COPY statements that can run side by side.

use chrono::{DateTime, Offset, TimeZone};
use chrono_tz::Tz;
use tokio_postgres::Client;

use super::session::failure;
use super::wire::Wire;
use crate::error::{Error, Result};
use crate::interval::{Interval, iso};
use crate::job::{Job, Relation};
use crate::schema::{Schema, TimeFormat};
use crate::source::sql::{self, Template};
use crate::source::{Statement, span};
use crate::transform::Window;

/// A table under 8 MiB is read before another connection could help.
const LEAST_PAGES_TO_SPLIT: i64 = 1024;

pub struct Plan {
    pub statements: Vec<Statement>,
    pub wires: Vec<Wire>,
}

pub async fn plan(client: &Client, job: &Job, chunks: &[Interval], readers: usize) -> Result<Plan> {
    let whole = span(chunks);
    let sources = match &job.source.relation {
        Relation::Table(name) => vec![(resolve_table(client, name).await?, Window::Filter(whole))],
        Relation::Query(query) => {
            let template = Template::new(query);
            let from = |chunk| {
                sql::subquery(&template.render(chunk, |instant| format!("({})", Clock::Instant.literal(instant))))
            };
            // Each chunk gets its own bounds, so its rows do not depend on which others were loaded with it.
            match template.has_bounds() {
                true => chunks.iter().map(|&chunk| (from(chunk), Window::Promised(chunk))).collect(),
                false => vec![(from(whole), Window::Filter(whole))],
            }
        }
    };

    let (from, window) = &sources[0];
    let described = client.prepare(&format!("SELECT * FROM {from}")).await.map_err(failure)?;
    let names: Vec<&str> = described.columns().iter().map(|column| column.name()).collect();
    let positions = sql::find_columns(&job.schema, &job.source.relation, &names)?;
    let (selected, wires): (Vec<String>, Vec<Wire>) = positions
        .iter()
        .map(|&position| {
            let (wire, cast) = Wire::of(described.columns()[position].type_());
            (sql::quote(names[position]) + cast, wire)
        })
        .unzip();

    let time_name = names[positions[0]];
    let table = match job.source.relation {
        Relation::Table(_) => Table::describe(client, from, time_name).await?,
        Relation::Query(_) => Table::default(),
    };
    let clock = Clock::of(wires[0], &job.schema).filter(|_| matches!(window, Window::Filter(_)));
    let filter = clock.map(|clock| TimeFilter { column: sql::quote(time_name), clock, nullable: !table.time_not_null });
    let by_time = |slices| filter.as_ref().map_or_else(Vec::new, |filter| filter.slices(whole, slices));
    let is_large = table.pages >= LEAST_PAGES_TO_SPLIT;
    let (shared, shares) = match &job.source.split_by {
        _ if readers == 1 => (by_time(1), Vec::new()),
        Some(name) => (by_time(1), hash_shares(&sql::quote(names[sql::find_column(name, &names)?]), readers)),
        // With an index, the rows of one interval tend to lie in a few pages, which one reader would get alone.
        None if is_large && filter.is_some() && (table.time_indexed || !table.is_heap) => {
            (Vec::new(), by_time(readers))
        }
        None if is_large && table.is_heap => (by_time(1), page_shares(table.pages, readers)),
        None => (by_time(1), Vec::new()),
    };

    let shares: Vec<Option<&String>> = if shares.is_empty() { vec![None] } else { shares.iter().map(Some).collect() };
    let statement = |(from, window): &(String, Window), share: Option<&String>| {
        let conditions: Vec<&str> = shared.iter().chain(share).map(String::as_str).collect();
        let filter = if conditions.is_empty() { String::new() } else { format!(" WHERE {}", conditions.join(" AND ")) };
        let sql = format!("COPY (SELECT {} FROM {from}{filter}) TO STDOUT (FORMAT binary)", selected.join(", "));
        Statement { sql, window: *window }
    };
    let statements = sources.iter().flat_map(|source| shares.iter().map(|&share| statement(source, share))).collect();
    Ok(Plan { statements, wires })
}

/// Reads a name as SQL would, or failing that exactly as it is written. The result is safe to put in a statement.
async fn resolve_table(client: &Client, name: &str) -> Result<String> {
    let exact = name.split('.').map(sql::quote).collect::<Vec<_>>().join(".");
    let is_sql = name.contains('"') || name.chars().all(|c| c.is_alphanumeric() || "_.$".contains(c));
    let query = "SELECT coalesce(to_regclass($1), to_regclass($2))::text";
    let row = client.query_one(query, &[&if is_sql { name } else { &exact }, &exact]).await.map_err(failure)?;
    row.get::<_, Option<String>>(0).ok_or_else(|| {
        Error::usage(format!("there is no table or view `{name}`; for one outside the search path, write schema.table"))
    })
}

#[derive(Default)]
struct Table {
    /// Whether it is a single heap, whose pages can be shared out.
    is_heap: bool,
    pages: i64,
    time_not_null: bool,
    time_indexed: bool,
}

impl Table {
    async fn describe(client: &Client, table: &str, time: &str) -> Result<Self> {
        let query = "
            SELECT c.relkind IN ('r', 'm') AND NOT c.relhassubclass,
                   CASE WHEN c.relhassubclass THEN $3 ELSE pg_relation_size(c.oid) / current_setting('block_size')::int END,
                   a.attnotnull,
                   EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisvalid AND i.indkey[0] = a.attnum)
            FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
            WHERE c.oid = to_regclass($1) AND a.attname::text = $2";
        let row = client.query_one(query, &[&table, &time, &LEAST_PAGES_TO_SPLIT]).await.map_err(failure)?;
        Ok(Self { is_heap: row.get(0), pages: row.get(1), time_not_null: row.get(2), time_indexed: row.get(3) })
    }
}

/// The last share has no end, so none of the snapshot's rows can lie past it.
fn page_shares(pages: i64, readers: usize) -> Vec<String> {
    let readers = readers as i64;
    let share = |reader| {
        let from = format!("ctid >= '({},0)'", pages * reader / readers);
        if reader + 1 == readers { from } else { format!("{from} AND ctid < '({},0)'", pages * (reader + 1) / readers) }
    };
    (0..readers).map(share).collect()
}

/// `hash_array` hashes any type so that equal values agree, and null too.
fn hash_shares(column: &str, readers: usize) -> Vec<String> {
    (0..readers).map(|reader| format!("(hash_array(ARRAY[{column}]) & 2147483647) % {readers} = {reader}")).collect()
}

/// How a time column counts, for those that the database can compare.
#[derive(Clone, Copy)]
enum Clock {
    Instant,
    Local(Tz),
    Epoch { unit_micros: i64 },
}

impl Clock {
    fn of(wire: Wire, schema: &Schema) -> Option<Self> {
        match (wire, &schema.time().format) {
            (Wire::TimestampTz, _) => Some(Self::Instant),
            (Wire::Timestamp | Wire::Date, _) => Some(Self::Local(schema.zone)),
            (Wire::Int4 | Wire::Int8, Some(TimeFormat::Epoch { unit_micros })) => {
                Some(Self::Epoch { unit_micros: *unit_micros })
            }
            _ => None,
        }
    }

    /// The interval on this clock. Where the clocks change at a bound, it takes in the doubtful times, which are then refused.
    fn bounds(self, interval: Interval) -> Interval {
        let Self::Local(zone) = self else { return interval };
        let readings = |bound: i64| {
            [bound - 1, bound].map(|instant| {
                let utc = DateTime::from_timestamp_millis(instant).unwrap_or_default().naive_utc();
                bound + i64::from(zone.offset_from_utc_datetime(&utc).fix().local_minus_utc()) * 1000
            })
        };
        let ([a, b], [c, d]) = (readings(interval.start), readings(interval.end));
        Interval { start: a.min(b), end: c.max(d) }
    }

    fn literal(self, millis: i64) -> String {
        match self {
            Self::Instant => format!("TIMESTAMPTZ '{}'", iso(millis)),
            Self::Local(_) => format!("TIMESTAMP '{}'", iso(millis).trim_end_matches('Z')),
            Self::Epoch { unit_micros } => (millis * 1000 / unit_micros).to_string(),
        }
    }
}

struct TimeFilter {
    column: String,
    clock: Clock,
    nullable: bool,
}

impl TimeFilter {
    /// Conditions that share out the interval. The first also takes the rows with no time, so that they can be counted.
    fn slices(&self, interval: Interval, count: usize) -> Vec<String> {
        let Self { column, clock, nullable } = self;
        let bounds = clock.bounds(interval);
        let cut = |slice: usize| clock.literal(bounds.start + bounds.length() * slice as i64 / count as i64);
        let condition = |slice| {
            let range = format!("{column} >= {} AND {column} < {}", cut(slice), cut(slice + 1));
            if *nullable && slice == 0 { format!("({range} OR {column} IS NULL)") } else { range }
        };
        (0..count).map(condition).collect()
    }
}
