//! Turns a job's source into COPY statements that can run side by side.

use tokio_postgres::Client;

use super::wire::Wire;
use crate::error::Result;
use crate::job::{Relation, Share, Sql};
use crate::postgres::{self, failure, resolve_table};
use crate::schema::{Schema, TimeFormat, Type, quote};
use crate::source::filter::{Clock, TimeFilter};
use crate::source::sql;
use crate::source::{Request, Scope, Statement};
use crate::transform::{Cell, Window};

/// A table under 8 MiB is read before another connection could help.
const LEAST_PAGES_TO_SPLIT: i64 = 1024;
const MOST_COLUMNS_TO_COMPILE: usize = 50;

pub struct Plan {
    pub statements: Vec<Statement>,
    pub wires: Vec<Wire>,
    /// If there is one, the time column is not sent.
    pub any_time: Option<i64>,
    pub is_shared_out: bool,
    /// Whether compiling the read would take longer than the read.
    pub is_wide: bool,
    /// Whether the first column's values are instants, and so need no zone.
    pub has_instants: bool,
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
            let (wire, [before, after]) = Wire::of(described.columns()[position].type_());
            (format!("{before}{}{after}", quote(names[position])), wire)
        })
        .unzip();

    let time_name = names[positions[0]];
    let table = match source.relation {
        Relation::Table(_) => Table::describe(client, from, time_name).await?,
        Relation::Query(_) => Table::default(),
    };
    let filter = clock(wires[0], &request.schema).map(|clock| TimeFilter {
        column: quote(time_name),
        clock,
        nullable: !table.time_not_null,
        may_be_zero: false,
        is_date: matches!(wires[0], Wire::Date),
    });
    let conditions = |slices| match (&filter, &request.scope) {
        (_, Scope::Keys { column, values }) => {
            key_filter(&selected[*column], request.schema.columns[*column].pinned, wires[*column], values)
                .into_iter()
                .collect()
        }
        (Some(filter), _) => filter.conditions(*window, slices),
        _ => Vec::new(),
    };
    let is_narrowed = !conditions(1).is_empty();
    let is_large = table.pages >= LEAST_PAGES_TO_SPLIT;
    let (mut shared, shares) = match &source.split_by {
        _ if readers == 1 => (conditions(1), Vec::new()),
        Some(name) => (conditions(1), hash_shares(&quote(names[sql::find_column(name, &names)?]), readers)),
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
    // The filter must be exact, and no row without a time be left to count.
    let is_exact = matches!((wires[0], request.schema.columns[0].pinned), (Wire::TimestampTz, Type::Timestamp));
    let any_time = request.any_time.filter(|_| is_exact && table.time_not_null && wires.len() > 1);
    let selected = &selected[usize::from(any_time.is_some())..];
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
    Ok(Plan {
        statements,
        has_instants: matches!(filter.map(|filter| filter.clock), Some(Clock::Instant | Clock::Epoch { .. })),
        wires,
        any_time,
        is_shared_out: own_share.is_some(),
        is_wide: names.len() > MOST_COLUMNS_TO_COMPILE,
    })
}

/// What `{{start}}` and `{{end}}` become.
pub fn literal(instant: i64) -> String {
    format!("({})", Clock::Instant.literal(instant))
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
        Cell::String(text) if !text.contains('\0') => Some(postgres::text(text)),
        _ => None,
    };
    let list = values.iter().map(literal).collect::<Option<Vec<_>>>()?.join(", ");
    let or_null = if values.contains(&Cell::Null) { format!(" OR {column} IS NULL") } else { String::new() };
    (!values.is_empty()).then(|| format!("({column} IN ({list}){or_null})"))
}

fn clock(wire: Wire, schema: &Schema) -> Option<Clock> {
    match (wire, &schema.columns[0].format) {
        (Wire::TimestampTz, _) => Some(Clock::Instant),
        (Wire::Timestamp | Wire::Date, _) => Some(Clock::Local(schema.zone)),
        (Wire::Int4 | Wire::Int8, &Some(TimeFormat::Epoch { unit_micros })) => Some(Clock::Epoch { unit_micros }),
        _ => None,
    }
}
