//! Counts and adds up a table's rows, by chunk.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;

use super::catalog::Kind;
use super::columns::{Layout, Native};
use super::mapping::VIEW;
use super::{Link, Table};
use crate::error::Result;
use crate::figures::Figures;
use crate::interval::Interval;
use crate::schema::{Type, quote};
use crate::target::{Found, Survey};
use crate::transform::midnight;
use crate::version::Staged;

/// A query locks each partition that it reads, and PostgreSQL has room for a few thousand locks.
const INTERVALS_PER_QUERY: usize = 200;
/// A row may have 1,664 values, and a column takes two.
const COLUMNS_PER_QUERY: usize = 800;

/// A chunk's mark is the sum of this over the transactions that wrote its rows, so any other writer changes it.
pub fn mark_of(transaction: &str) -> String {
    format!("hashtextextended({transaction}::text, 0)")
}

/// Some rows of an interval, with what was selected of them. With dates there is one for each day.
pub struct Bucket {
    pub interval: Interval,
    /// The start of that day.
    day: Option<i64>,
    pub values: Vec<String>,
}

impl Table<'_> {
    pub async fn survey(&self, chunks: &[Interval]) -> Result<Survey> {
        let (link, table) = self.open().await?;
        let (layout, mut totals) = (self.layout(&table)?, HashMap::<Interval, (u64, BTreeSet<i128>)>::new());
        let query = |bucket: &str, rows: &str| {
            let by_writer = format!("SELECT {bucket} AS bucket, xmin AS writer, count(*) FROM {rows} GROUP BY 1, 2");
            format!("SELECT bucket, sum(count), sum({}) FROM ({by_writer}) AS writers GROUP BY 1", mark_of("writer"))
        };
        let chunks = if table.kind == Kind::Missing { &[] } else { chunks };
        for Bucket { interval, values, .. } in layout.buckets(&link, &table.quoted(), chunks, query).await? {
            let (rows, marks) = totals.entry(interval).or_default();
            *rows += number(&values[0]) as u64;
            // One transaction may have written several days of a chunk.
            marks.insert(number(&values[1]));
        }
        let found = |(chunk, (rows, marks)): (Interval, (u64, BTreeSet<i128>))| {
            let mark = marks.iter().sum::<i128>().to_string();
            (
                chunk,
                Found { rows: Some(rows), marks: [mark.clone()].into(), newest_mark: Some(mark), segments: Vec::new() },
            )
        };
        Ok(Survey {
            chunks: totals.into_iter().map(found).collect(),
            is_missing: table.kind == Kind::Missing,
            ..Survey::default()
        })
    }

    /// How the table differs from each of these versions.
    pub async fn compare(&self, versions: &[&Staged]) -> Result<HashMap<Interval, Vec<String>>> {
        if versions.is_empty() {
            return Ok(HashMap::new());
        }
        let (link, table) = self.open().await?;
        if table.kind == Kind::Missing {
            let lost = |staged: &&Staged| (staged.chunk, staged.figures.differences(&Figures::default(), "PostgreSQL"));
            return Ok(versions.iter().map(lost).collect());
        }
        let mut layout = self.layout(&table)?;
        layout.columns.retain(|native| !native.is_new);
        let mut differences = layout.differences(&link, &table.quoted(), versions).await?;
        let chunks: Vec<Interval> = versions.iter().map(|staged| staged.chunk).collect();
        for (chunk, why) in self.unmapped(&link, &table, &table.quoted(), &chunks, None).await? {
            differences.entry(chunk).or_default().push(why);
        }
        if self.job.cluster.is_some() && table.beside(&link, VIEW).await?.kind == Kind::Missing {
            differences.values_mut().for_each(|own| own.push(format!("the view {} is gone", table.with_suffix(VIEW))));
        }
        Ok(differences)
    }

    pub async fn holding_rows(&self, intervals: &[Interval]) -> Result<Vec<Interval>> {
        let (link, table) = self.open().await?;
        let layout = self.layout(&table)?;
        let ends = match layout.time().filter(|_| !layout.has_dates()) {
            Some(time) => {
                ["min", "max"].map(|end| format!("floor(extract(epoch FROM {end}({time})) * 1000)")).join(", ")
            }
            None => "0, 0".to_owned(),
        };
        // An infinite time, like a null one, belongs to no chunk.
        let finite = layout
            .time()
            .map_or(String::new(), |time| format!("AND {time} >= '0001-01-01Z' AND {time} < '10000-01-01Z'"));
        let query = |bucket: &str, rows: &str| format!("SELECT {bucket}, {ends} FROM {rows} {finite} GROUP BY 1");
        let intervals = if table.kind == Kind::Missing { &[] } else { intervals };
        let extent = |Bucket { day, values, .. }| {
            let end = |value: &String| day.unwrap_or(number(value) as i64);
            Interval { start: end(&values[0]), end: end(&values[1]) + 1 }
        };
        Ok(Interval::union(layout.buckets(&link, &table.quoted(), intervals, query).await?.into_iter().map(extent)))
    }
}

impl Layout<'_> {
    /// `query` is given an expression that it must select first and group by, and what to put after FROM.
    pub async fn buckets(
        &self,
        link: &Link,
        table: &str,
        intervals: &[Interval],
        query: impl Fn(&str, &str) -> String,
    ) -> Result<Vec<Bucket>> {
        let mut buckets = Vec::new();
        for intervals in intervals.chunks(INTERVALS_PER_QUERY) {
            let starts = intervals[1..].iter().filter_map(|interval| self.bound(interval.start)).join(",");
            let bucket = match self.time() {
                Some(time) if self.has_dates() => format!("{time} - DATE '1970-01-01'"),
                Some(time) if intervals.len() > 1 => format!("width_bucket({time}, '{{{starts}}}')"),
                _ => "0".to_owned(),
            };
            for mut values in link.ask(&query(&bucket, &format!("{table} WHERE ({})", self.within(intervals)))).await? {
                let bucket = number(&values.remove(0));
                let day = midnight(bucket as i32, self.schema.zone).filter(|_| self.has_dates());
                let interval = day
                    .map_or_else(|| intervals.get(bucket as usize).copied(), |day| Interval::holding(intervals, day));
                buckets.extend(interval.map(|interval| Bucket { interval, day, values }));
            }
        }
        Ok(buckets)
    }

    /// How the figures of a table's rows differ from each of these versions', to the microsecond.
    pub async fn differences(
        &self,
        link: &Link,
        table: &str,
        versions: &[&Staged],
    ) -> Result<HashMap<Interval, Vec<String>>> {
        let chunks: Vec<Interval> = versions.iter().map(|staged| staged.chunk).sorted().collect();
        let mut served = HashMap::<Interval, Figures>::new();
        for (number_of_query, columns) in self.columns.chunks(COLUMNS_PER_QUERY).enumerate() {
            let totals = columns
                .iter()
                .map(|native| format!("count({}), {}", quote(&native.column.name), sum(native)))
                .join(", ");
            let query =
                |bucket: &str, rows: &str| format!("SELECT {bucket}, count(*), {totals} FROM {rows} GROUP BY 1");
            for Bucket { interval, day, values } in self.buckets(link, table, &chunks, query).await? {
                let rows = number(&values[0]);
                let mut figures =
                    Figures { rows: if number_of_query == 0 { rows as u64 } else { 0 }, ..Figures::default() };
                for (Native { column, position, .. }, [count, sum]) in columns.iter().zip(values[1..].as_chunks().0) {
                    // A day begins at midnight in the job's zone, on which PostgreSQL need not agree.
                    let sum = day
                        .filter(|_| self.schema.is_time(*position))
                        .map_or(number(sum), |day| i128::from(day) * rows);
                    figures.non_null.insert(column.name.clone(), number(count) as u64);
                    figures.sums.insert(column.name.clone(), sum as i64);
                }
                served.entry(interval).or_default().add(figures);
            }
        }
        let mut differences = |staged: &Staged| {
            self.expected(staged).differences(&served.remove(&staged.chunk).unwrap_or_default(), "PostgreSQL")
        };
        Ok(versions.iter().map(|staged| (staged.chunk, differences(staged))).collect())
    }

    /// A version's figures by column, for those that it has. A timestamp's two fields make one sum of microseconds.
    fn expected(&self, Staged { figures, .. }: &Staged) -> Figures {
        let mut expected = Figures { rows: figures.rows, ..Figures::default() };
        for Native { column, position, .. } in &self.columns {
            let fields = &self.schema.fields()[self.schema.fields_of(*position)];
            let sum = fields
                .iter()
                .map(|field| figures.sums.get(&field.name).copied())
                .reduce(|millis, micros| Some(millis?.wrapping_mul(1000).wrapping_add(micros?)));
            expected.non_null.extend(figures.non_null.get(&fields[0].name).map(|&count| (column.name.clone(), count)));
            expected.sums.extend(sum.flatten().map(|sum| (column.name.clone(), sum)));
        }
        expected
    }
}

/// The sum of a column, in the units that it is staged in.
fn sum(Native { column, .. }: &Native) -> String {
    let name = quote(&column.name);
    match column.pinned {
        Type::Long | Type::Op => format!("trunc(sum({name})::numeric)"),
        Type::Decimal { scale, .. } => format!("trunc(sum({name}) * 1e{scale})"),
        Type::Boolean => format!("sum({name}::int)"),
        Type::Date => format!("sum({name} - DATE '1970-01-01') * 86400000::numeric"),
        Type::Timestamp => format!("trunc(sum(extract(epoch FROM {name})) * 1e6)"),
        Type::String | Type::Double => "0".to_owned(),
    }
}

/// A sum of no values is null, and counts as zero. So does NaN, which then shows as a difference.
fn number(text: &str) -> i128 {
    text.parse().unwrap_or_default()
}
