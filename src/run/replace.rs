//! Makes whole chunks anew from the sources: one row for each key, then groups, then clusters.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;

use tokio::task::block_in_place;

use super::{Prepared, Run};
use crate::error::{Error, Result};
use crate::interval::{Chunks, Interval, MAX_CHUNKS, too_many_chunks};
use crate::job::Mode;
use crate::ledger::Ledger;
use crate::merge::Origin;
use crate::shape::{self, Mapping};
use crate::source::Scope;
use crate::transform::Flow;
use crate::version::Staged;

/// The rows of each chunk before they are grouped or clustered.
pub type Counts = Mutex<HashMap<Interval, u64>>;

impl Run<'_> {
    /// One version for each of these chunks, empty ones too, and in a whole snapshot for any other that has rows.
    pub(super) async fn stage_anew(&self, chunks: &[Interval]) -> Result<Prepared> {
        let prepared = block_in_place(|| {
            let counts = Counts::default();
            let (rows, clustered) = self.shaped(&counts)?;
            let mut staged = self.stage(chunks, rows)?;
            let counts = counts.into_inner().expect("no holder panics");
            staged.iter_mut().for_each(|staged| staged.rows_in = counts.get(&staged.chunk).copied());
            Ok::<_, Error>(Prepared { staged, clustered, feed: None })
        })?;
        self.uploads.flush().await.map(|()| prepared)
    }

    /// The rows that the chunks should have, and what their mapping needs. It blocks.
    pub(super) fn shaped<'r>(&'r self, counts: &'r Counts) -> Result<(Flow<'r>, Option<Mapping>)> {
        let rows = self.grouped(counts)?;
        let Some(cluster) = &self.job.cluster else { return Ok((rows, None)) };
        shape::cluster(cluster, self.job.calendar, rows, self.shares().each * 2)
            .map(|(rows, mapping)| (rows, Some(mapping)))
    }

    /// The rows up to the point where they would be clustered. It blocks.
    pub(super) fn grouped<'r>(&'r self, counts: &'r Counts) -> Result<Flow<'r>> {
        let (job, mut rows) = (self.job, self.unique()?);
        if job.group.is_some() || job.cluster.is_some() {
            let chunks = Mutex::new(Chunks::new(job.calendar));
            rows = rows.map(move |stored| {
                let (mut chunks, mut counts) =
                    (chunks.lock().expect("no holder panics"), counts.lock().expect("no holder panics"));
                let mut times = stored.times();
                while let Some(chunk) = times.first().map(|&time| chunks.of(time)) {
                    let rows = times.iter().take_while(|&&time| chunk.holds(time)).count();
                    *counts.entry(chunk).or_default() += rows as u64;
                    times = &times[rows..];
                }
                Ok(stored)
            });
        }
        match &job.group {
            Some(group) => shape::group(job, group, rows, self.shares().each * 2),
            None => Ok(rows),
        }
    }

    fn unique(&self) -> Result<Flow<'_>> {
        let job = self.job;
        // In a snapshot or a log of changes, a key's latest row may lie outside the interval.
        let is_whole = self.named.is_empty() || (job.mode == Mode::Snapshot && !job.key.is_empty()) || job.has_op();
        let reading = self.open(if is_whole { Scope::All } else { Scope::Chunks(&self.named) })?;
        let rows = if job.key.is_empty() {
            self.read(job, reading)
        } else {
            let merge = self.new_merge();
            self.read_into(&merge, reading, Origin::Change, None)?;
            let winners = merge.settle(None)?;
            if winners.superseded > 0 && job.latest_by.is_empty() {
                self.warn(&format!(
                    "{} rows were left out for repeating a key; `latest_by` would say which to keep",
                    winners.superseded
                ));
            }
            winners.flow()
        };
        let spans = Interval::union(self.named.iter().copied());
        Ok(match spans.len() {
            0 => rows,
            1 if !is_whole => rows,
            _ => rows.map(move |stored| stored.during(|time| Interval::holding(&spans, time).is_some())),
        })
    }

    pub(super) async fn stage_snapshot(&self, ledger: &Ledger) -> Result<Prepared> {
        let loaded = ledger.chunks().filter(|(_, chunk)| chunk.may_have_rows()).map(|(chunk, _)| chunk);
        if !self.named.is_empty() {
            let prepared = self.stage_anew(&self.named).await?;
            let others: Vec<Interval> = loaded.filter(|chunk| self.named.binary_search(chunk).is_err()).collect();
            return self.refuse_moved_keys(ledger, &others, &prepared.staged).map(|()| prepared);
        }
        // Each chunk that has rows gets a version, so that one which has vanished from the source is cleared.
        let mut chunks: BTreeSet<Interval> = loaded.collect();
        chunks.extend(self.foreign_chunks(ledger).await?);
        self.stage_anew(&Vec::from_iter(chunks)).await
    }

    /// The chunks in which the target has rows that the ledger does not account for.
    pub(super) async fn foreign_chunks(&self, ledger: &Ledger) -> Result<Vec<Interval>> {
        let spans = self.target.holding_rows(&self.unknown_time(ledger)).await?;
        let mut chunks: Vec<Interval> =
            spans.into_iter().flat_map(|span| self.job.calendar.within(span)).take(MAX_CHUNKS + 1).collect();
        chunks.dedup();
        if chunks.len() > MAX_CHUNKS { Err(too_many_chunks()) } else { Ok(chunks) }
    }

    fn refuse_moved_keys(&self, ledger: &Ledger, others: &[Interval], staged: &[Staged]) -> Result<()> {
        let job = self.job;
        if job.key.is_empty() || job.key.iter().any(|&column| job.pinned.is_time(column)) || others.is_empty() {
            return Ok(());
        }
        if job.group.is_some() || job.cluster.is_some() {
            return Err(Error::usage(
                "a key may have moved from another chunk, which shaped rows cannot show: leave out --interval",
            ));
        }
        block_in_place(|| {
            let (merge, current) = (self.new_merge(), self.mergeable(ledger, others)?);
            merge
                .take(self.read_back(current.values().map(|version| &version.staged).chain(staged)), Origin::Stored)?;
            merge.index(None).map_err(|error| error.note("If the key has moved, run the snapshot without --interval."))
        })
    }
}
