//! Reads rows back out of Druid. A Broker leaves out what no server has, without a word, so the read is checked.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use tokio::runtime::Handle;

use super::{Survey, Target};
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::interval::Interval;
use crate::schema::{Field, Kind};
use crate::transform::Sink;
use crate::transform::{Cell, Stored, StoredColumn};
use crate::version::{Cause, Staged, Version};

/// So that one query ends well within Druid's five minutes.
const ROWS_PER_QUERY: u64 = 2_000_000;

pub struct Export<'a> {
    target: &'a Target,
    fields: &'a [Field],
    before: Survey,
    /// Of the chunks that have rows.
    figures: BTreeMap<Interval, Figures>,
}

impl Target {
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

    /// Prepares to read those of the chunks that have rows, if all of them are served and the fields fit.
    pub async fn export<'a>(&'a self, chunks: &[Interval], fields: &'a [Field]) -> Result<Export<'a>> {
        let before = self.survey(chunks).await?;
        if let Some(chunk) = chunks.iter().find(|&&chunk| before.rows(chunk).is_none()) {
            return Err(Error::unavailable(format!(
                "Druid has segments in {chunk} that it does not serve: run again once they are loaded"
            )));
        }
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
        let figures =
            self.druid.figures(chunks, fields).await?.into_iter().filter(|(_, figures)| figures.rows > 0).collect();
        Ok(Export { target: self, fields, before, figures })
    }
}

impl Export<'_> {
    pub fn chunks(&self) -> Vec<Interval> {
        self.figures.keys().copied().collect()
    }

    /// It blocks.
    pub fn read(&self, sink: Sink) -> Result<()> {
        let names: Vec<&str> =
            self.fields.iter().filter(|field| field.loaded).map(|field| field.name.as_str()).collect();
        for (chunk, figures) in &self.figures {
            let pages = figures.rows.div_ceil(ROWS_PER_QUERY) as i64;
            let extent = Handle::current().block_on(self.target.druid.extent(*chunk))?.unwrap_or(*chunk);
            let cut =
                |page: i64| extent.start + (i128::from(extent.length()) * i128::from(page) / i128::from(pages)) as i64;
            for page in 0..pages {
                let scan = Handle::current()
                    .block_on(self.target.druid.scan(Interval { start: cut(page), end: cut(page + 1) }, &names))?;
                scan.batches(&mut |rows| sink(self.stored(&rows)))?;
            }
        }
        Ok(())
    }

    /// A value that does not fit becomes null here, and is then caught by the figures.
    fn stored(&self, rows: &[Vec<Value>]) -> Stored {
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
        Stored { columns: self.fields.iter().map(column).collect() }
    }

    /// The rows as versions, if they have Druid's own figures and its segments did not change meanwhile.
    pub async fn confirm(self, staged: Vec<Staged>, number: impl Fn(Interval) -> u32) -> Result<Vec<Version>> {
        let after = self.target.survey(&self.chunks()).await?;
        let confirm = |staged: Staged| {
            let chunk = staged.chunk;
            let ids = |survey: &Survey| {
                survey.timeline.visible(chunk).iter().map(|segment| segment.id.clone()).collect::<BTreeSet<_>>()
            };
            if ids(&self.before) != ids(&after) || after.rows(chunk).is_none() {
                return Err(Error::unavailable(format!(
                    "the segments of {chunk} changed during the read: stop other loaders, then run again"
                )));
            }
            match staged.figures.differences(&self.figures[&chunk]).first() {
                Some(difference) => {
                    Err(Error::data(format!("the rows read from {chunk} are incomplete: {difference}"))
                        .note("Run again. If it repeats, Druid holds values that no type pins, such as NaN."))
                }
                None => Ok(Version {
                    druid_version: after.timeline.newest_version(chunk).map(str::to_owned),
                    ..Version::new(number(chunk), Cause::Adopt, staged)
                }),
            }
        };
        staged.into_iter().map(confirm).collect()
    }
}
