//! What Druid holds before a run publishes.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::Target;
use crate::druid::{Segment, Timeline, pause};
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::interval::Interval;
use crate::version::{SegmentName, Staged, Version};

/// The Broker refreshes its tables at most once a minute by default.
const SQL_LAG: Duration = Duration::from_secs(90);

#[derive(Clone, Default)]
pub struct Survey {
    pub(super) timeline: Timeline,
    served: HashSet<String>,
    counts: HashMap<Interval, Figures>,
}

impl Target {
    pub async fn survey(&self, chunks: &[Interval]) -> Result<Survey> {
        let Some(span) = Interval::span(chunks.iter().copied()) else { return Ok(Survey::default()) };
        let intervals = Interval::union(chunks.iter().copied());
        let (timeline, served) = tokio::try_join!(self.druid.timeline(span), self.druid.served(&intervals))?;
        let counts = if served.is_empty() { HashMap::new() } else { self.druid.figures(chunks, &[]).await? };
        Ok(Survey { timeline, served, counts })
    }

    /// How what is served differs from each of these versions, which must be in order. For most, it does not.
    pub async fn differences(&self, survey: &Survey, versions: &[&Version]) -> Result<HashMap<Interval, Vec<String>>> {
        let mut served = self.figures(versions.iter().map(|version| &version.staged)).await?;
        let differences = |version: &&Version| {
            let chunk = version.chunk();
            let mut differences = version.staged.figures.differences(&served.remove(&chunk).unwrap_or_default());
            if differences.is_empty() && !survey.descends_from(version) {
                let why = if survey.rows(chunk).is_none() {
                    "some segments are not served"
                } else {
                    "something else has loaded it since"
                };
                differences.push(why.to_owned());
            }
            (chunk, differences)
        };
        Ok(versions.iter().map(differences).collect())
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

impl Survey {
    /// Whether the chunk has rows in Druid, or will once its segments load.
    pub fn has_rows(&self, chunk: Interval) -> bool {
        self.rows(chunk) != Some(0)
    }

    /// None while a segment that should answer does not: the Broker leaves such rows out without a word.
    pub fn rows(&self, chunk: Interval) -> Option<u64> {
        let all_served = self.with_rows(chunk).all(|segment| self.served.contains(&segment.id));
        let is_used = self.with_rows(chunk).next().is_some();
        all_served.then(|| self.counts.get(&chunk).filter(|_| is_used).map_or(0, |figures| figures.rows))
    }

    /// Whether the chunk's segments are this version's, or compacted since. Another loader's could differ in a string.
    pub fn descends_from(&self, version: &Version) -> bool {
        let chunk = version.staged.chunk;
        let is_ours =
            |segment: &Segment| Some(&segment.version) == version.druid_version.as_ref() || segment.is_compacted();
        self.rows(chunk) == Some(version.staged.rows()) && self.with_rows(chunk).all(is_ours)
    }

    /// Whether something else has loaded rows into the chunk since this version.
    pub fn is_overwritten(&self, version: &Version) -> bool {
        let chunk = version.staged.chunk;
        let is_newer =
            |segment: &Segment| !segment.is_compacted() && Some(&segment.version) > version.druid_version.as_ref();
        self.with_rows(chunk).any(is_newer) || self.rows(chunk) > Some(version.staged.rows())
    }

    /// The segments that hold the chunk's rows.
    pub fn segments(&self, chunk: Interval) -> Vec<SegmentName> {
        self.with_rows(chunk).map(Segment::name).collect()
    }

    fn with_rows(&self, chunk: Interval) -> impl Iterator<Item = &Segment> {
        self.timeline.visible(chunk).into_iter().filter(|segment| !segment.is_tombstone())
    }
}
