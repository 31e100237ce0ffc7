//! What Druid holds before a run publishes.

use std::collections::{HashMap, HashSet};

use super::Target;
use crate::druid::{Segment, Timeline};
use crate::error::Result;
use crate::figures::Figures;
use crate::interval::Interval;
use crate::version::Version;

#[derive(Default)]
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

    /// The chunks of those versions that Druid still serves. All must have the same fields, and be in order.
    pub async fn still_serves(&self, survey: &Survey, versions: &[&Version]) -> Result<HashSet<Interval>> {
        let versions: Vec<_> =
            versions.iter().filter(|version| survey.descends_from(version)).map(|v| &v.staged).collect();
        let Some(first) = versions.iter().find(|staged| staged.rows() > 0).or(versions.first()) else {
            return Ok(HashSet::new());
        };
        let mut served =
            self.druid.figures(&versions.iter().map(|staged| staged.chunk).collect::<Vec<_>>(), &first.fields).await?;
        let agrees = versions
            .into_iter()
            .filter(|staged| staged.figures.differences(&served.remove(&staged.chunk).unwrap_or_default()).is_empty());
        Ok(agrees.map(|staged| staged.chunk).collect())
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

    fn with_rows(&self, chunk: Interval) -> impl Iterator<Item = &Segment> {
        self.timeline.visible(chunk).into_iter().filter(|segment| !segment.is_tombstone())
    }
}
