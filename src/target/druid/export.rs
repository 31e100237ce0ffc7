//! Reads rows back out of Druid.

use serde_json::Value;
use tokio::runtime::Handle;

use super::Datasource;
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::schema::{Field, Kind};
use crate::transform::Sink;
use crate::transform::{Cell, Stored, StoredColumn};

/// So that one query ends well within Druid's five minutes.
const ROWS_PER_QUERY: u64 = 2_000_000;

impl Datasource {
    /// The parts of these intervals, which must be a union, in which Druid has rows or segments that it does not serve.
    pub async fn holding_rows(&self, intervals: &[Interval]) -> Result<Vec<Interval>> {
        let timeline = self.druid.timeline(Interval::ALL).await?;
        let known = Interval::ALL.without(intervals);
        let used = timeline
            .segments
            .iter()
            .filter(|segment| !segment.is_tombstone() && segment.interval.overlaps(Interval::ALL));
        let spans = Interval::union(used.flat_map(|segment| segment.interval.within(Interval::ALL).without(&known)));
        let served = if spans.is_empty() { Default::default() } else { self.druid.served(&spans).await? };
        let mut holding = Vec::new();
        for span in spans {
            let is_served =
                timeline.visible(span).iter().all(|segment| segment.is_tombstone() || served.contains(&segment.id));
            holding.extend(if is_served { self.druid.extent(span).await? } else { Some(span) });
        }
        Ok(holding)
    }

    /// Refuses fields that would not keep every column of these chunks.
    pub async fn check_adoptable(&self, chunks: &[Interval], fields: &[Field]) -> Result<()> {
        for (name, kind) in self.druid.columns(&Interval::union(chunks.iter().copied())).await? {
            match fields.iter().find(|field| field.loaded && field.name == name) {
                Some(field) if Ok(field.kind) == kind => {}
                field => {
                    let kind = kind.map_or_else(|other| other, |kind| format!("{kind:?}").to_lowercase());
                    let job =
                        field.map_or("no such field".to_owned(), |field| format!("a {:?}", field.kind).to_lowercase());
                    return Err(Error::usage(format!(
                        "Druid has the column `{name}` as a {kind}, and the job has {job}"
                    ))
                    .note("Pin every column as Druid holds it, or the next load of each chunk would lose it."));
                }
            }
        }
        Ok(())
    }

    /// Cuts a chunk that has so many rows into the intervals to [`Self::export`].
    pub async fn pages(&self, chunk: Interval, rows: u64) -> Result<Vec<Interval>> {
        let pages = rows.div_ceil(ROWS_PER_QUERY) as i64;
        let extent =
            if pages > 1 { self.druid.extent(chunk).await?.unwrap_or(chunk) } else { chunk.within(Interval::ALL) };
        let cut =
            |page: i64| extent.start + (i128::from(extent.length()) * i128::from(page) / i128::from(pages)) as i64;
        Ok((0..pages).map(|page| Interval { start: cut(page), end: cut(page + 1) }).collect())
    }

    /// It blocks.
    pub fn export(&self, runtime: &Handle, page: Interval, fields: &[Field], sink: Sink) -> Result<()> {
        let names: Vec<&str> = fields.iter().filter(|field| field.loaded).map(|field| field.name.as_str()).collect();
        runtime.block_on(self.druid.scan(page, &names))?.batches(&mut |rows| sink(stored(fields, &rows)))
    }
}

/// A value that does not fit becomes null here, and is then caught by the figures.
fn stored(fields: &[Field], rows: &[Vec<Value>]) -> Stored {
    let mut positions = 0..;
    let column = |field: &Field| {
        let position = if field.loaded { positions.next() } else { None };
        let cells = rows.iter().map(|row| match (position.and_then(|position| row.get(position)), field.kind) {
            (Some(value), Kind::Long) => value.as_i64().map_or(Cell::Null, Cell::Long),
            (Some(value), Kind::Double) => value.as_f64().map_or(Cell::Null, Cell::Double),
            (Some(Value::String(text)), Kind::String) => Cell::String(text.into()),
            _ => Cell::Null,
        });
        StoredColumn::from_cells(field.kind, cells)
    };
    Stored { columns: fields.iter().map(column).collect() }
}
