//! Waits until the Broker answers from the new segments, then compares its figures with the staged ones.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use super::{Builder, Datasource, Survey};
use crate::druid::{Segment, Timeline, pause};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::version::{Staged, Version};

/// A segment that is moving between servers can be missing from one answer, and a Router may ask a Broker that lags
/// behind the others, so a mismatch must last.
const MISMATCHES_TO_BELIEVE: u32 = 6;
const BETWEEN_MISMATCHES: Duration = Duration::from_secs(1);
const PAUSE_PER_CHUNK: Duration = Duration::from_millis(2);
/// How often to look whether compaction has replaced the segments being waited for.
const BETWEEN_LISTINGS: Duration = Duration::from_secs(3);

/// Proof that the Broker answered from a version with its figures. Only this module can make one.
pub struct Verified {
    segments: Vec<Segment>,
}

impl Verified {
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub fn confirm(self, version: Version) -> Version {
        Version { mark: self.segments.into_iter().next().map(|segment| segment.version), ..version }
    }
}

pub enum Verdict {
    Verified(Verified),
    /// Druid has no new segments for the chunk.
    NotPublished,
    /// These new segments are all served, and their figures are wrong.
    Mismatch {
        segments: Vec<Segment>,
        differences: Vec<String>,
    },
    /// No server took these new segments in time.
    NeverLoaded(Vec<Segment>),
    /// Nothing is certain enough to act on.
    Unknown(Error),
}

struct Waiting<'a> {
    staged: &'a Staged,
    segments: Vec<Segment>,
    mismatches: u32,
}

impl Datasource {
    /// A verdict for each version.
    pub async fn verify(&self, before: &Survey, versions: &[&Staged]) -> Result<BTreeMap<Interval, Verdict>> {
        let mut verdicts = BTreeMap::new();
        let Some(span) = Interval::span(versions.iter().map(|staged| staged.chunk)) else { return Ok(verdicts) };
        // The refresh only hurries the Coordinator along.
        let (timeline, _) = tokio::join!(self.druid.timeline(span), self.druid.is_loaded(span, true));
        let mut timeline = timeline?;
        let mut waiting = BTreeMap::new();
        for &staged in versions {
            match published(&before.timeline, &timeline, staged.chunk).and_then(|new| self.claim(new)) {
                Ok(segments) => drop(waiting.insert(staged.chunk, Waiting { staged, segments, mismatches: 0 })),
                Err(verdict) => drop(verdicts.insert(staged.chunk, verdict)),
            }
        }

        let (started, mut listed) = (Instant::now(), Instant::now());
        while !waiting.is_empty() && started.elapsed() < self.druid.config.load_timeout {
            if listed.elapsed() > BETWEEN_LISTINGS {
                (timeline, listed) = (self.druid.timeline(span).await?, Instant::now());
            }
            verdicts.extend(self.compare_served(&timeline, &mut waiting).await?);
            waiting.retain(|chunk, _| !verdicts.contains_key(chunk));
            if waiting.values().any(|waiting| waiting.mismatches > 0) {
                tokio::time::sleep(BETWEEN_MISMATCHES).await;
            } else if !waiting.is_empty() {
                // Asking about many segments takes processor time from loading them.
                tokio::time::sleep(pause(started).max(PAUSE_PER_CHUNK * waiting.len().min(1000) as u32)).await;
            }
        }
        for (chunk, Waiting { segments, .. }) in waiting {
            let late =
                format!("the Broker did not answer from the new segments within {:?}", self.druid.config.load_timeout);
            let verdict = match self.builds_segments() && !self.druid.is_loaded(chunk, false).await? {
                // Druid's own tasks write where it can read, so their segments are only late.
                true => Verdict::NeverLoaded(segments),
                false => Verdict::Unknown(Error::unavailable(late).note("Check Druid's Historicals, then run again.")),
            };
            verdicts.insert(chunk, verdict);
        }
        Ok(verdicts)
    }

    /// The direct engine knows its own segments. Those of Druid's task are known only by being the sole new ones.
    fn claim(&self, new: Vec<Segment>) -> Result<Vec<Segment>, Verdict> {
        match &self.builder {
            Builder::Direct(_) if !self.own_versions.lock().expect("no holder panics").contains(&new[0].version) => {
                Err(overwritten(&new[0]))
            }
            _ => Ok(new),
        }
    }

    /// Compares the figures of those chunks that the Broker now answers from their new segments.
    async fn compare_served(
        &self,
        timeline: &Timeline,
        waiting: &mut BTreeMap<Interval, Waiting<'_>>,
    ) -> Result<Vec<(Interval, Verdict)>> {
        let intervals = Interval::union(waiting.keys().copied());
        let served = self.druid.served(&intervals).await?;
        // The Broker never names a tombstone, so for those it must have no rows while the Coordinator has everything loaded.
        let mut cleared = Vec::new();
        for span in Interval::union(
            waiting
                .values()
                .map(|waiting| waiting.staged)
                .filter(|staged| staged.rows() == 0)
                .map(|staged| staged.chunk),
        ) {
            cleared.extend(self.druid.is_loaded(span, false).await?.then_some(span));
        }
        let mut ready = Vec::new();
        for (&chunk, Waiting { segments, mismatches, .. }) in waiting.iter_mut() {
            let is_served = |segment: &&Segment| served.contains(&segment.id);
            let successors: Vec<&Segment> = timeline.visible(chunk).into_iter().filter(|s| s.is_compacted()).collect();
            if cleared.iter().any(|span| span.covers(chunk))
                || segments.iter().all(|segment| is_served(&segment))
                || (!successors.is_empty() && successors.iter().all(is_served))
            {
                ready.push(chunk);
            } else {
                *mismatches = 0;
            }
        }
        let mut figures = self.figures(ready.iter().map(|chunk| waiting[chunk].staged)).await?;

        let (mut verdicts, mut served_after) = (Vec::new(), None::<HashSet<String>>);
        for chunk in ready {
            let Waiting { staged, segments, mismatches } = waiting.get_mut(&chunk).expect("it was just seen");
            let differences = staged.figures.differences(&figures.remove(&chunk).unwrap_or_default(), "Druid");
            if differences.is_empty() {
                verdicts.push((chunk, Verdict::Verified(Verified { segments: segments.clone() })));
                continue;
            }
            if served_after.is_none() {
                served_after = Some(self.druid.served(&intervals).await?);
            }
            let is_certain = |segment: &Segment| {
                served.contains(&segment.id) && served_after.iter().any(|s| s.contains(&segment.id))
            };
            *mismatches = if segments.iter().all(is_certain) { *mismatches + 1 } else { 0 };
            if *mismatches == MISMATCHES_TO_BELIEVE {
                verdicts.push((chunk, Verdict::Mismatch { segments: segments.clone(), differences }));
            }
        }
        Ok(verdicts)
    }

    /// Waits until the Broker has stopped answering from withdrawn segments.
    pub(super) async fn await_withdrawal(&self, chunk: Interval, withdrawn: &[Segment]) -> Result<()> {
        self.druid.is_loaded(chunk, true).await.ok();
        let started = Instant::now();
        while started.elapsed() < self.druid.config.load_timeout {
            let served = self.druid.served(&[chunk]).await?;
            if withdrawn.iter().all(|segment| !served.contains(&segment.id)) {
                return Ok(());
            }
            tokio::time::sleep(pause(started)).await;
        }
        Err(Error::unavailable("the Broker still answers from the withdrawn segments"))
    }
}

/// The segments that this run published for a chunk.
fn published(before: &Timeline, now: &Timeline, chunk: Interval) -> Result<Vec<Segment>, Verdict> {
    let old: HashSet<&str> = before.overlapping(chunk).map(|segment| segment.id.as_str()).collect();
    let is_new =
        |segment: &&Segment| segment.interval == chunk && !segment.is_compacted() && !old.contains(segment.id.as_str());
    let new: Vec<Segment> = now.overlapping(chunk).filter(is_new).cloned().collect();
    let Some(version) = new.first().map(|segment| &segment.version) else { return Err(Verdict::NotPublished) };
    let rival = now.overlapping(chunk).find(|other| other.version > *version && !other.is_compacted());
    match rival.or(new.iter().find(|other| other.version != *version)) {
        Some(rival) => Err(overwritten(rival)),
        None => Ok(new),
    }
}

fn overwritten(by: &Segment) -> Verdict {
    let error = Error::unavailable(format!("something else published {} over this chunk", by.id));
    Verdict::Unknown(error.note("Stop the other loader, then run again."))
}
