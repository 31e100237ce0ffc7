//! What Druid holds before a run publishes.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::Datasource;
use crate::druid::{Segment, pause};
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::interval::Interval;
use crate::target::{Found, Survey};
use crate::version::Staged;

/// The Broker refreshes its tables at most once a minute by default.
const SQL_LAG: Duration = Duration::from_secs(90);

impl Datasource {
    pub async fn survey(&self, chunks: &[Interval]) -> Result<Survey> {
        let Some(span) = Interval::span(chunks.iter().copied()) else { return Ok(Survey::default()) };
        let intervals = Interval::union(chunks.iter().copied());
        let (timeline, served) = tokio::try_join!(self.druid.timeline(span), self.druid.served(&intervals))?;
        let counts = if served.is_empty() { HashMap::new() } else { self.druid.figures(chunks, &[]).await? };
        let found = |&chunk: &Interval| {
            let segments: Vec<&Segment> =
                timeline.visible(chunk).into_iter().filter(|one| !one.is_tombstone()).collect();
            let rows = counts.get(&chunk).filter(|_| !segments.is_empty()).map_or(0, |figures| figures.rows);
            // Before Druid 31, an answer that fails midway looks whole. Segments of just this chunk do have rows in it.
            let is_own = |one: &&Segment| one.interval == chunk && !one.is_tombstone();
            let is_cut_short = rows == 0 && !segments.is_empty() && timeline.visible(chunk).iter().all(is_own);
            let found = Found {
                // The Broker leaves out the rows of a segment that no server has, without a word.
                rows: (!is_cut_short && segments.iter().all(|segment| served.contains(&segment.id))).then_some(rows),
                marks: segments.iter().filter(|one| !one.is_compacted()).map(|one| one.version.clone()).collect(),
                newest_mark: timeline.newest_version(chunk).map(str::to_owned),
                segments: segments.iter().map(|segment| segment.name()).sorted_by(|a, b| a.id.cmp(&b.id)).collect(),
            };
            (chunk, found)
        };
        Ok(Survey { chunks: chunks.iter().map(found).collect(), is_druid: true, is_missing: false, timeline })
    }

    /// How the figures that are served differ from each of these versions'.
    pub async fn compare(&self, versions: &[&Staged]) -> Result<HashMap<Interval, Vec<String>>> {
        let mut served = self.figures(versions.iter().copied()).await?;
        let mut differences =
            |staged: &Staged| staged.figures.differences(&served.remove(&staged.chunk).unwrap_or_default(), "Druid");
        Ok(versions.iter().map(|staged| (staged.chunk, differences(staged))).collect())
    }

    /// The columns that SQL clients see, once those of the segments that are served in a span are among them.
    pub async fn columns(&self, span: Interval) -> Result<Vec<(String, String)>> {
        let (served, started) = (self.druid.columns(&[span]).await?, Instant::now());
        loop {
            let columns = self.druid.sql_columns().await?;
            match served.iter().find(|(name, _)| columns.iter().all(|(known, _)| known != name)) {
                None => return Ok(columns),
                Some((name, _)) if started.elapsed() > SQL_LAG => {
                    return Err(Error::unavailable(format!("Druid's SQL does not know `{name}` yet")));
                }
                Some(_) => tokio::time::sleep(pause(started)).await,
            }
        }
    }

    /// The served figures of each version's chunk, for that version's fields.
    pub(super) async fn figures(&self, versions: impl Iterator<Item = &Staged>) -> Result<HashMap<Interval, Figures>> {
        let mut figures = HashMap::new();
        for (fields, chunks) in versions.map(|staged| (&staged.fields, staged.chunk)).into_group_map() {
            figures.extend(self.druid.figures(&chunks, fields).await?);
        }
        Ok(figures)
    }
}
