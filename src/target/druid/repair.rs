//! What only repairs ask of Druid: finding a crashed run's segments, bringing old ones back, and killing.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use serde::Serialize;
use serde_json::json;

use super::{Datasource, Survey};
use crate::druid::{Segment, pause};
use crate::error::{Error, Result};
use crate::interval::{Interval, parse_iso};
use crate::version::{SegmentName, Staged};

/// The used segments that a kill would destroy. Unused ones in the same time go too.
#[derive(Default, Serialize)]
pub struct Doomed {
    pub segments: usize,
    pub segment_bytes: u64,
}

impl Datasource {
    /// Which of these versions a run did publish, given its tasks for each, and the survey from before it did.
    pub async fn resume(&self, run: &str, versions: &[(&Staged, Vec<&String>)]) -> Result<(Survey, HashSet<Interval>)> {
        let mut survey = self.survey(&versions.iter().map(|(staged, _)| staged.chunk).collect::<Vec<_>>()).await?;
        let mut lifetimes = HashMap::new();
        for &task in versions.iter().flat_map(|(_, tasks)| tasks).collect::<HashSet<_>>() {
            lifetimes.insert(task, self.druid.successful_load(task).await?);
        }
        let mut landed = HashSet::new();
        for (staged, tasks) in versions.iter().filter(|(_, tasks)| !tasks.is_empty()) {
            let Some(&newest) = survey.timeline.visible(staged.chunk).first() else { continue };
            // A segment's version is the time of its lock. The direct engine's also name their run.
            let locked = parse_iso(&newest.version).unwrap_or_default();
            let is_theirs = newest.load_spec.to_string().contains(run)
                || (newest.is_tombstone() && staged.rows() == 0)
                || tasks.iter().any(|task| lifetimes[task].is_some_and(|lifetime| lifetime.holds(locked)));
            if is_theirs && newest.interval == staged.chunk && !newest.is_compacted() {
                let version = newest.version.clone();
                survey
                    .timeline
                    .segments
                    .retain(|segment| segment.interval != staged.chunk || segment.version != version);
                self.own_versions.lock().expect("no holder panics").insert(version);
                landed.insert(staged.chunk);
            }
        }
        Ok((survey, landed))
    }

    /// Serves another loader's segments again in place of ours. Druid cannot do that in one step.
    /// It marks only what the survey saw, so that a run which has stalled leaves later loads alone.
    pub async fn bring_back(&self, before: &Survey, chunk: Interval, theirs: &[SegmentName]) -> Result<()> {
        let now = &before.timeline;
        let newer: Vec<Segment> =
            now.overlapping(chunk).filter(|segment| !theirs.contains(&segment.name())).cloned().collect();
        let (ours, larger): (Vec<Segment>, Vec<Segment>) =
            newer.into_iter().partition(|segment| chunk.covers(segment.interval));
        if let Some(larger) =
            larger.iter().find(|segment| now.visible(chunk).iter().any(|shown| shown.id == segment.id))
        {
            return Err(Error::data(format!("{chunk} is now served by {}, which holds other times too", larger.id))
                .note("Reload it from the source instead."));
        }
        let names: Vec<SegmentName> = ours.iter().map(Segment::name).collect();
        self.druid.mark(&names, false).await?;
        if let Err(error) = self.druid.mark(theirs, true).await {
            self.druid.mark(&names, true).await?;
            return Err(Error::data(format!("the other loader's segments of {chunk} are gone: {error}"))
                .note("The chunk is as it was."));
        }
        self.await_withdrawal(chunk, &ours).await?;
        let started = Instant::now();
        while started.elapsed() < self.druid.config.load_timeout {
            let served = self.druid.served(&[chunk]).await?;
            if theirs.iter().all(|segment| served.contains(&segment.id)) {
                return Ok(());
            }
            tokio::time::sleep(pause(started)).await;
        }
        Err(Error::unavailable(format!("the Broker does not yet answer from the old segments of {chunk}: run again")))
    }

    /// Marks unused the segments with rows that the survey saw within these cleared chunks.
    pub async fn retire_hidden(&self, mut before: Survey, chunks: &[Interval]) -> Result<()> {
        before.timeline.segments.retain(|segment| !segment.is_tombstone());
        self.retire(&before, chunks.iter().copied()).await
    }

    /// Refuses if a segment that reaches outside the chunks holds any of their time, be it used or `retired`.
    pub async fn doomed(&self, chunks: &[Interval], retired: Vec<SegmentName>) -> Result<Doomed> {
        let Some(span) = Interval::span(chunks.iter().copied()) else { return Ok(Doomed::default()) };
        let (timeline, unused) = tokio::try_join!(self.druid.timeline(span), self.druid.unused())?;
        let segments: Vec<Segment> = timeline.segments.into_iter().filter(|segment| !segment.is_tombstone()).collect();
        let mut holders = segments.iter().map(Segment::name).chain(unused.unwrap_or(retired));
        match holders.find(|segment| segment.interval.overlaps(span) && !span.covers(segment.interval)) {
            Some(larger) => Err(Error::data(format!(
                "the rows cannot be killed, because the larger segment {} holds them too",
                larger.id
            ))
            .note(format!(
                "Kill all of {} and load the rest again, or leave out --kill to hide them.",
                larger.interval.brief()
            ))),
            None => Ok(Doomed {
                segments: segments.len(),
                segment_bytes: segments.iter().map(|segment| segment.size).sum(),
            }),
        }
    }

    /// Destroys the unused segments within a span.
    pub async fn kill(&self, id: &str, span: Interval) -> Result<()> {
        let task = json!({"type": "kill", "id": id, "dataSource": self.druid.datasource, "interval": span});
        self.druid.run(id, &task).await.map_err(|error| {
            error.note("Druid forgets a segment before it deletes its file, so also look for files of that time in deep storage.")
        })
    }
}
