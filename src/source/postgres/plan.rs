//! Turns a job's source into COPY statements that can run side by side.

use chrono::{DateTime, Offset, TimeZone};
use chrono_tz::Tz;
use tokio_postgres::Client;

use super::session::failure;
use super::wire::Wire;
use crate::error::{Error, Result};
use crate::interval::{Interval, iso};
use crate::job::{Relation, Share, Sql};
use crate::schema::{Schema, TimeFormat, Type};
use crate::source::sql;
use crate::source::{Request, Scope, Statement};
use crate::transform::{Cell, LONGEST_DAY, Window};

/// A table under 8 MiB is read before another connection could help.
const LEAST_PAGES_TO_SPLIT: i64 = 1024;

pub struct Plan {
    pub statements: Vec<Statement>,
    pub wires: Vec<Wire>,
    pub is_shared_out: bool,
}

pub async fn plan(client: &Client, source: &Sql, request: &Request<'_>, readers: usize) -> Result<Plan> {
    let sources = match &source.relation {
        Relation::Table(name) => vec![(resolve_table(client, name).await?, request.window())],
        Relation::Query(query) => {
            let queries = sql::queries(query, request, literal);
            queries.into_iter().map(|(query, window)| (sql::subquery(&query), window)).collect()
        }
    };

    let (from, window) = &sources[0];
    let described = client.prepare(&format!("SELECT * FROM {from}")).await.map_err(failure)?;
    let names: Vec<&str> = described.columns().iter().map(|column| column.name()).collect();
    let positions = sql::find_columns(request, &source.relation, &names)?;
    let (selected, wires): (Vec<String>, Vec<Wire>) = positions
        .iter()
        .map(|&position| {
            let (wire, cast) = Wire::of(described.columns()[position].type_());
            (sql::quote(names[position]) + cast, wire)
        })
        .unzip();

    let time_name = names[positions[0]];
    let table = match source.relation {
        Relation::Table(_) => Table::describe(client, from, time_name).await?,
        Relation::Query(_) => Table::default(),
    };
    let filter = Clock::of(wires[0], &request.schema).filter(|_| request.is_timed()).map(|clock| TimeFilter {
        column: sql::quote(time_name),
        clock,
        nullable: !table.time_not_null,
    });
    let conditions = |slices| match (&filter, *window, &request.scope) {
        (_, _, Scope::Keys { column, values }) => key_filter(
            &sql::quote(names[positions[*column]]),
            request.schema.columns[*column].pinned,
            wires[*column],
            values,
        )
        .into_iter()
        .collect(),
        (Some(filter), Window::Filter(interval), _) => filter.slices(interval, slices),
        (Some(filter), Window::Since(since), _) if since > Interval::ALL.start => {
            vec![filter.since(if matches!(wires[0], Wire::Date) { since - LONGEST_DAY } else { since })]
        }
        _ => Vec::new(),
    };
    let is_narrowed = !conditions(1).is_empty();
    let is_large = table.pages >= LEAST_PAGES_TO_SPLIT;
    let (mut shared, shares) = match &source.split_by {
        _ if readers == 1 => (conditions(1), Vec::new()),
        Some(name) => (conditions(1), hash_shares(&sql::quote(names[sql::find_column(name, &names)?]), readers)),
        // With an index, the rows of one interval tend to lie in a few pages, which one reader would get alone.
        None if is_large && is_narrowed && (table.time_indexed || !table.is_heap) => (Vec::new(), conditions(readers)),
        None if is_large && table.is_heap => (conditions(1), page_shares(table.pages, readers)),
        None => (conditions(1), Vec::new()),
    };

    let own_share =
        request.share.filter(|share| is_verbatim(request.schema.columns[share.column].pinned, wires[share.column]));
    shared.extend(own_share.map(|Share { number, count, column }| {
        format!("(hash_array_extended(ARRAY[{}], 1) & 2147483647) % {count} = {number}", selected[column])
    }));
    let shares: Vec<Option<&String>> = if shares.is_empty() { vec![None] } else { shares.iter().map(Some).collect() };
    let select = |from: &str, conditions: &[String]| {
        let filter = if conditions.is_empty() { String::new() } else { format!(" WHERE {}", conditions.join(" AND ")) };
        format!("SELECT {} FROM {from}{filter}", selected.join(", "))
    };
    let statement = |(from, window): &(String, Window), share: Option<&String>| {
        let conditions: Vec<String> = shared.iter().chain(share).cloned().collect();
        Statement { sql: format!("COPY ({}) TO STDOUT (FORMAT binary)", select(from, &conditions)), window: *window }
    };
    let statements = sources.iter().flat_map(|source| shares.iter().map(|&share| statement(source, share))).collect();
    // This locks every partition that the read needs.
    client.batch_execute(&format!("EXPLAIN {}", select(from, &conditions(1)))).await.map_err(failure)?;
    Ok(Plan { statements, wires, is_shared_out: own_share.is_some() })
}

/// What `{{start}}` and `{{end}}` become.
pub fn literal(instant: i64) -> String {
    format!("({})", Clock::Instant.literal(instant))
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

/// Whether values are equal in the database just when they are once pinned.
fn is_verbatim(pinned: Type, wire: Wire) -> bool {
    matches!((pinned, wire), (Type::Long, Wire::Int2 | Wire::Int4 | Wire::Int8) | (Type::String, Wire::Text))
}

/// A condition that keeps every row with one of these values, where pinning cannot have changed how they are written.
fn key_filter(column: &str, pinned: Type, wire: Wire, values: &[Cell]) -> Option<String> {
    let literal = |value: &Cell| match value {
        Cell::Null => Some("NULL".to_owned()),
        _ if !is_verbatim(pinned, wire) => None,
        Cell::Long(value) => Some(value.to_string()),
        Cell::String(text) if !text.contains('\0') => {
            Some(format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''")))
        }
        _ => None,
    };
    let list = values.iter().map(literal).collect::<Option<Vec<_>>>()?.join(", ");
    let cast = if matches!(wire, Wire::Text) { "::text" } else { "" };
    let or_null = if values.contains(&Cell::Null) { format!(" OR {column} IS NULL") } else { String::new() };
    (!values.is_empty()).then(|| format!("({column}{cast} IN ({list}){or_null})"))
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
        match (wire, &schema.columns[0].format) {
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
    fn since(&self, since: i64) -> String {
        let Self { column, clock, .. } = self;
        // An hour's margin covers a change of the clocks; pinning then filters exactly.
        let margin = if matches!(clock, Clock::Local(zone) if *zone != Tz::UTC) { 3_600_000 } else { 0 };
        let start = clock.literal(clock.bounds(Interval { start: since, end: since }).start - margin);
        if self.nullable {
            format!("({column} >= {start} OR {column} IS NULL)")
        } else {
            format!("{column} >= {start}")
        }
    }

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
